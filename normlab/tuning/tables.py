"""A study's findings as printed tables and as CSV files, and its plan in words."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from normlab.reports.averages import SEARCH, mean_of
from normlab.reports.effect_report import effect_heading
from normlab.reports.names import PLAIN, Names
from normlab.reports.paired import Comparison, effect_of, effect_text
from normlab.reports.sweep_report import mean_row
from normlab.support.tables import Row
from normlab.tuning.findings import Findings, Tuned
from normlab.tuning.naming import Labels
from normlab.tuning.ranges import Choice, Point, meaning, word_of
from normlab.tuning.study import CONTENDER, Budget, Study
from normlab.tuning.verdicts import what_would_narrow

_OF_EACH_OUTCOME = ["value", "value_low", "value_high", "effect", "low", "high", "verdict"]


def plan(study: Study, titles: list[str]) -> str:
    lines = [f"The plan is to {study.objective}, with {study.size} runs in {study.folder}."]
    for title, contender in zip(titles, study.contenders, strict=True):
        lines.append(f"  {title}: {effort(study.budget, is_tuned=contender.is_tuned)}")
        lines += [f"    --{flag} {span.description}" for flag, span in contender.ranges.items()]
    return "\n".join(lines)


def effort(budget: Budget, *, is_tuned: bool) -> str:
    if not is_tuned:
        return f"no tuning, and {counted(budget.searches * budget.seeds_per_winner, 'seed')}"
    searches = counted(budget.searches, "search")
    trials = counted(budget.trials, "trial")
    whose = "each winner" if budget.searches > 1 else "the winner"
    return (
        f"{searches} of {trials}, and {counted(budget.seeds_per_winner, 'fresh seed')} for {whose}"
    )


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("ch") else "s"
    return f"{count} {noun}{ending if count != 1 else ''}"


def printed(findings: Findings, names: Names) -> list[list[Row]]:
    """A table for each outcome, and one of the settings."""
    tables = [_outcome_rows(found, names) for found in findings.comparisons]
    rows = []
    for (_, label), tuned in zip(findings.labels.table.iterrows(), findings.tuned, strict=True):
        row: Row = {names.column(key): names.value(value) for key, value in label.items()}
        best = tuned.recommended.items()
        values = [f"{names.column(flag)} {names.value(word_of(value))}" for flag, value in best]
        row["recommended"] = ", ".join(values) or "-"
        if findings.budget.searches > 1:
            spreads = [_spread(tuned, flag, names) for flag in tuned.recommended]
            row["the searches' winners"] = ", ".join(spreads) or "-"
        rows.append(row | {"failed": tuned.failed, "note": "; ".join(map(str, tuned.notes)) or "-"})
    return [*tables, rows]


def _outcome_rows(found: Comparison, names: Names) -> list[Row]:
    rows = []
    for arm, runs in zip(found.arms.to_dict("records"), found.runs, strict=True):
        row = mean_row(arm, found.keys, found.y, names)
        if found.arms["within"].notna().any() and "reached" in row:
            within = f" within {arm['within']:,.0f} steps" if pd.notna(arm["within"]) else ""
            row["reached"] = f"{arm['reached']}{within}"
        if len(found.arms) > 1:
            row[effect_heading(found, names)] = effect_text(arm)
            advice = _advice(arm, runs, found.y)
            row["verdict"] = f"{arm['verdict']}; {advice}" if advice else arm["verdict"]
        rows.append(row)
    return rows


def _advice(arm: Mapping[str, Any], runs: pd.DataFrame, y: str) -> str:
    if arm["verdict"] != "no clear effect" or arm["low"] == arm["high"]:
        return ""
    return f"more {what_would_narrow(runs, y)} would narrow it"


def _spread(tuned: Tuned, flag: str, names: Names) -> str:
    """Where the winners lie, as in `lr 0.011 to 0.03`, or `act relu (4) or silu (1)`."""
    span = tuned.contender.ranges[flag]
    won = [winner[flag] for winner in tuned.winners]
    if isinstance(span, Choice):
        counts = [f"{names.value(one)} ({won.count(one)})" for one in span.options if one in won]
        return f"{names.column(flag)} {' or '.join(counts)}"
    return f"{names.column(flag)} {word_of(min(won))} to {word_of(max(won))}"


def by_contender(findings: Findings) -> pd.DataFrame:
    """The table of tune.csv, with a row for each contender."""
    first, *others = findings.comparisons
    rows = []
    for arm, runs, tuned in zip(
        first.arms.to_dict("records"), first.runs, findings.tuned, strict=True
    ):
        is_tuned = tuned.contender.is_tuned
        notes = filter(None, [*map(str, tuned.notes), _advice(arm, runs, first.y)])
        row = dict(arm)
        row["trials"] = findings.budget.trials if is_tuned else 0
        row["note"] = "; ".join(notes)
        row["searches"] = findings.budget.searches if is_tuned else 0
        row["failed"] = tuned.failed
        row |= _as_columns("best", tuned.recommended)
        for flag, span in tuned.contender.ranges.items():
            if not isinstance(span, Choice) or span.is_ordered:
                won = [float(winner[flag]) for winner in tuned.winners]
                row |= {f"least_{flag}": min(won), f"most_{flag}": max(won)}
        rows.append(row)
    table = pd.DataFrame(rows)
    for found in others:
        own = found.arms.reindex(columns=_OF_EACH_OUTCOME)
        table = table.join(own.add_prefix(f"{found.y}_"))
    return table


def by_search(findings: Findings) -> pd.DataFrame:
    """The table of tune_searches.csv: each search's winner, and its means over its fresh seeds."""
    rows = []
    for (index, number), trials in findings.trials.groupby([CONTENDER, SEARCH]):
        row = findings.labels.table.iloc[index].to_dict()
        row |= {"search": number, "trials": len(trials), "seeds": findings.budget.seeds_per_winner}
        row["failed"] = (trials["status"] != "finished").sum()
        for found in findings.comparisons:
            prefix = "" if found is findings.comparisons[0] else f"{found.y}_"
            fresh = found.runs[index][found.runs[index][SEARCH] == number]
            row[f"{prefix}reached"] = fresh["has_reached"].sum()
            row[f"{prefix}value"] = mean_of(fresh, found.y)["value"]
            if found.arms["verdict"][index] != "baseline":
                row[f"{prefix}effect"] = effect_of(fresh, found.y)["effect"]
        rows.append(row | _as_columns("best", findings.tuned[index].winners[int(number) - 1]))
    return pd.DataFrame(rows)


def _as_columns(prefix: str, point: Point) -> dict[str, Any]:
    return {f"{prefix}_{flag}": meaning(str(value)) for flag, value in point.items()}


def winners_queue(study: Study, labels: Labels) -> str:
    """The text of winners.txt."""
    lines = ["# The fresh runs of each search's winner. Edit a copy to try them on another task."]
    for index, contender in enumerate(study.contenders):
        lines += ["", f"# {' '.join(labels.title(index, PLAIN).split())}"]
        for search in study.searches_of(contender):
            lines += [run.line(study.folder) for run in study.fresh_runs(search) if not run.refusal]
    return "\n".join(lines) + "\n"
