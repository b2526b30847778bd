"""The program behind width_worker.sh."""

import normlab.support.startup

import contextlib
import os
import re
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import joblib
import pandas as pd
import tyro

from normlab.runs import files
from normlab.runs.provenance import code, versions
from normlab.runs.settings import check_ranges
from normlab.runs.where import frozen, matching
from normlab.support.cli import Argv, UserError, command, parse_flags, require
from normlab.support.disk import read_text
from normlab.sweeps import slurm
from normlab.sweeps.job import Job
from normlab.sweeps.queue import parse_queue
from normlab.sweeps.scheduler import Scheduler
from normlab.sweeps.trainers import OURS
from normlab.sweeps.warm import warm_processes

_DEFAULT_QUEUE = Path("width_queue.txt")


@dataclass(frozen=True)
class Flags:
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
    slurm: bool = False
    """Submit the runs as a job array."""
    partition: str | None = None
    """With --slurm: the partition."""
    time: str | None = None
    """With --slurm: each run's time limit, such as 2:00:00."""
    gres: str | None = None
    """With --slurm: each run's resources. With a GPU, such as gpu:1, the runs train on it."""
    sbatch: str | None = None
    """With --slurm: more options for sbatch, such as --sbatch='--account=lab --mem=4G'."""

    def __post_init__(self) -> None:
        check_ranges(self, {"jobs": (1, 4_096)})
        is_list = self.gpus is None or re.fullmatch(r"\d+(, ?\d+)*", self.gpus)
        require(is_list, "--gpus takes numbers, such as 0,0,1,1")
        require(not (self.slurm and self.gpus), "--gpus is for this machine; on Slurm use --gres")
        message = "--status and --dry_run change nothing, so they take no --same_code or --force"
        require(not (self.same_code or self.force) or not (self.status or self.dry_run), message)
        for name in ("partition", "time", "gres", "sbatch"):
            require(self.slurm or getattr(self, name) is None, f"--{name} needs --slurm")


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


def _sbatch_options(flags: Flags) -> list[str]:
    named = {"partition": flags.partition, "time": flags.time, "gres": flags.gres}
    try:
        more = shlex.split(flags.sbatch or "")
    except ValueError as error:
        raise UserError(f"--sbatch: {error}") from None
    return [f"--{name}={value}" for name, value in named.items() if value] + more


def as_queue_line(job: Job, gpu: bool) -> str:
    _, script, *args = job.command(gpu=gpu)
    line = shlex.join([job.script.name if job.script in OURS else script, *args])
    return f"{line}  # {job.name}" if job.wanted else line


def _chosen(jobs: list[Job], conditions: Sequence[str]) -> list[Job]:
    """For --where."""
    runs = pd.DataFrame([frozen(job.config) | {"script": job.script.name} for job in jobs])
    for condition in conditions:
        runs = runs[matching(runs, "where", condition)[1]]
    return [jobs[number] for number in runs.index]


def _set_aside(jobs: Sequence[Job]) -> None:
    """For --force: all before any run starts, so that an interruption leaves nothing stale."""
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
    print(f"--force: moved {len(logs)} runs to old/")


def join_latest(jobs: Sequence[Job]) -> None:
    """For --same_code: once for each script and folder, here and before any run starts."""
    for job in {(job.script, job.log_dir): job for job in jobs}.values():
        if job.code:
            versions.join_latest(job.log_dir, job.code)
        else:
            print(f"--same_code: left out {job.script.name}; give it to that script by hand")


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
    options = _sbatch_options(flags)
    gpu = slurm.asks_for_gpu(options) if flags.slurm else bool(flags.gpus)
    if flags.status:
        for job, state in states:
            if state not in ("new", "finished"):
                print(f"{state}: {job.name}")
        print(f"{len(jobs)} runs: {summary}")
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
        return _chosen(jobs, sum(flags.where, [])) if flags.where else jobs, problems

    is_survey = flags.status or flags.dry_run or flags.slurm
    if flags.force or flags.same_code or is_survey:
        jobs, problems = read(read_text(queue))
        if flags.force:
            _set_aside(jobs)
        if flags.same_code:
            join_latest(jobs)
        if is_survey:
            return _survey(jobs, problems, flags)
    return Scheduler(queue, read, _slots(flags)).drain()


def train(lines: Sequence[str], jobs: int | None, gpus: str | None) -> int:
    """For scripts that plan their own runs. All output goes to stderr."""
    slots = _slots(Flags(jobs=jobs, gpus=gpus))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        queue = Path(folder, "queue.txt")
        queue.write_text("\n".join(lines), encoding="utf-8")
        return Scheduler(queue, lambda text: parse_queue(text, queue, None), slots).drain()


if __name__ == "__main__":
    sys.argv[0] = "width_worker.sh"  # for --help
    sys.exit(main())
