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
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.clamp.settings import ClampSettings
from normlab.knee import figures, intervals, law, summary, sweep_tables
from normlab.knee.conditions import Condition
from normlab.knee.knee import BASELINE_EPS
from normlab.knee.search import FREE_STEPS, Changes
from normlab.knee.sweep import DOSE_COLUMNS, finished
from normlab.reports.output import RESULTS, Output
from normlab.runs.code import Code
from normlab.runs.settings import spell
from normlab.studies.clamp.by_variant import sweep_of
from normlab.studies.runner import Folders, Report, Runner, Runs, Seen, Study, StudyFlags
from normlab.support.cli import (
    Argv,
    command,
    flag_names,
    parse_each_flag,
    parse_flags,
    parse_own_flags,
    require,
)
from normlab.support.tables import Row, cell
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
    """Unless given: a folder for the set-up in reports/ of --log_dir; with no flags, in results."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.seeds <= 1_000, "--seeds is a count, from 1 to 1,000")


def _settings_like(trainer: Path | None, passed_on: list[str]) -> tuple[ClampSettings, Code | None]:
    """Of the clamped runs, but for their norm and seed; and the code of a user's script."""
    argv = ["--norm", "1", "--stop_after", "0", *passed_on]
    if not trainer:
        return parse_flags(ClampSettings, ["--clamp", "total", *argv]), None
    kind, code = settings_class(trainer, argv)
    require(issubclass(kind, ClampSettings), f"{trainer} does not train under the clamp")
    clamp = ["--clamp", "total"] if kind.clamp == "none" else []  # it may have one of its own
    return kind(**parse_each_flag(kind, [*clamp, *argv])), code


def _set_up(flags: Flags, passed_on: list[str]) -> tuple[Condition, Code | None]:
    given = flag_names(passed_on)
    for name in ("norm", "seed", "force", "eps_switch_step", "eps_after"):
        require(name not in given, f"the search takes no --{name}; it is for the trainer")
    asks_for_free = re.search(r"--clamp[ =]none", " ".join(passed_on))
    require(not asks_for_free, "a knee needs a clamp; leave out --clamp none")
    like, code = _settings_like(flags.trainer, passed_on)
    require(like.optimizer != "atan2", "--optimizer atan2 has no eps, and so no knee to find")
    require(like.eps > BASELINE_EPS, f"--eps must be above the baseline's, {BASELINE_EPS:g}")

    changes: Changes = {"clamp": like.clamp}
    for field in dataclasses.fields(like):
        value = getattr(like, field.name)
        if (field.name in given or value != field.default) and field.name != "norm":
            changes[field.name] = value
    search: dict[str, Any] = {"seeds": flags.seeds, "width": 1, "cap": _CAP}
    return Condition("", changes, like.eps, **search, make=type(like)), code


@dataclass(frozen=True)
class _Finder:
    set_up: Condition
    script: str

    def pilots(self, so_far: Runs) -> list[Changes]:
        return [run for run in self.set_up.pilots(self._runs(so_far)) if "norm" in run]

    def searches(self, so_far: Runs) -> list[Changes]:
        runs = self._runs(so_far)
        needed = self.set_up.pilots(runs)
        if not needed and (search := self._search(runs)):
            # The other seeds wait until the first has shown that there is a knee.
            first = replace(search, seeds=1)
            is_bracketed = intervals.brackets(first.pairs(runs)).notna().sum(axis=None) == 2
            needed = first.next_runs(runs) or (search.next_runs(runs) if is_bracketed else [])
        has_default_norm = type(self.set_up.settings).norm is not None  # a script of one's own may
        return [{"norm": None} | run if has_default_norm else run for run in needed]

    def prediction_report(self, so_far: Runs) -> Report:
        pilots = self.set_up.prediction(self._runs(so_far)).pilots
        rows: list[Row] = [
            {
                "pilot at N": cell(norm),
                "T": sweep_tables.time_cell(run["T"], run["censored"] == 1),
                "least grad_rms": cell(law.least_gradient(run), ".1e"),
            }
            for norm, run in pilots.iterrows()
        ]
        return Report(pilots, [self._name(), rows, self.predicted(so_far)], page_name="prediction")

    def predicted(self, so_far: Runs) -> str:
        prediction = self.set_up.prediction(self._runs(so_far))
        if prediction.next_norm:
            return "No prediction yet, since the pilot runs have not ended."
        if prediction.knee == math.inf:
            return "Predicted: no knee, since float32's rounding keeps the gradient above this eps."
        if not prediction.knee > 0:
            return "No prediction, since no pilot run groks with its gradient clear of rounding."
        return f"Predicted knee: {prediction.knee:.1f}"

    def report(self, so_far: Runs) -> Report:
        clamped, free = self.set_up.runs(self._runs(so_far))
        runs = self.set_up.paired(self._runs(so_far))
        page: list[str | list[Row]] = [self._name(), self.predicted(so_far), self.measured(so_far)]
        if finished(runs).empty:
            return Report(pd.concat([clamped, free]), page, page_name="knee", stale=_KNEE_FILES)
        knees = pd.DataFrame([summary.of_variant(runs, self.set_up.eps, BASELINE_EPS)[0]])
        page.append(sweep_tables.bracket_rows(finished(runs), self.set_up.eps, BASELINE_EPS))
        figure = figures.knee_figure(finished(clamped), knees)
        csv = {"width_knees": knees, "width_dose_response": finished(runs)[DOSE_COLUMNS]}
        csv["width_knees_to_quote"] = summary.to_quote(knees)
        return Report(runs, page, {"fig_width_knee": figure}, csv, page_name="knee")

    def measured(self, so_far: Runs) -> str:
        runs = self._runs(so_far)
        clamped, free = self.set_up.runs(runs)
        by_seed = intervals.brackets(self.set_up.pairs(runs))
        steps = clamped["last_step"].sum() + free["last_step"].sum()
        cost = f"It took {len(clamped) + len(free)} runs and {steps:,.0f} steps."
        wc = f"W_c(0.5) is {cell(free['wc_50'].astype(float).mean(), '.1f')}."
        if self.searches(so_far):
            return "No knee yet, since the search has not ended."
        tried = ", ".join(f"{norm:.3g}" for norm in sorted(set(clamped["N"])))
        if (clamped["status"] == "diverged").all():
            return f"No knee, since every clamped run diverged; try a lower --lr. {cost}"
        if by_seed.isna().all(axis=None):
            advice = "try more --steps, a larger --train_frac or another --stop_acc"
            return f"No knee, since nothing groks at N = {tried}; {advice}. {cost}"
        if by_seed["high"].isna().all():
            highest = by_seed["low"].max()
            is_wall = (clamped["N"] > highest).any()
            why = "beyond which the baseline does not grok" if is_wall else "where the search ends"
            return f"No knee up to N = {highest:.4g}, {why}. {wc} {cost}"
        if by_seed["low"].isna().all():
            lowest = by_seed["high"].min()
            return (
                f"The knee is at or under N = {lowest:.4g}, below which nothing groks. {wc} {cost}"
            )
        if pd.notna((found := intervals.knee_interval(by_seed)).mean):
            return f"Knee: {sweep_tables.interval_text(found)} (95% interval). {wc} {cost}"
        ends = ", ".join(map(sweep_tables.bracket_cell, by_seed["low"], by_seed["high"]))
        return (
            f"Knee, by seed: {ends}; no interval, since {intervals.why_none(by_seed)}. {wc} {cost}"
        )

    def _runs(self, so_far: Runs) -> pd.DataFrame:
        """A baseline or free run that used up a smaller budget than today's has yet to end."""
        runs = sweep_of(so_far, self.script).copy()
        is_free = runs["clamp"] == "none"
        free_budget = self.set_up.changes.get("steps", FREE_STEPS)
        is_short = (is_free & (runs["last_step"] < free_budget)) | (
            (runs["eps"] == BASELINE_EPS) & (runs["last_step"] < self.set_up.settings.steps)
        )
        runs.loc[is_short & (runs["censored"] == 1), ["status", "censored"]] = (
            "unfinished",
            math.nan,
        )
        return runs

    def _name(self) -> str:
        return f"The set-up is {self.set_up.variant}, at eps {self.set_up.eps:g}."

    def _search(self, runs: pd.DataFrame) -> Condition | None:
        """From the predicted knee, or else from W_c or a norm that groks. None if nothing does."""
        clamped, free = self.set_up.runs(runs)
        prediction = self.set_up.prediction(runs)
        guesses = [prediction.knee, free.query("seed == 0")["wc_50"].mean()]
        guesses.append(prediction.pilots.query("censored == 0").index.max())
        if guess := next((norm for norm in guesses if 0 < norm < math.inf), None):
            return replace(self.set_up, guess=guess, highest=_REACH * guess)
        return None


def _output(flags: Flags, set_up: Condition) -> Output:
    name = set_up.variant + ("" if set_up.eps == ClampSettings.eps else f"_eps{spell(set_up.eps)}")
    choices = {"set-up": name, "seeds": flags.seeds}
    is_usual = choices == {"set-up": "ref", "seeds": Flags.seeds}
    if is_usual and flags.log_dir.resolve() == Flags.log_dir.resolve():
        folder = RESULTS / "knee_find"
    else:
        folder = flags.log_dir / "reports" / name
    return Output(flags.out_dir or folder, [flags.log_dir], choices)


@command
def main(argv: Argv = None) -> int:
    flags, passed_on = parse_own_flags(Flags, argv)
    set_up, code = _set_up(flags, passed_on)
    finder = _Finder(set_up, flags.trainer.name if flags.trainer else ClampSettings.script)
    output = _output(flags, set_up)

    def run(stage: Study, answer: Callable[[Runs], str], flags: Flags = flags) -> int:
        runner = Runner(
            script="knee_find.py",
            studies={"": stage},  # with no name, its report gets no folder of its own
            folders={"": Folders(flags.log_dir, (flags.log_dir,))},
            flags=flags,
            kind=set_up.make,
            output=output,
            trainer=(flags.trainer.resolve(), code) if flags.trainer and code else None,
        )

        def conclude(seen: Seen) -> None:
            output.set_aside(["knee.md", *_KNEE_FILES], even_if_ours=False)
            print(answer(seen[""]), flush=True)

        return runner.run([""], then=conclude)

    predict = Study("Where should the knee be?", finder.pilots, finder.prediction_report)
    measure = Study("Where is the knee?", finder.searches, finder.report)
    if flags.predict_only:
        return run(predict, finder.predicted)
    if flags.dry_run:
        return run(measure, finder.measured)
    once_joined = replace(flags, same_code=False)
    status = run(predict, finder.predicted)
    return status if status > 1 else max(status, run(measure, finder.measured, once_joined))


if __name__ == "__main__":
    sys.exit(main())
