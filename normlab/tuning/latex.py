"""A study's findings as a LaTeX table that can be pasted into a paper, with a suggested caption."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from pylatexenc.latexencode import UnicodeToLatexEncoder

from normlab.reports.names import Names
from normlab.reports.paired import Comparison
from normlab.reports.reader import plain_name
from normlab.tuning.findings import Findings, Note
from normlab.tuning.search import FIRST_ROUND
from normlab.tuning.tables import counted, effort

_BOOKTABS_RULES = (r"\toprule", r"\midrule", r"\bottomrule")
_PLAIN_RULES = (r"\hline", r"\hline", r"\hline")
_CLEAR = ("faster", "slower", "higher", "lower")
_ENCODER = UnicodeToLatexEncoder(unknown_char_policy="keep", unknown_char_warning=False)


def table(findings: Findings, names: Names, *, booktabs: bool = True) -> str:
    """The whole `table`. One outcome has its effect beside it, and several have theirs below."""
    top, middle, bottom = _BOOKTABS_RULES if booktabs else _PLAIN_RULES
    first = findings.comparisons[0]
    order = _baselines_first(first)
    baseline = text(names.value(first.baseline))
    compared = [index for index in order if index in first.effects.index]

    header = [text(names.column(key)) for key in first.keys]
    for found in findings.comparisons:
        header.append(_outcome(found, names))
        if found.y == "T":
            header.append("reached")
    rows = {index: _label(first, index, names) + _means(findings, index) for index in order}

    below = []
    if compared and len(findings.comparisons) == 1:
        header.append(f"{'ratio to' if first.y == 'T' else 'difference from'} {baseline}")
        for index in order:
            rows[index].append(_effects(findings, index)[0] if index in compared else "")
    elif compared:
        heading = rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{Effect against {baseline}}}}}"
        below = [middle, _row([heading])]
        for index in compared:
            below.append(_row(_label(first, index, names) + _effects(findings, index)))

    columns = "l" * len(first.keys) + "c" * (len(header) - len(first.keys))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_caption(findings, names)}}}",
        r"\smallskip",
        r"\small" if len(header) < 4 else r"\footnotesize",
        r"\setlength{\tabcolsep}{4pt}",
        rf"\begin{{tabular}}{{{columns}}}",
        top,
        _row(header),
        middle,
        *map(_row, rows.values()),
        *below,
        bottom,
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _label(found: Comparison, index: int, names: Names) -> list[str]:
    return [text(names.value(found.arms[key][index])) for key in found.keys]


def _means(findings: Findings, index: int) -> list[str]:
    """A contender's cell for each outcome. T also has one for how many runs reached the goal."""
    cells = []
    for found in findings.comparisons:
        arm = found.arms.loc[index]
        cells.append(_mean(arm))
        if found.y == "T":
            cells.append(f"{arm['reached']}/{arm['seeds']}")
    return cells


def _effects(findings: Findings, index: int) -> list[str]:
    """A contender's effects, in the same columns as its `_means`."""
    cells = []
    for found in findings.comparisons:
        cells.append(_effect(found.arms.loc[index], found.y))
        if found.y == "T":
            cells.append("")
    return cells


def text(words: str) -> str:
    """A user's words, which LaTeX must not take for commands, nor join into dashes."""
    escaped = _ENCODER.unicode_to_latex(" ".join(words.split()))
    return escaped.replace("--", "-{}-").replace("|", r"{\textbar}")


def with_interval(
    value: float, low: float, high: float, sign: str = "", none: float = math.nan
) -> str:
    """A value and its interval in maths, with two significant digits of the half-width.

    `none` is the value of no effect. An end near it gets the digits that show on which side it is.
    """
    if pd.isna(value):
        return "--"
    ends = [end for end in (low, high) if math.isfinite(end) and not (sign and end == 0)]
    margin = max((abs(end - value) for end in ends), default=0)
    last_digit = _power_of_ten(margin) - 1 if margin else _power_of_ten(abs(value) or 1) - 2
    for gap in (abs(end - none) for end in ends):
        if gap > 0:
            last_digit = min(last_digit, max(_power_of_ten(gap), last_digit - 2))
    power = _power_of_ten(max(abs(value), margin) or 1)
    power = 0 if -4 < power < 6 else power

    def digits(number: float) -> str:
        if math.isinf(number):
            return r"\infty" if number > 0 else r"-\infty"
        rounded = round(number, -last_digit) / 10**power + 0.0  # which turns -0 into 0
        return f"{rounded:.{max(0, power - last_digit)}f}"

    words = digits(value)
    if pd.notna(low):
        words += rf"\ [{digits(low)}, {digits(high)}]"
    if power:
        words = rf"({words}) \times 10^{{{power}}}"
    return f"${sign}{words}$"


def _power_of_ten(number: float) -> int:
    return math.floor(math.log10(number))


def _row(cells: list[str]) -> str:
    """After `\\\\` or a rule, a bracket or a star would be read as an option."""
    guard = "{}" if cells[0].startswith(("[", "*", "(")) else ""
    return guard + " & ".join(cells) + r" \\"


def _baselines_first(found: Comparison) -> list[int]:
    """The contenders' indices, set-up by set-up."""
    set_ups = [tuple(found.arms.loc[n, found.keys[:-1]]) for n in found.arms.index]
    is_other = found.arms["verdict"] != "baseline"
    return sorted(found.arms.index, key=lambda n: (set_ups.index(set_ups[n]), is_other[n]))


def _outcome(found: Comparison, names: Names) -> str:
    return text(names.column(found.y, plain_name(found.y)))


def _mean(arm: Mapping[str, Any]) -> str:
    if arm["why_none"]:
        return arm["why_none"]
    sign = "> " if arm["is_bound"] else ""
    return with_interval(arm["value"], arm["value_low"], arm["value_high"], sign)


def _effect(arm: Mapping[str, Any], y: str) -> str:
    sign = {"lower": r"\geq ", "upper": r"\leq "}.get(arm["bound"], "")
    low, high = (arm["low"], arm["high"]) if arm["n"] > 1 else (math.nan, math.nan)
    cell = with_interval(arm["effect"], low, high, sign, none=1 if y == "T" else 0)
    return cell + r"\rlap{$^{*}$}" if arm["verdict"] in _CLEAR else cell


def _note(note: Note, names: Names) -> str:
    """A note for the caption: without its advice, and with its flag renamed."""
    return text(f"{names.column(note.flag)} {note.words}" if note.flag else note.words)


def _caption(findings: Findings, names: Names) -> str:
    first = findings.comparisons[0]
    budget = findings.budget
    titles = [text(names.value(one)) for one in first.arms[first.keys[-1]]]
    if len(first.keys) > 1:
        titles = [text(findings.labels.title(n, names)) for n in first.arms.index]
    untuned = [titles[n] for n, one in enumerate(findings.tuned) if not one.contender.is_tuned]

    if len(untuned) == len(titles):
        seeds = budget.searches * budget.seeds_per_winner
        sentences = [f"Means over {seeds} seeds, with 95\\% $t$-intervals."]
    else:
        kind_of_search = "Bayesian" if budget.trials > FIRST_ROUND else "quasi-random"
        direction = "maximise" if findings.objective.maximize else "minimise"
        sentences = [
            f"Each {'tuned ' if untuned else ''}contender had {effort(budget, is_tuned=True)}.",
            f"The searches were independent and {kind_of_search}, and were to {direction} "
            f"{_outcome(first, names)}.",
            "Entries are means over the fresh seeds, with 95\\% $t$-intervals over the searches, "
            "and hold for this budget of tuning.",
        ]
        if budget.searches == 1:
            sentences[-1] = "Entries are means over the fresh seeds. One search gives no interval."
        if untuned:
            sentences.append(f"Not tuned, with intervals over seeds: {'; '.join(untuned)}.")
    if len(titles) > 1:
        kinds = {"ratios" if one.y == "T" else "differences" for one in findings.comparisons}
        kind = kinds.pop() if len(kinds) == 1 else "differences, or ratios for steps"
        sentences.append(f"Effects are paired {kind}.")
    if any(found.arms["verdict"].isin(_CLEAR).any() for found in findings.comparisons):
        sentences.append("A star marks an effect that is significant at the 5\\% level.")
    for found in findings.comparisons:
        if found.y == "T":
            sentences.append(f"Means of {_outcome(found, names)} are geometric.")
            if budgets := [f"{one:,.0f}" for one in found.arms["within"].dropna().unique()]:
                within = " or ".join(budgets)
                sentences.append(
                    f"Any run that did not reach the goal within {within} steps counts as that."
                )
    for title, tuned in zip(titles, findings.tuned, strict=True):
        notes = [_note(note, names) for note in tuned.notes]
        notes += [f"{counted(tuned.failed, 'run')} diverged or failed"] if tuned.failed else []
        if notes:
            sentences.append(f"{title}: {'; '.join(notes)}.")
    return "\n".join(sentences)
