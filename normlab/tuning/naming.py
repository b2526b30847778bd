"""Name each contender by the settings in which it differs from others, and find its baseline."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from normlab.reports.names import Names
from normlab.reports.paired import unshadowed
from normlab.runs.settings import MACHINE_FLAGS
from normlab.runs.where import matching, value_text
from normlab.support.cli import require
from normlab.tuning.contenders import Contender


class Labels(NamedTuple):
    """A row of text for each contender, in the queue's order.

    The last column names it. Any others are its set-up, such as a width that has its own baseline.
    """

    table: pd.DataFrame
    baseline: str  # a value of the last column

    def title(self, place: int, names: Names) -> str:
        return ", ".join(names.setting(*pair) for pair in self.table.iloc[place].items())


def settings_of(contender: Contender) -> dict[str, object]:
    """With each range as text, in place of a value."""
    return contender.settings | {flag: str(own) for flag, own in contender.ranges.items()}


def label(contenders: Sequence[Contender], versus: str | None) -> Labels:
    settings = pd.DataFrame(map(settings_of, contenders))
    flags, is_baseline = [], pd.Series(settings.index == 0)
    if versus:
        flag, is_baseline = matching(settings, "versus", versus)
        require(settings[flag][is_baseline].nunique(dropna=False) == 1, "--versus takes one value")
        require(not is_baseline.all(), f"every contender has {versus}; add one that has not")
        flags.append(flag)
    texts = settings.map(value_text)
    flags = _flags_that_differ(contenders, texts, flags)

    set_up = [flag for flag in flags if texts[flag][is_baseline].nunique() > 1]
    own = [flag for flag in flags if flag not in set_up]
    labels = texts[own].agg(", ".join, axis=1)
    if set_up:
        set_ups = texts[set_up].agg(", ".join, axis=1)
        lone = "; ".join(labels[~set_ups.isin(set_ups[is_baseline])])
        advice = "let --versus name one contender, or one for each set-up"
        require(not lone, f"no baseline has the {', '.join(set_up)} of {lone}; {advice}")
    table = texts[set_up].assign(**{", ".join(own): labels}).rename(columns=unshadowed)
    return Labels(table, labels[is_baseline].iloc[0])


def _flags_that_differ(
    contenders: Sequence[Contender], texts: pd.DataFrame, first: list[str]
) -> list[str]:
    flags = list(first)
    for flag in texts.columns.drop([*MACHINE_FLAGS, *first], errors="ignore"):
        is_fixed = [flag in one.settings and flag not in one.ranges for one in contenders]
        if texts[flag][is_fixed].nunique() > 1:
            flags.append(flag)
    if not flags or texts.duplicated(flags).any():  # a range names a contender only where it must
        tuned = [flag for one in contenders for flag in one.ranges]
        flags += [flag for flag in tuned if texts[flag].nunique() > 1]
    flags = list(dict.fromkeys(flags)) or ["script"]
    require(not texts.duplicated(flags).any(), "two contenders are the same; remove one of them")
    return flags
