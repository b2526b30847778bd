"""Does a method beat a tuned baseline? Tune each several times over, and compare on fresh seeds.

    echo 'mine.py --method {adamw,muon} --lr 1e-3:3e-2 --wd 0.3:10' > race.txt
    python tune.py race.txt --versus method=adamw --log_dir mine/race

Each expansion of a line is a contender. It gets several independent searches, and each search's
winner runs on seeds that had no part in choosing it. Most of the uncertainty is in which winner a
search finds, so every interval is over the searches. The same command resumes.
"""

import normlab.support.startup

import contextlib
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import tyro
from filelock import Timeout

from normlab.reports.names import PLAIN, Names, RenameFlag
from normlab.reports.output import output_for
from normlab.runs.settings import check_ranges
from normlab.runs.where import indices_meeting
from normlab.studies.runner import StudyFlags
from normlab.support.cli import Argv, UserError, command, parse_flags, require
from normlab.support.disk import lock, make_folder
from normlab.sweeps import after_an_edit, slurm
from normlab.sweeps.job import Job
from normlab.sweeps.progress import Progress
from normlab.sweeps.queue import as_queue_line
from normlab.sweeps.rounds import train_in_rounds
from normlab.sweeps.warm import warm_processes
from normlab.tuning import checks, findings, naming, report, tables
from normlab.tuning.contenders import Contender, read_contenders
from normlab.tuning.proposals import Proposal, Proposals
from normlab.tuning.results import TRIES, Results
from normlab.tuning.search import best_trial, next_points
from normlab.tuning.study import MOST_SEEDS, Budget, Study

USUAL_SEARCHES = 5
MOST_TRIALS = 5_000  # of one contender, over all its searches


@dataclass(frozen=True, kw_only=True)
class Flags(slurm.SlurmFlags, StudyFlags):
    """Tune each contender of a queue with the same budget, and compare them on fresh seeds."""

    queue: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="QUEUE")]
    """A queue in which a value may be a range, as in --lr 1e-3:3e-2, or a choice, as in a|b."""
    searches: int | None = None
    """Independent searches for each contender. Unless given: 5, or 1 for a lone contender."""
    trials: int = 32
    """How many points each search tries."""
    seeds: int = 10
    """Fresh seeds for each contender, rounded up to share evenly among its winners."""
    versus: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """The baseline, as in method=adamw. Repeat it to name two settings. Unless given: the first."""
    y: str | None = None
    """The outcome to minimise, such as val_loss. Unless given: the one that the log folder last
    used, or else T, the steps to reach the goal."""
    maximize: bool = False
    """A larger --y is better. The folder remembers this too."""
    minimize: bool = False
    """A smaller --y is better, as is usual. This takes back a mistaken --maximize."""
    report: tuple[str, ...] = ()
    """More outcomes to report, such as test_acc. They choose nothing, and train nothing."""
    columns: tuple[str, ...] = ()
    """The logged columns in the figure of the winners' curves. Unless given: the outcomes'."""
    rename: RenameFlag = field(default_factory=list)
    where: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    """Train only the contenders with these settings, such as method=ortho."""
    force: bool = False
    """Move those contenders' runs and proposals into old/ first, and so tune them again."""
    log_dir: Path | None = None
    """Where every run goes. Unless given: logs/tune/NAME, for the queue NAME.txt."""
    out_dir: Path | None = None
    """Where the tables and figures go. Unless given: reports/ in the log folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_slurm_flags(self.gpus)
        check_ranges(self, {"searches": (1, 100), "trials": (1, 1_000), "seeds": (2, MOST_SEEDS)})
        all_trials = (self.searches or USUAL_SEARCHES) * self.trials
        require(
            all_trials <= MOST_TRIALS, f"--searches times --trials must be at most {MOST_TRIALS:,}"
        )
        require(not (self.maximize and self.minimize), "give --maximize or --minimize, not both")
        is_looking = self.dry_run or self.report_only
        require(not (self.force and is_looking), "--dry_run and --report_only take no --force")

    @property
    def folder(self) -> Path:
        return self.log_dir or Path("logs/tune", self.queue.stem)


def propose(study: Study) -> list[Proposal]:
    """Each search proposes its next round or, once its trials are done, its winner's fresh runs."""
    proposals = []
    for search, tried, costs in study.histories():
        ranges = search.contender.ranges
        if len(tried) < study.budget.trials:
            seed = search.contender.random_number(search.number)
            points = next_points(ranges, tried, costs, study.budget.trials, seed)
            proposals += study.next_trials(search, points)
        else:  # a winner that has been written down stays, as when --seeds is raised
            winner = study.winner(search) or tried[best_trial(ranges, tried, costs)]
            proposals += study.next_fresh_runs(search, winner)
    return proposals


def plan_round(study: Study) -> list[Job]:
    """The runs to train next. If every trial has a result, first write down a new round."""
    # A point that the script refuses has its result at once, so a round may leave nothing to train.
    while not study.has_trials_due():
        proposals = propose(study)
        if not proposals:
            break
        study.write_down(proposals)
    return study.due()


def train(study: Study, flags: Flags) -> int:
    """Train round after round on this machine, and return an exit status."""

    def plan(progress: Progress) -> list[str]:
        due = plan_round(study)
        proposed = len(study.runs())
        progress.done_earlier = proposed - len(due)
        progress.due_later = study.size - proposed
        return [as_queue_line(job) for job in due]

    check = checks.FirstRunCheck(study.objective.y)
    status = train_in_rounds(
        plan, flags.jobs, flags.gpus, tries=TRIES, after_each_run=check.after_run
    )
    if status > 1:  # it was stopped; 1 only says that some trials failed, which is a result
        return status
    if due := study.due():
        advice = "mend the cause, and the same command goes on"
        print(f"error: {len(due)} runs could not end; {advice}", file=sys.stderr)
        return 1
    return 0


def print_round(study: Study, flags: Flags) -> None:
    gpu = slurm.gpu_of(flags.sbatch_options) if flags.slurm else None
    due = plan_round(study)
    for job in due:
        print(as_queue_line(job.on(gpu)))
    if not due:
        print("no runs are due; leave out --dry_run for the report", file=sys.stderr)


def apply_force_and_same_code(study: Study, flags: Flags, a_job_of_each: list[Job]) -> None:
    if flags.force:
        moved = study.start_again(study.contenders, whole_file=not flags.where)
        print(f"--force: moved {moved} runs to old/", file=sys.stderr)
    if flags.same_code:
        with contextlib.redirect_stdout(sys.stderr):
            after_an_edit.join_latest(a_job_of_each)


def open_study(contenders: list[Contender], flags: Flags) -> Study:
    is_compared = len(contenders) > 1 and any(one.is_tuned for one in contenders)
    searches = flags.searches or (USUAL_SEARCHES if is_compared else 1)
    budget = Budget(searches, flags.trials, seeds_per_winner=math.ceil(flags.seeds / searches))
    proposals = Proposals(flags.folder, contenders)
    starts_afresh = flags.force and not flags.where
    maximize = flags.maximize if flags.maximize or flags.minimize else None
    objective = checks.objective_for(proposals, flags.y, maximize, may_change=starts_afresh)
    results = Results(flags.folder, checks_code=not flags.report_only)
    return Study(contenders, budget, objective, proposals, results)


def why_others_are_not_ready(study: Study) -> str:
    """After --where, the other contenders may be untrained, or may be from before an edit."""
    try:
        to_come = study.count_runs_to_come()
    except UserError as error:
        return str(error)
    return f"{to_come} runs have yet to end; leave out --where" if to_come else ""


def write_report(study: Study, labels: naming.Labels, names: Names, flags: Flags) -> None:
    found = findings.gather(study, labels, flags.report)
    # Files of a report that was made with other choices are moved to old/, and not overwritten.
    choices = {"lines": list(map(str, study.contenders)), "versus": " ".join(flags.versus) or None}
    choices |= study.budget._asdict() | study.objective._asdict()
    output = output_for(flags.out_dir, [flags.folder], None, choices)
    report.show(found, names, flags.table_format)
    report.write(study, found, names, output, flags.columns, flags.format)
    names.note_unused()


@contextlib.contextmanager
def only_tuner_in(folder: Path) -> Iterator[None]:
    make_folder(folder, "--log_dir")
    try:
        held = lock(folder / "proposals.lock", "use a --log_dir").acquire(timeout=0)
    except Timeout:
        advice = f"wait for it, or let ./width_worker.sh {folder / 'proposals.txt'} help it"
        raise UserError(f"another tune.py is running in {folder}; {advice}") from None
    with held:
        yield


@command
@warm_processes()
def main(argv: Argv = None) -> int:
    flags = parse_flags(Flags, argv)
    names = Names(flags.rename)
    require(flags.queue.is_file(), f"there is no queue file {flags.queue}")
    contenders, a_job_of_each = read_contenders(flags.queue, flags.folder)
    labels = naming.label(contenders, flags.versus)
    indices = indices_meeting(list(map(naming.settings_of, contenders)), flags.where)
    if flags.report_only:
        write_report(open_study(contenders, flags), labels, names, flags)
        return 0

    with only_tuner_in(flags.folder):
        study = open_study(contenders, flags)
        chosen = replace(study, contenders=[contenders[n] for n in indices])  # by --where
        titles = [labels.title(n, PLAIN) for n in indices]
        print(tables.plan(chosen, titles), file=sys.stderr, flush=True)
        apply_force_and_same_code(chosen, flags, a_job_of_each)
        if flags.dry_run:
            print_round(chosen, flags)
            return 0
        if flags.slurm and (due := plan_round(chosen)):
            slurm.submit(due, flags.sbatch_options, throttle=flags.jobs)
            print("run the same command again, without any --force, once that array has ended")
            return 0
        if not flags.slurm and (status := train(chosen, flags)):
            return status

        # The chosen contenders have had all their runs.
        if flags.where and (reason := why_others_are_not_ready(study)):
            print(f"note: those are tuned, but there is no table yet: {reason}", file=sys.stderr)
        else:
            write_report(study, labels, names, flags)
    return 0


if __name__ == "__main__":
    sys.exit(main())
