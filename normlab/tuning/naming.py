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

    The last column names the contender. Any others are its **set-up**: the settings in which the
    baselines differ from each other. With `--method {old,new} --width {64,128}` and `--versus
    method=old`, the set-up is the width, and each width's `new` is compared with its own `old`.
    """

    table: pd.DataFrame
    baseline: str  # a value of the last column

    def title(self, index: int, names: Names) -> str:
        return ", ".join(names.setting(*pair) for pair in self.table.iloc[index].items())


def settings_of(contender: Contender) -> dict[str, object]:
    """A contender's settings, with each range as text in place of a value."""
    return contender.settings | {flag: str(own) for flag, own in contender.ranges.items()}


def label(contenders: Sequence[Contender], versus: Sequence[str]) -> Labels:
    """A baseline is a contender that meets every condition of `versus`, or else the first."""
    settings = pd.DataFrame(map(settings_of, contenders))
    versus_flags, is_baseline = _baselines(settings, versus)
    texts = settings.map(value_text)
    flags = _flags_that_differ(contenders, texts, versus_flags)

    set_up_flags = [flag for flag in flags if texts[flag][is_baseline].nunique() > 1]
    name_flags = [flag for flag in flags if flag not in set_up_flags]
    names = texts[name_flags].agg(", ".join, axis=1)
    if set_up_flags:
        set_ups = texts[set_up_flags].agg(", ".join, axis=1)
        has_a_baseline = set_ups.isin(set_ups[is_baseline])
        without = "; ".join(names[~has_a_baseline])
        require(
            has_a_baseline.all(),
            f"no baseline has the {', '.join(set_up_flags)} of {without}; "
            "let --versus name one contender, or one for each set-up",
        )
    table = texts[set_up_flags].assign(**{", ".join(name_flags): names})
    return Labels(table.rename(columns=unshadowed), names[is_baseline].iloc[0])


def _baselines(settings: pd.DataFrame, versus: Sequence[str]) -> tuple[list[str], pd.Series]:
    """The flags that `versus` names, and which contenders are baselines."""
    if not versus:
        return [], pd.Series(settings.index == 0)
    flags = []
    is_baseline = pd.Series(True, settings.index)
    for condition in versus:
        flag, matches = matching(settings, "versus", condition)
        require(settings[flag][matches].nunique(dropna=False) == 1, "--versus takes one value")
        flags.append(flag)
        is_baseline &= matches
    conditions = " and ".join(versus)
    require(is_baseline.any(), f"no contender has {conditions}")
    require(not is_baseline.all(), f"every contender has {conditions}; add one that has not")
    return flags, is_baseline


def _flags_that_differ(
    contenders: Sequence[Contender], texts: pd.DataFrame, first: list[str]
) -> list[str]:
    """The flags that tell the contenders apart, after the `first` ones."""
    flags = list(first)
    for flag in texts.columns.drop([*MACHINE_FLAGS, *first], errors="ignore"):
        is_fixed = [flag in one.settings and flag not in one.ranges for one in contenders]
        if texts[flag][is_fixed].nunique() > 1:
            flags.append(flag)
    if not flags or texts.duplicated(flags).any():  # a range names a contender only where it must
        for contender in contenders:
            flags += [flag for flag in contender.ranges if texts[flag].nunique() > 1]
    flags = list(dict.fromkeys(flags)) or ["script"]
    require(not texts.duplicated(flags).any(), "two contenders are the same; remove one of them")
    return flags
