"""The program behind width_worker.sh, and the one module that knows every trainer."""

import normlab.support.startup

import contextlib
import functools
import os
import re
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import joblib
import tyro

from normlab.clamp.settings import ClampSettings
from normlab.ngpt.settings import NGPTSettings
from normlab.runs import code, versions
from normlab.runs.settings import Planned, as_words
from normlab.support.cli import Argv, UserError, command, parse_flags, require
from normlab.support.disk import read_text
from normlab.sweeps import slurm
from normlab.sweeps.describe import describe
from normlab.sweeps.queue import Job, Trainers, parse_queue
from normlab.sweeps.scheduler import Scheduler, job_state, progress
from normlab.sweeps.warm import WarmProcess, warm_processes

_TRAINERS: Trainers = {code.ROOT / kind.script: kind for kind in (ClampSettings, NGPTSettings)}
_DEFAULT_QUEUE = Path("width_queue.txt")
_MOST_JOBS = 4_096


@dataclass(frozen=True)
class Flags:
    """Train every run of a queue that has not finished, here or on a Slurm cluster."""

    queue: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="QUEUE")] = _DEFAULT_QUEUE
    """A text file with a trainer's flags on each line."""
    jobs: int | None = None
    """Runs at a time. Unless given: one per core, or per entry of --gpus; on Slurm, no throttle."""
    log_dir: Path | None = None
    """Put every run of the queue in this folder."""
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
        require(
            self.jobs is None or 1 <= self.jobs <= _MOST_JOBS,
            f"--jobs must be from 1 to {_MOST_JOBS}",
        )
        require(
            self.gpus is None or re.fullmatch(r"\d+(, ?\d+)*", self.gpus),
            "--gpus takes numbers, such as 0,0,1,1",
        )
        require(
            not (self.slurm and self.gpus),
            "--gpus is for this machine; with --slurm use --gres gpu:1",
        )
        message = "--status and --dry_run change nothing, so they take no --same_code"
        require(not self.same_code or not (self.status or self.dry_run), message)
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


def _as_queue_line(job: Job, gpu: bool) -> str:
    _, script, *args = job.command(gpu=gpu)
    if job.settings:
        return f"{shlex.join([job.script.name, *args])}  # {job.name}"
    return shlex.join([script, *args])


def _join_latest(jobs: Sequence[Job]) -> None:
    """For --same_code: once for each script and folder, here and before any run starts."""
    for job in {(job.script, job.log_dir): job for job in jobs}.values():
        if job.settings:
            versions.join_latest(job.log_dir, code.on_disk(job.script, job.settings.experiment))
        elif re.search(rb"normlab|clamp_gen|ngpt_train", job.script.read_bytes()):
            run, today = describe(job.script, job.args)
            versions.join_latest(run.log_dir, today)
        else:  # asking would run it to its end
            print(f"--same_code: left out {job.script.name}, which does not import normlab")


def _survey(queue: Path, flags: Flags) -> int:
    """Look at every run once, for --status, --dry_run and --slurm."""
    jobs, problems = parse_queue(read_text(queue), queue, _TRAINERS, flags.log_dir)
    states, seconds, code_of = [], [], functools.cache(code.on_disk)
    for job in jobs:
        try:
            state, record = job_state(job, code_of)
        except (UserError, OSError) as error:
            state, record = "refused", {}
            problems.append(str(error))
        states.append((job, state))
        if state == "finished":
            seconds.append(record["wall_seconds"])
    for problem in dict.fromkeys(problems):
        print(f"error: {problem}", file=sys.stderr)

    pending = [job for job, state in states if state in ("new", "unfinished")]
    count = Counter(state for _, state in states)
    done = count["finished"] + count["diverged"]
    unknown = sum(job.settings is None for job in pending)
    summary = progress(done, count["running"], len(pending) - unknown, seconds, len(_slots(flags)))
    if unknown:
        summary += f"; {unknown} known only to their scripts"
    options = _sbatch_options(flags)
    gpu = slurm.asks_for_gpu(options) if flags.slurm else bool(flags.gpus)
    if flags.status:
        for job, state in states:
            if state not in ("new", "finished") or not job.settings:
                print(f"{state if job.settings else 'known only to its script'}: {job.name}")
        print(f"{len(jobs)} runs: {summary}")
    elif flags.dry_run:
        for job in pending:
            print(_as_queue_line(job, gpu))
        print(f"{len(jobs)} runs: {summary}", file=sys.stderr)
    elif pending:
        slurm.submit(pending, options, throttle=flags.jobs)
    else:
        print(f"nothing to submit: {summary}")
    return 2 if problems else 0


@command
def main(argv: Argv = None) -> int:
    flags = parse_flags(Flags, argv)
    queue = flags.queue
    if queue == _DEFAULT_QUEUE and not queue.exists() and (code.ROOT / queue).exists():
        queue = code.ROOT / queue
        print(f"using {queue}", file=sys.stderr)
    require(queue.is_file(), f"there is no queue file {queue}")
    if flags.same_code:
        _join_latest(parse_queue(read_text(queue), queue, _TRAINERS, flags.log_dir)[0])
    if flags.status or flags.dry_run or flags.slurm:
        return _survey(queue, flags)
    with warm_processes() as warm:
        return Scheduler(queue, _TRAINERS, flags.log_dir, _slots(flags), warm).drain()


def queue_line(run: Planned) -> str:
    """A line that names no script goes to the first trainer."""
    script = [] if run.script == ClampSettings.script else [run.script]
    off = {field.name for field in fields(run.settings) if field.default is False}
    flags = {name: value for name, value in run.flags.items() if value or name not in off}
    return shlex.join([*script, *as_words(flags)])


def train(
    runs: Sequence[Planned], jobs: int | None, gpus: str | None, warm: dict[int, WarmProcess]
) -> int:
    """For scripts that plan their own runs. All output goes to stderr."""
    slots = _slots(Flags(jobs=jobs, gpus=gpus))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        queue = Path(folder, "queue.txt")
        queue.write_text("\n".join(map(queue_line, runs)), encoding="utf-8")
        return Scheduler(queue, _TRAINERS, None, slots, warm).drain()


if __name__ == "__main__":
    sys.argv[0] = "width_worker.sh"  # for --help
    sys.exit(main())
