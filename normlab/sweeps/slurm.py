"""Submit jobs as Slurm arrays, one per log folder. Run as a module, this is one task of an array.

The jobs travel in a file, and the job script is a constant, so no queue text is code.
"""

import argparse
import hashlib
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from normlab.support.cli import UserError, parse_each_flag, require
from normlab.support.disk import lock, make_folder, write_atomically
from normlab.support.terminal import on_stop_signal
from normlab.sweeps import failures
from normlab.sweeps.job import Job, job_environment
from normlab.sweeps.trainers import OURS

# With exec, the SIGTERM that Slurm sends at a cancel or a time limit reaches the task itself.
_JOB_SCRIPT = b'#!/bin/sh\nexec "$@"\n'
_GPU_COUNTS = ("gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task", "ntasks_per_gpu")


@dataclass(frozen=True, kw_only=True)
class SlurmFlags:
    """The flags of every script that can submit its runs."""

    slurm: bool = False
    """Submit the runs that are due as a job array."""
    partition: str | None = None
    """With --slurm: the partition."""
    time: str | None = None
    """With --slurm: each run's time limit, such as 2:00:00."""
    gres: str | None = None
    """With --slurm: each run's resources. With a GPU, such as gpu:1, the runs train on it."""
    sbatch: str | None = None
    """With --slurm: more options for sbatch, such as --sbatch='--account=lab --mem=4G'."""

    def check_slurm_flags(self, gpus: str | None) -> None:
        require(not (self.slurm and gpus), "--gpus is for this machine; on Slurm use --gres")
        for name in ("partition", "time", "gres", "sbatch"):
            require(self.slurm or getattr(self, name) is None, f"--{name} needs --slurm")

    @property
    def sbatch_options(self) -> list[str]:
        named = {"partition": self.partition, "time": self.time, "gres": self.gres}
        try:
            more = shlex.split(self.sbatch or "")
        except ValueError as error:
            raise UserError(f"--sbatch: {error}") from None
        return [f"--{name}={value}" for name, value in named.items() if value] + more


def _requests(options: Sequence[str]) -> dict[str, str]:
    """Of the options that matter here, what sbatch will take from these and from its variables."""
    parser = argparse.ArgumentParser("--sbatch", usage=argparse.SUPPRESS, add_help=False)
    parser.add_argument("--ntasks")  # or argparse would take it for short for --ntasks-per-gpu
    spellings = {"gpus": ["-G"], "clusters": ["-M"]}
    for name in ("gres", "tres_per_task", "cpus_per_gpu", "clusters", *_GPU_COUNTS):
        flags = [f"--{name.replace('_', '-')}", *spellings.get(name, [])]
        parser.add_argument(*flags, default=os.environ.get(f"SBATCH_{name.upper()}", ""))
    return vars(parser.parse_known_args(options)[0])


def asks_for_gpu(options: Sequence[str]) -> bool:
    asked = _requests(options)
    resources = f"{asked['gres']},{asked['tres_per_task']}".split(",")
    gpus = [one for one in resources if re.match(r"(gres[/:])?(gpu|mps|shard)\b", one)]
    gpus += [one for name in _GPU_COUNTS for one in asked[name].split(",") if one]
    return any(re.split("[:=]", one)[-1] != "0" for one in gpus)  # each ends in its count, if any


def submit(jobs: Sequence[Job], options: Sequence[str], *, throttle: int | None) -> None:
    asked, gpu = _requests(options), asks_for_gpu(options)
    require(
        not asked["clusters"],
        "with --clusters or SBATCH_CLUSTERS, squeue would not see the array, and runs could be "
        "submitted twice; log in to that cluster and submit there",
    )
    for program in ("sbatch", "squeue"):
        require(shutil.which(program), f"--slurm needs {program}, which is not on the PATH")
    for job in jobs:
        if kind := OURS.get(job.script):
            kind(**parse_each_flag(kind, job.args)).fetch()  # compute nodes are often offline
    for log_dir in dict.fromkeys(job.log_dir for job in jobs):
        own = [job for job in jobs if job.log_dir == log_dir]
        folder = log_dir / "slurm"
        # Slurm reads % in this path as a pattern, and drops backslashes.
        require("\\" not in str(folder), f"Slurm cannot write to {folder}; use a path without \\")
        output = str(folder).replace("%", "%%") + "/%A_%a.out"
        make_folder(folder, "--log_dir")
        with lock(folder / "submit.lock", "use a --log_dir"):
            if array := live_array(log_dir):
                print(f"submitted nothing for {log_dir}: squeue still lists its array {array}")
                continue
            task_file = folder / "tasks.pickle"  # which no earlier array can still need
            write_atomically(task_file, pickle.dumps((os.getcwd(), own, gpu)))
            write_atomically(folder / "task.sh", _JOB_SCRIPT)
            threads = max(job.config.get("threads", 1) for job in own)
            cpus = [f"--cpus-per-task={threads}"]
            if asked["cpus_per_gpu"] or re.search(r"\bcpu[:=]", asked["tres_per_task"]):
                cpus = []  # sbatch takes only one of them
            # The user's options may override the first three, but not those that the tasks need.
            answer = _call(
                [
                    *("sbatch", *cpus, f"--output={output}", "--export=ALL"),
                    *options,
                    *("--parsable", f"--job-name={_job_name(log_dir)}"),
                    f"--array=0-{len(own) - 1}" + (f"%{throttle}" if throttle else ""),
                    *(str(folder / "task.sh"), sys.executable, "-Pm", __name__, str(task_file)),
                ]
            )
            print(f"submitted {len(own)} runs for {log_dir} as array {answer.split(';')[0]}")


def live_array(log_dir: Path) -> str | None:
    if not (log_dir / "slurm").is_dir() or not shutil.which("squeue"):
        return None
    listed = _call(["squeue", "--all", "--noheader", f"--name={_job_name(log_dir)}", "--format=%F"])
    return next(iter(listed.split()), None)


def _job_name(log_dir: Path) -> str:
    return f"normlab-{hashlib.sha256(os.fsencode(log_dir)).hexdigest()[:12]}"


def _call(command: list[str]) -> str:
    # A user's SQUEUE_PARTITION or SQUEUE_STATES would hide the array.
    env = {k: v for k, v in job_environment().items() if not k.startswith("SQUEUE_")}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    require(done.returncode == 0, f"{command[0]} refused:\n{(done.stderr or done.stdout).strip()}")
    print(done.stderr, end="", file=sys.stderr)
    return done.stdout.strip()


def _run_task(task_file: Path) -> int:
    folder, jobs, gpu = pickle.loads(task_file.read_bytes())
    job = jobs[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    os.chdir(folder)
    console_start = job.output_size()
    process = job.start(gpu=gpu)
    with on_stop_signal(lambda _: process.send_signal(signal.SIGTERM)):
        status = job.conclude(process.wait())
    failures.note(job, status, job.output(console_start))
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_run_task(Path(sys.argv[1])))
