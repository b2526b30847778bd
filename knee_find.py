"""Where is the knee of your own set-up? Predict it from two short runs, and then measure it.

    python knee_find.py --p 59 --train_frac 0.7
    python knee_find.py --trainer examples/own_task.py --power 3 --predict_only

Any flag of the trainer is passed on to every run. Stop it at any time; the same command resumes.
It writes knee.md, width_knees_to_quote.csv and fig_width_knee.
"""

import normlab.support.startup

import dataclasses
import math
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from normlab.clamp.settings import ClampSettings
from normlab.knee import figures, knee, law, summary
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.search import FREE_STEPS, Changes, Condition
from normlab.knee.sweep import DOSE_COLUMNS, finished
from normlab.reports.output import Output
from normlab.runs.provenance.code import Code
from normlab.runs.tags import spell
from normlab.studies.runner import Report, Runner, Runs, Study, StudyFlags
from normlab.support.cli import Argv, command, parse_own_flags, require
from normlab.support.flag_by_flag import flag_names, parse_each_flag
from normlab.sweeps.trainers import settings_class

_CAP = 2  # a run stops at this many times its baseline's T, which is enough to call it slowed
_KNEE_FILES = ["width_knees*.csv", "width_dose_response.csv", "fig_width_knee.*"]
_REACH = 2  # the search gives up at this many times the expected knee


@dataclass(frozen=True)
class Flags(StudyFlags):
    """Predict a set-up's knee, and then measure it. Other flags go to the trainer."""

    seeds: int = 5
    """How many. Each is bracketed to one norm unit, and an interval needs three."""
    predict_only: bool = False
    """Stop after the pilot runs."""
    trainer: Path | None = None
    """A script of your own, such as examples/own_task.py. Unless given: clamp_gen.py."""
    log_dir: Path = Path("logs/knee_find")
    """Where the runs go. Several set-ups can share it."""
    out_dir: Path | None = None
    """Unless given: a folder for the set-up in reports/ of --log_dir."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.seeds <= 1_000, "--seeds is a count, from 1 to 1,000")


def _set_up(flags: Flags, passed_on: list[str]) -> tuple[Condition, Code | None]:
    """What to search, and the code of a user's script."""
    given = flag_names(passed_on)
    for name in ("norm", "seed", "force", "eps_switch_step", "eps_after"):
        require(name not in given, f"the search takes no --{name}; it is for the trainer")
    asks_for_free = re.search(r"--clamp[ =]none", " ".join(passed_on))
    require(not asks_for_free, "a knee needs a clamp; leave out --clamp none")
    argv = ["--norm", "1", "--stop_after", "0", *passed_on]
    kind, code = settings_class(flags.trainer, argv) if flags.trainer else (ClampSettings, None)
    require(issubclass(kind, ClampSettings), f"{flags.trainer} does not train under the clamp")
    clamp = ["--clamp", "total"] if kind.clamp == "none" else []  # it may have one of its own
    like = kind(**parse_each_flag(kind, [*clamp, *argv]))
    require(like.optimizer != "atan2", "--optimizer atan2 has no eps, and so no knee to find")
    require(like.eps > BASELINE_EPS, f"--eps must be above the baseline's, {BASELINE_EPS:g}")

    changes: Changes = {"clamp": like.clamp}
    for field in dataclasses.fields(like):
        value = getattr(like, field.name)
        if (field.name in given or value != field.default) and field.name != "norm":
            changes[field.name] = value
    set_up = Condition("", changes, make=kind, eps=like.eps)
    return replace(set_up, seeds=flags.seeds, width=1, cap=_CAP), code


def _runs(set_up: Condition, so_far: Runs) -> pd.DataFrame:
    """A baseline or free run that used up a smaller budget than today's has yet to end."""
    runs = so_far.by_variant.copy()
    is_free = runs["clamp"] == "none"
    budget = np.where(is_free, set_up.changes.get("steps", FREE_STEPS), set_up.settings.steps)
    is_short = (is_free | (runs["eps"] == BASELINE_EPS)) & (runs["last_step"] < budget)
    runs.loc[is_short & (runs["censored"] == 1), ["status", "censored"]] = "unfinished", math.nan
    return runs


def _next_runs(set_up: Condition, runs: pd.DataFrame) -> list[Changes]:
    """The pilots, and then a search from the predicted knee, or W_c, or a norm that groks."""
    prediction = set_up.prediction(runs)
    free = set_up.runs(runs)[1]
    guesses = [prediction.knee, free.query("seed == 0")["wc_50"].mean()]
    guesses.append(prediction.pilots.query("censored == 0").index.max())
    guess = next((norm for norm in guesses if 0 < norm < math.inf), None)
    if (pilots := set_up.pilots(runs)) or not guess:
        return pilots
    search = replace(set_up, guess=guess, highest=_REACH * guess)
    # The other seeds wait until the first has shown that there is a knee.
    first = replace(search, seeds=1)
    is_bracketed = knee.brackets(first.pairs(runs)).notna().sum(axis=None) == 2
    return first.next_runs(runs) or (search.next_runs(runs) if is_bracketed else [])


def _report(set_up: Condition, runs: pd.DataFrame, predict_only: bool) -> Report:
    clamped, free = set_up.runs(runs)
    own = pd.concat([clamped, free])
    paired = set_up.paired(runs)
    name = f"The set-up is {set_up.variant}, at eps {set_up.eps:g}."
    answers = [_predicted(set_up.prediction(runs))]
    if predict_only:
        return Report(own, [name], answers=answers, page_name="prediction")
    if _next_runs(set_up, runs):
        answers.append("No knee yet, since the search has not ended.")
    else:
        wc = free["wc_50"].astype(float).mean()
        words = _measured(clamped, knee.brackets(set_up.pairs(runs)))
        words += f" W_c(0.5) is {wc:.1f}." if pd.notna(wc) else ""
        answers.append(f"{words} It took {len(own)} runs and {own['last_step'].sum():,.0f} steps.")
    if finished(paired).empty:
        return Report(own, [name], answers=answers, page_name="knee", stale=_KNEE_FILES)
    knees = pd.DataFrame([summary.of_variant(paired, set_up)[0]])
    brackets = summary.bracket_rows(set_up.pairs(runs))
    drawn = {"fig_width_knee": figures.knee_figure(finished(clamped), knees)}
    csv = {"width_knees": knees, "width_dose_response": finished(paired)[DOSE_COLUMNS]}
    csv["width_knees_to_quote"] = summary.to_quote(knees)
    return Report(own, [name, brackets], drawn, csv, answers, page_name="knee")


def _predicted(prediction: law.Prediction) -> str:
    if prediction.next_norm:
        return "No prediction yet, since the pilot runs have not ended."
    if prediction.knee == math.inf:
        return "Predicted: no knee, since float32's rounding keeps the gradient above this eps."
    if not prediction.knee > 0:
        return "No prediction, since no pilot run groks with its gradient clear of rounding."
    return f"Predicted knee: {prediction.knee:.1f}"


def _measured(clamped: pd.DataFrame, by_seed: pd.DataFrame) -> str:
    highest = by_seed["low"].max()
    lowest = by_seed["high"].min()
    if (clamped["status"] == "diverged").all():
        return "No knee, since every clamped run diverged; try a lower --lr."
    if pd.isna(highest) and pd.isna(lowest):
        tried = ", ".join(f"{norm:.3g}" for norm in sorted(set(clamped["N"])))
        advice = "try more --steps, a larger --train_frac or another --stop_acc"
        return f"No knee, since nothing groks at N = {tried}; {advice}."
    if pd.isna(lowest):
        is_wall = (clamped["N"] > highest).any()
        why = "beyond which the baseline does not grok" if is_wall else "where the search ends"
        return f"No knee up to N = {highest:.4g}, {why}."
    if pd.isna(highest):
        return f"The knee is at or under N = {lowest:.4g}, below which nothing groks."
    if reason := knee.why_none(by_seed):
        ends = ", ".join(map(summary.bracket_cell, by_seed["low"], by_seed["high"]))
        return f"Knee, by seed: {ends}; no interval, since {reason}."
    mean, low, high = knee.knee_interval(by_seed)
    return f"Knee: {mean:.1f} [{low:.1f}, {high:.1f}] (95% interval)."


def _output(flags: Flags, set_up: Condition) -> Output:
    name = set_up.variant + ("" if set_up.eps == ClampSettings.eps else f"_eps{spell(set_up.eps)}")
    folder = flags.out_dir or flags.log_dir / "reports" / name
    return Output(folder, [flags.log_dir], {"set-up": name, "seeds": flags.seeds})


@command
def main(argv: Argv = None) -> int:
    flags, passed_on = parse_own_flags(Flags, argv)
    set_up, code = _set_up(flags, passed_on)

    def needs(so_far: Runs) -> list[Changes]:
        needed = _next_runs(set_up, runs := _runs(set_up, so_far))
        if flags.predict_only:
            needed = [run for run in set_up.pilots(runs) if "norm" in run]
        has_default_norm = set_up.make.norm is not None  # a script of one's own may
        return [{"norm": None} | run if has_default_norm else run for run in needed]

    def report(so_far: Runs) -> Report:
        return _report(set_up, _runs(set_up, so_far), flags.predict_only)

    output = _output(flags, set_up)
    runner = Runner(
        script="knee_find.py",
        studies={"": Study("Where is the knee?", needs, report)},  # with no name, so no subfolder
        flags=flags,
        kind=set_up.make,
        log_dir=flags.log_dir,
        output=output,
        trainer=(flags.trainer.resolve(), code) if flags.trainer and code else None,
    )
    of_another_set_up = ["prediction.md", "knee.md", *_KNEE_FILES]
    return runner.run([""], lambda _: output.set_aside(of_another_set_up, even_if_ours=False))


if __name__ == "__main__":
    sys.exit(main())
