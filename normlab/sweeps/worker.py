"""The program behind width_worker.sh."""

import normlab.support.startup

import contextlib
import functools
import os
import re
import shlex
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import joblib
import pandas as pd
import tyro

from normlab.runs import files
from normlab.runs.provenance import code, versions
from normlab.runs.settings import check_ranges
from normlab.runs.where import frozen, matching
from normlab.support.cli import Argv, UserError, command, parse_flags, require
from normlab.support.disk import read_text
from normlab.support.terminal import stop_signals
from normlab.sweeps import failures, slurm
from normlab.sweeps.job import Job
from normlab.sweeps.progress import Progress, duration, longest_silence
from normlab.sweeps.queue import parse_queue
from normlab.sweeps.scheduler import Scheduler
from normlab.sweeps.trainers import OURS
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
        require(not (self.same_code or self.force) or not (self.status or self.dry_run), message)


def _slots(flags: Flags) -> list[str | None]:
    """The GPU, or None, of each run at a time."""
    if not flags.gpus:
        return [None] * (flags.jobs or joblib.cpu_count())  # which knows of a container's quota
    gpus = [gpu.strip() for gpu in flags.gpus.split(",")]
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:  # count within those
        visible = [gpu for gpu in allowed.split(",") if gpu]
        message = f"--gpus {flags.gpus}: CUDA_VISIBLE_DEVICES allows {len(visible)}, counted from 0"
        require(max(map(int, gpus)) < len(visible), message)
        gpus = [visible[int(gpu)] for gpu in gpus]
    return [gpus[slot % len(gpus)] for slot in range(flags.jobs or len(gpus))]


def as_queue_line(job: Job, gpu: bool) -> str:
    _, script, *args = job.command(gpu=gpu)
    line = shlex.join([job.script.name if job.script in OURS else script, *args])
    return f"{line}  # {job.name}" if job.wanted else line


def chosen(settings: Sequence[Mapping[str, Any]], conditions: Sequence[str]) -> list[int]:
    """For --where: the places of the settings that meet every condition."""
    table = pd.DataFrame(settings)
    for condition in conditions:
        table = table[matching(table, "where", condition)[1]]
    return list(table.index)


def set_aside(jobs: Sequence[Job]) -> int:
    """For --force: all before any run starts, so that an interruption leaves nothing stale.

    Returns how many runs it has moved to old/.
    """
    for job in jobs:
        require(job.wanted, f"--force cannot tell the runs of {job.name}; use --where to skip it")
    for folder in {job.log_dir for job in jobs}:
        require(not slurm.live_array(folder), f"--force: squeue still lists an array for {folder}")
    logs = [log for log in dict.fromkeys(log for job in jobs for log in job.logs) if log.exists()]
    for log in logs:
        require(not files.is_running(log), f"--force: another process is training {log.stem}")
    for log in logs:
        with files.run_lock(log):
            files.set_aside(log)
    for job in jobs:
        failures.path_of(job).unlink(missing_ok=True)
    return len(logs)


def join_latest(jobs: Sequence[Job]) -> None:
    """For --same_code: once for each script and folder, here and before any run starts."""
    for job in {(job.script, job.log_dir): job for job in jobs}.values():
        if job.code:
            versions.join_latest(job.log_dir, job.code)
        else:
            print(f"--same_code: left out {job.script.name}; give it to that script by hand")


def _estimate(states: list[tuple[Job, str]], slots: int) -> str:
    """The time left, if the other runs take as long as the finished ones did."""
    seconds = [
        files.read_record(job.wanted.log.with_suffix(".json"))["wall_seconds"]
        for job, state in states
        if job.wanted and state == "finished" and job.wanted.log.exists()
    ]
    count = Counter(state for _, state in states)
    to_come = count["new"] + count["unfinished"] + count["running"]
    if not seconds or not to_come:
        return ""
    at_a_time = min(max(slots, count["running"]), to_come)
    left = statistics.mean(seconds) * to_come / at_a_time
    return f"; about {duration(left)} more, with {at_a_time} at a time"


def _survey(jobs: list[Job], problems: list[str], flags: Flags) -> int:
    """Look at every run once, for --status, --dry_run and --slurm."""
    states = []
    for job in jobs:
        try:
            state = job.state()
        except (UserError, OSError) as error:
            state = "refused"
            problems.append(str(error))
        states.append((job, state if job.wanted else "cannot tell"))
    for problem in dict.fromkeys(problems):
        print(f"error: {problem}", file=sys.stderr)

    pending = [job for job, state in states if state in ("new", "unfinished", "cannot tell")]
    count = Counter(state for _, state in states)
    done, left = count["finished"] + count["diverged"], count["new"] + count["unfinished"]
    summary = f"{done} done, {count['running']} running, {left} left"
    if count["cannot tell"]:
        summary += f"; cannot tell of {count['cannot tell']}"
    options = flags.sbatch_options
    gpu = slurm.asks_for_gpu(options) if flags.slurm else bool(flags.gpus)
    if flags.status:
        for job, state in states:
            if state not in ("new", "finished"):
                print(f"{state}: {job.name}")
        if running := [job for job, state in states if state == "running"]:
            print(longest_silence({job.name: job.seconds_since_a_row() for job in running}))
        print(f"{len(jobs)} runs: {summary}{_estimate(states, len(_slots(flags)))}")
    elif flags.dry_run:
        for job in pending:
            print(as_queue_line(job, gpu))
        print(f"{len(jobs)} runs: {summary}", file=sys.stderr)
    elif pending:
        slurm.submit(pending, options, throttle=flags.jobs)
    else:
        print(f"nothing to submit: {summary}")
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
            jobs = [jobs[place] for place in chosen(settings, sum(flags.where, []))]
        return jobs, problems

    is_survey = flags.status or flags.dry_run or flags.slurm
    if flags.force or flags.same_code or is_survey:
        jobs, problems = read(read_text(queue))
        if flags.force:
            print(f"--force: moved {set_aside(jobs)} runs to old/")
        if flags.same_code:
            join_latest(jobs)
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
    """One round of a script that plans its own runs. All output goes to stderr."""
    slots = _slots(Flags(jobs=jobs, gpus=gpus))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        queue = Path(folder, "queue.txt")
        queue.write_text("\n".join(lines), encoding="utf-8")
        read = functools.partial(parse_queue, path=queue, log_dir=None)
        return Scheduler(queue, read, slots, progress, after_each_run).drain()


if __name__ == "__main__":
    sys.argv[0] = "width_worker.sh"  # for --help
    sys.exit(main())
