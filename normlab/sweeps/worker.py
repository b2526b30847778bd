"""The program behind width_worker.sh."""

import normlab.support.startup

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import joblib
import tyro

from normlab.runs.provenance import code
from normlab.runs.settings import check_ranges
from normlab.runs.where import frozen, indices_meeting
from normlab.support.cli import Argv, command, parse_flags, require
from normlab.support.disk import read_text
from normlab.support.terminal import stop_signals
from normlab.sweeps import after_an_edit, slurm
from normlab.sweeps.job import ANY_GPU, Job
from normlab.sweeps.progress import Progress
from normlab.sweeps.queue import as_queue_line, parse_queue
from normlab.sweeps.scheduler import Scheduler
from normlab.sweeps.survey import Survey
from normlab.sweeps.warm import warm_processes

_DEFAULT_QUEUE = Path("width_queue.txt")


@dataclass(frozen=True)
class Flags(slurm.SlurmFlags):
    """Train every run of a queue that has not finished, here or on a Slurm cluster."""

    queue: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="QUEUE")] = _DEFAULT_QUEUE
    """A text file with a trainer's flags on each line."""
    jobs: int | None = None
    """Runs at a time. Unless given: one per core, or per entry of --gpus; on Slurm, no throttle."""
    log_dir: Path | None = None
    """Put every run of the queue in this folder."""
    where: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    """Take only the lines with these settings, such as method=ortho seed=0,1."""
    force: bool = False
    """Move the lines' runs into old/ first, and so train them again."""
    status: bool = False
    """Say how far the queue is, and train nothing."""
    dry_run: bool = False
    """Print the command of each run that would start, and train nothing."""
    same_code: bool = False
    """Your word that the code's latest edit changes no number, so that earlier runs still count."""
    gpus: str | None = None
    """A GPU for each run at a time: 0,0,1,1 keeps two runs on each of two GPUs."""

    def __post_init__(self) -> None:
        check_ranges(self, {"jobs": (1, 4_096)})
        is_list = self.gpus is None or re.fullmatch(r"\d+(, ?\d+)*", self.gpus)
        require(is_list, "--gpus takes numbers, such as 0,0,1,1")
        self.check_slurm_flags(self.gpus)
        message = "--status and --dry_run change nothing, so they take no --same_code or --force"
        is_only_looking = self.status or self.dry_run
        require(not (is_only_looking and (self.same_code or self.force)), message)


def _slots(flags: Flags) -> list[str | None]:
    """The GPU, or None, of each run at a time."""
    if not flags.gpus:
        return [None] * (flags.jobs or joblib.cpu_count())  # which knows of a container's quota
    gpus = [gpu.strip() for gpu in flags.gpus.split(",")]
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is not None:  # then --gpus counts within those
        visible = [gpu for gpu in allowed.split(",") if gpu]
        message = f"--gpus {flags.gpus}: CUDA_VISIBLE_DEVICES allows {len(visible)}, counted from 0"
        require(max(map(int, gpus)) < len(visible), message)
        gpus = [visible[int(gpu)] for gpu in gpus]
    return [gpus[slot % len(gpus)] for slot in range(flags.jobs or len(gpus))]


def _survey(jobs: list[Job], problems: list[str], flags: Flags) -> int:
    """Carry out --status, --dry_run or --slurm, none of which trains anything here."""
    survey = Survey(jobs)
    problems = problems + survey.refusals
    for problem in dict.fromkeys(problems):
        print(f"error: {problem}", file=sys.stderr)
    if flags.status:
        survey.print_status(len(_slots(flags)))
    elif flags.dry_run:
        gpu = slurm.gpu_of(flags.sbatch_options) if flags.slurm else None
        if flags.gpus:
            gpu = ANY_GPU
        for job in survey.due:
            print(as_queue_line(job.on(gpu)))
        print(f"{len(jobs)} runs: {survey.summary}", file=sys.stderr)
    elif survey.due:
        slurm.submit(survey.due, flags.sbatch_options, throttle=flags.jobs)
    else:
        print(f"nothing to submit: {survey.summary}")
    return 2 if problems else 0


@command
@warm_processes()
def main(argv: Argv = None) -> int:
    flags = parse_flags(Flags, argv)
    queue = flags.queue
    if queue == _DEFAULT_QUEUE and not queue.exists() and (code.ROOT / queue).exists():
        queue = code.ROOT / queue
        print(f"using {queue}", file=sys.stderr)
    require(queue.is_file(), f"there is no queue file {queue}")

    def read(text: str) -> tuple[list[Job], list[str]]:
        jobs, problems = parse_queue(text, queue, flags.log_dir)
        if flags.where:
            settings = [frozen(job.config) | {"script": job.script.name} for job in jobs]
            jobs = [jobs[index] for index in indices_meeting(settings, flags.where)]
        return jobs, problems

    is_survey = flags.status or flags.dry_run or flags.slurm
    if flags.force or flags.same_code or is_survey:
        jobs, problems = read(read_text(queue))
        if flags.force:
            print(f"--force: moved {after_an_edit.set_aside(jobs)} runs to old/")
        if flags.same_code:
            after_an_edit.join_latest(jobs)
        if is_survey:
            return _survey(jobs, problems, flags)
    with contextlib.closing(Progress()) as progress:
        scheduler = Scheduler(queue, read, _slots(flags), progress)
        status = scheduler.drain()
    if not stop_signals:
        print(scheduler.summary)
    return status


def train(
    lines: Sequence[str],
    jobs: int | None,
    gpus: str | None,
    progress: Progress,
    after_each_run: Callable[[Job], None] | None,
) -> int:
    """Train one round of a script that plans its own runs. All output goes to stderr."""
    slots = _slots(Flags(jobs=jobs, gpus=gpus))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        queue = Path(folder, "queue.txt")
        queue.write_text("\n".join(lines), encoding="utf-8")
        read = functools.partial(parse_queue, path=queue, log_dir=None)
        return Scheduler(queue, read, slots, progress, after_each_run).drain()


if __name__ == "__main__":
    sys.argv[0] = "width_worker.sh"  # for --help
    sys.exit(main())
