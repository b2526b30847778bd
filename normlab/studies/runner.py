"""The one runner behind every study: plan, train what is missing, and report."""

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from normlab.knee.sweep import by_variant
from normlab.reports import plot
from normlab.reports.output import Output, Page
from normlab.reports.reader import run_table
from normlab.reports.repeats import is_repeat
from normlab.runs.files import UNKNOWN
from normlab.runs.provenance import code, edits, same_code, versions
from normlab.runs.provenance.code import Code
from normlab.runs.settings import Settings, as_words
from normlab.runs.standing import Wanted
from normlab.support import tables
from normlab.support.cli import UserError, require
from normlab.sweeps.progress import Progress
from normlab.sweeps.rounds import train_in_rounds

Changes = Mapping[str, Any]  # a run's settings by name, where they are not the command line's


@dataclass(frozen=True)
class StudyFlags:
    """The flags of every script that runs studies."""

    dry_run: bool = False
    """Only print the queue lines of the runs that are due next."""
    report_only: bool = False
    """Train nothing, and report on the logs that there are."""
    same_code: bool = False
    """Your word that the code's latest edit changes no number, so that earlier runs still count."""
    jobs: int | None = None
    """Runs at a time. Unless given: one per core, or per entry of --gpus."""
    gpus: str | None = None
    """A GPU for each run at a time, such as 0,1."""
    out_dir: Path | None = None
    """Unless given: results for the default report, and else reports/ in the log folder."""
    format: plot.Format = "png"
    """The figures' file format."""
    table_format: tables.Format = "simple"

    def __post_init__(self) -> None:
        message = "--dry_run changes nothing, so it takes no --same_code"
        require(not (self.same_code and self.dry_run), message)


class Report(NamedTuple):
    runs: pd.DataFrame  # those that it rests on
    page: Page  # whose tables are also printed
    figures: Mapping[str, Figure] = {}  # each by its file's name
    csv: Mapping[str, pd.DataFrame] = {}
    answers: Sequence[str] = ()  # sentences that end the page, and are printed too
    page_name: str = "table"
    stale: Sequence[str] = ()  # patterns of files that it has at other times


def scored(predictions: Sequence[str], holds: Sequence[bool | None]) -> str:
    """A list for a page. None is for a prediction that the runs leave undecided."""
    words = {True: "holds", False: "fails", None: "is undecided"}
    pairs = zip(predictions, holds, strict=True)
    return "\n".join(f"- {prediction} **It {words[result]}.**" for prediction, result in pairs)


def have_ended(runs: pd.DataFrame) -> bool:
    return bool(runs["status"].isin(["finished", "diverged"]).all())


class Study(NamedTuple):
    question: str
    needs: Callable[["Runs"], Sequence[Changes]]  # given those so far; ended ones are skipped
    report: Callable[["Runs"], Report]


@dataclass(frozen=True)
class Runner:
    script: str  # its name, for the pages
    studies: Mapping[str, Study]
    flags: StudyFlags
    kind: type[Settings]
    log_dir: Path  # each study trains what it lacks in a folder of its name in it
    output: Output  # and has one for its report in this
    reuses: Sequence[Path] = ()  # more folders whose runs count, besides all the studies' own
    base: Changes = field(default_factory=dict)  # the settings that every run starts from
    trainer: tuple[Path, Code] | None = None  # a user's script, in place of the settings' own

    def run(self, names: Sequence[str], then: Callable[["Runs"], None] | None = None) -> int:
        """Return an exit status. `then` writes what concerns several studies."""
        known = names and set(names) <= set(self.studies)
        require(known, f"--studies takes one or more of {', '.join(self.studies)}")
        if self.flags.same_code:
            with contextlib.redirect_stdout(sys.stderr):
                for folder in filter(Path.is_dir, self._folders):
                    same_code.join_latest(folder, self._code())
        if self.flags.dry_run:
            for line in self._plan(names, self._read(names)):
                print(line)
            return 0
        status = 0 if self.flags.report_only else self._train(names)
        if status > 1:  # a failed run is shown as such; an interrupt just stops
            return status

        so_far = self._read(names)
        reports = {name: self.studies[name].report(so_far) for name in dict.fromkeys(names)}
        require(
            any(report.runs["folder"].notna().any() for report in reports.values()),
            f"no logs of these studies in {self.output.log_dirs[0]}; "
            "train them, or name another --log_dir",
        )
        for name, report in reports.items():
            self._write(name, report, due=len(self._plan([name], so_far)))
        if then:
            then(so_far)
        for note in dict.fromkeys(so_far.notes):
            print(note, file=sys.stderr)
        return status

    def _train(self, names: Sequence[str]) -> int:
        def plan(_: Progress) -> list[str]:
            # Studies list their largest runs last, and those should start first.
            return self._plan(names, self._read(names))[::-1]

        return train_in_rounds(plan, self.flags.jobs, self.flags.gpus)

    @property
    def _folders(self) -> list[Path]:
        return [*self.reuses, *(self.log_dir / name for name in self.studies)]

    def _code(self) -> Code:
        if self.trainer:
            return self.trainer[1]
        return code.on_disk(code.ROOT / self.kind.script, self.kind.experiment)

    def _read(self, names: Sequence[str]) -> "Runs":
        """The runs of one version of the code."""
        table = run_table(folder for folder in self._folders if any(folder.glob("*.csv")))
        today = self._code()
        joins = versions.joins(self._folders[0], self._folders)

        def of(version: str) -> Runs:
            return Runs(self, table, today.script, versions.same_as(today.script, version, joins))

        codes = table["code"][table["script"] == today.script]
        usual = codes.mode().iloc[0] if len(codes) else today.version
        # A report does not depend on today's code. Nor does skipping the runs of unknown code.
        with contextlib.suppress(UserError):
            if self.flags.report_only or (usual == UNKNOWN and not self._plan(names, of(usual))):
                return of(usual)
        return of(today.version)

    def _plan(self, names: Sequence[str], runs: "Runs") -> list[str]:
        """Queue lines. A run that several studies need goes to the first one's folder."""
        plan: dict[str, tuple[str, int]] = {}  # by tag, with its steps
        for name in names:
            needed = self.studies[name].needs(runs)
            for flag in self.base:
                is_overruled = needed and all(flag in changes for changes in needed)
                require(not is_overruled, f"the study {name} sets --{flag} itself")
            for changes in needed:
                settings = runs.settings(changes)
                tag = settings.tag
                found = runs.find(settings)
                if tag in runs.of_other_code and not found["folder"] and not self.flags.report_only:
                    other = runs.of_other_code[tag].log
                    record = other.record or {"code": UNKNOWN}
                    raise edits.refusal(other.path.parent, record, self._code())
                if self.trainer and found["log"] and not self.flags.report_only:
                    edits.check(Path(found["folder"]), found["log"].record, self._code())
                is_planned = tag in plan and plan[tag][1] >= settings.steps
                last_step = found.get("last_step", 0)
                if is_planned or Wanted.of(settings).is_met_by(found["status"], found, last_step):
                    continue
                flags = {**changes, **self.base, **changes, "log_dir": self.log_dir / name}
                plan[tag] = self._queue_line(flags), settings.steps
        return [line for line, _ in plan.values()]

    def _queue_line(self, flags: Changes) -> str:
        script = str(self.trainer[0] if self.trainer else self.kind.script)
        # A flag that is off anyway has no --no_ form.
        said = {k: v for k, v in flags.items() if v or getattr(self.kind, k, None) is not False}
        return shlex.join([script, *as_words(said)]).removeprefix("clamp_gen.py ")

    def _write(self, name: str, report: Report, due: int) -> None:
        question = self.studies[name].question
        note = f" Incomplete: {due} {'run is' if due == 1 else 'runs are'} due next." if due else ""
        origin = tables.provenance(self.script, report.runs["folder"].dropna())
        page = [f"# {question}", origin + note, *report.page, *report.answers]

        # Only tables and answers go to stdout, so that it can be piped into a paper.
        print(f"\n{question}{note}", file=sys.stderr, flush=True)
        for part in report.page:
            if isinstance(part, list):
                print(tables.render(part, self.flags.table_format), end="\n\n", flush=True)
        for answer in report.answers:
            print(answer, flush=True)
        output = self.output.under(name)
        output.write_page(f"{report.page_name}.md", page)
        for stem, table in report.csv.items():
            output.write_csv(f"{stem}.csv", table)
        for stem, figure in report.figures.items():
            output.save(figure, stem, self.flags.format)
        output.set_aside(report.stale, even_if_ours=True)


class Runs:
    """A study's runs so far. `table` has each one's row of `read_runs`, and its `log`."""

    def __init__(self, runner: Runner, table: pd.DataFrame, script: str, same: set[str]) -> None:
        """`same` holds the versions of the script's code that count."""
        is_other = (table["script"] == script) & ~table["code"].isin(same)
        self.of_other_code = {run.tag: run for run in table[is_other].itertuples()}
        table = table[~is_other]
        table = table[~is_repeat(table, table.filter(["tag", "steps", "stop_after"]))]
        self.table = table
        self.has_gpu = bool(runner.flags.gpus)
        self.notes = [f"left out: {cause}" for cause in table.attrs["left_out"].values()]
        if is_other.any():
            self.notes.append(f"left out: {is_other.sum()} runs of other versions of the code")
        self._runner = runner
        self._script = script
        one_of_each_tag = table[~is_repeat(table, ["tag"])]
        self._by_tag = {run["tag"]: run for run in one_of_each_tag.to_dict("records")}
        self._unreadable = {path.stem: path for path in table.attrs["left_out"]}

    @functools.cached_property
    def by_variant(self) -> pd.DataFrame:
        """The runs of a clamp trainer, as a condition's methods take them."""
        runs, notes = by_variant(self.table[self.table["script"] == self._script], eps=None)
        self.notes += notes
        return runs

    def settings(self, changes: Changes) -> Any:
        return self._runner.kind(**{**self._runner.base, **changes})

    def find(self, settings: Settings) -> dict[str, Any]:
        """The run's row. Its status may also be `missing` or `unreadable`."""
        absent = settings.config() | {"tag": settings.tag, "config": settings.config()}
        absent |= {"folder": None, "log": None, "status": "missing"}
        if not (run := self._by_tag.get(settings.tag)):
            if path := self._unreadable.get(settings.tag):
                return absent | {"status": "unreadable", "folder": str(path.parent)}
            return absent
        try:
            if run["log"].record:
                Wanted.of(settings).check(run["log"].record, run["log"].path)
        except UserError as error:
            self.notes.append(f"left out: {error}")
            return absent | {"status": "unreadable", "folder": run["folder"]}
        return run | settings.config()

    def of(self, wanted: Iterable[Changes]) -> pd.DataFrame:
        """A row for each of these, whether or not it has been run."""
        rows = {one.tag: self.find(one) for one in map(self.settings, wanted)}
        table = pd.DataFrame(list(rows.values()))
        return table.reindex(columns=table.columns.union(self.table.columns, sort=False))
