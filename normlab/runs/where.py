"""Choose runs by NAME=VALUE, as --where does in the worker and in the reports."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from normlab.runs.tags import spell
from normlab.support.cli import require, suggestion

_SPELLED_OUT = {"learning_rate": "lr", "weight_decay": "wd", "N": "norm"}


def meeting(runs: pd.DataFrame, where: list[list[str]]) -> pd.DataFrame:
    """The rows that meet every condition of every --where."""
    for condition in itertools.chain(*where):
        _, matches = matching(runs, "where", condition)
        runs = runs[matches]
    return runs


def indices_meeting(settings: Sequence[Mapping[str, Any]], where: list[list[str]]) -> list[int]:
    """The indices of the settings that meet every condition."""
    return list(meeting(pd.DataFrame(settings), where).index)


def check_name(flag: str, name: str, known: list[str]) -> None:
    likely = f"final_{name}" if f"final_{name}" in known else _SPELLED_OUT.get(name, name)
    require(name in known, f"--{flag}: these runs have no `{name}`{suggestion(likely, known)}")


def matching(runs: pd.DataFrame, flag: str, condition: str) -> tuple[str, pd.Series]:
    """The name in NAME=VALUE, and which runs have that value."""
    name, equals, wanted = condition.partition("=")
    require(equals, f"--{flag} takes NAME=VALUE, such as eps=1e-16, not `{condition}`")
    check_name(flag, name, list(runs.columns.drop(["log", "config"], errors="ignore")))
    matches = runs[name].map(lambda value: _is_written_as(value, wanted))
    if not matches.any():  # only then is 3,4 two values, and not one tuple
        words = wanted.split(",")
        matches = runs[name].map(lambda value: any(_is_written_as(value, word) for word in words))
    values = ", ".join(runs[name].map(value_text).drop_duplicates().head(20))
    require(matches.any(), f"--{flag} {condition} keeps no run; `{name}` is {values}")
    return name, matches


def _is_written_as(value: Any, word: str) -> bool:
    if isinstance(value, str):  # in which 1.1 is not 1.10
        return word in (value, value_text(value))
    if isinstance(value, tuple):
        words = word.replace(",", " ").split()
        return len(words) == len(value) and all(map(_is_written_as, value, words))
    try:
        return float(word) == value
    except ValueError:
        return word.strip().lower() == value_text(value).lower()


def value_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(value_text, value))
    if pd.isna(value):
        return "none"
    if isinstance(value, float | np.floating):
        return spell(float(value))
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]{52}$", r"\1", str(value))  # a text's hash, as in tags


def frozen(value: Any) -> Any:
    """The value with tuples for its lists. JSON has made them lists, which pandas cannot group."""
    if isinstance(value, dict):
        return {name: frozen(one) for name, one in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list) else value
