"""The table and the figures that a tuned study gives for a paper."""

import io
import math
from collections import Counter
from pathlib import Path

import pytest
from made_up_tuning import tuner  # noqa: F401
from matplotlib.text import Text

import normlab
from normlab.reports import plot
from normlab.tuning import latex


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((0.97531, 0.97112, 0.9795), r"$0.9753\ [0.9711, 0.9795]$"),
        ((1234.5, 987.1, 1544), r"$1230\ [990, 1540]$"),
        ((-0.0001, -0.52, 0.52), r"$0.00\ [-0.52, 0.52]$"),
        ((3.21e-7, 2.9e-7, 3.52e-7), r"$(3.21\ [2.90, 3.52]) \times 10^{-7}$"),
        ((2.5, 1.8, math.inf, r"\geq "), r"$\geq 2.50\ [1.80, \infty]$"),
        ((0.05, 0.0002, 0.0998, "", 0), r"$0.0500\ [0.0002, 0.0998]$"),
        ((154.05, math.nan, math.nan, "> "), "$> 154$"),
        ((math.nan, math.nan, math.nan), "--"),
    ],
)
def test_the_digits_match_the_interval(numbers, text):
    assert latex.with_interval(*numbers) == text


@pytest.mark.filterwarnings("error:constrained_layout")
def test_the_table_and_figures_take_new_names_as_text_and_the_csv_does_not(tuner, capsys):
    flags = "--trials 3 --searches 2 --seeds 4 --versus method=new --report loss"
    flags += r" --rename old='[50% \old$]' new=New loss='a_loss & co' lr=rate olf=x"
    queue = "mine.py --method {old,new} --lr 2e-3:2e-2"
    assert tuner(queue, f"{flags} --table_format latex_booktabs") == 0
    out, errors = capsys.readouterr()
    assert out == Path("logs/reports/tune.tex").read_text() and "found no olf to" in errors
    caption, _, table = out.partition(r"\toprule")
    assert "2 searches of 3 trials" in caption and "within 1,000 steps" in caption
    assert "quasi-random" in caption and "Bayesian" not in caption  # no round chose from results
    rows = [line.split(" & ")[0] for line in table.splitlines() if " & " in line]
    escaped = r"{}[50\% {\textbackslash}old\$]"
    assert rows == ["method", "New", escaped, escaped] and r"a\_loss \& co" in table
    assert tuner.table["method"].tolist() == ["old", "new"]

    for name, figure in tuner.figures.items():
        figure.savefig(io.BytesIO(), dpi=20)
        words = " ".join(text.get_text() for text in figure.findobj(Text))
        assert "New" in words and r"old\$]" in words and "method old" not in words, name


def test_the_curves_are_of_todays_winners_and_the_budget_figure_of_the_best_so_far(tuner):
    for trials in (1, 6):
        assert tuner("mine.py --lr 1e-3:1e-2", f"--trials {trials} --y loss") == 0
    runs = normlab.read_runs("logs")
    assert (runs["seed"] == 100).sum() == 2  # an earlier winner's run is there too
    curve = next(
        line for line in tuner.figures["tune_curves"].axes[0].lines if len(line.get_ydata())
    )
    assert curve.get_ydata()[-1] == pytest.approx(tuner.table["value"][0])
    best = list(tuner.figures["tune_budget"].axes[0].lines[0].get_ydata())
    assert best == sorted(best, reverse=True) and len(best) == 6
    assert best[-1] == runs.query("seed > 10**6")["final_loss"].min()


def test_the_sensitivity_figure_marks_each_trial_once(tuner):
    assert tuner("mine.py --lr 1e-3:5e-2", "--trials 8") == 0
    (ax,) = tuner.figures["tune_ranges"].axes
    marks = Counter()
    for line in ax.lines:
        if line.get_color() == plot.BLUE:
            marks[line.get_marker()] += len(line.get_xdata())
    trials = normlab.read_runs("logs").query("seed > 10**6")
    missed, diverged = trials["censored"].sum(), (trials["status"] == "diverged").sum()
    assert marks == {"o": 8 - missed - diverged, "^": missed, "x": diverged}
