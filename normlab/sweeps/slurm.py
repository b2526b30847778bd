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

from normlab.support.cli import UserError, require
from normlab.support.disk import lock, make_folder, write_atomically
from normlab.support.flag_by_flag import parse_each_flag
from normlab.support.terminal import on_stop_signal
from normlab.sweeps import failures
from normlab.sweeps.job import ANY_GPU, Job, job_environment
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
    """The values that sbatch will take from these options and its variables, where they matter."""
    parser = argparse.ArgumentParser("--sbatch", usage=argparse.SUPPRESS, add_help=False)
    parser.add_argument("--ntasks")  # or argparse would take it for short for --ntasks-per-gpu
    spellings = {"gpus": ["-G"], "clusters": ["-M"]}
    for name in ("gres", "tres_per_task", "cpus_per_gpu", "clusters", *_GPU_COUNTS):
        flags = [f"--{name.replace('_', '-')}", *spellings.get(name, [])]
        parser.add_argument(*flags, default=os.environ.get(f"SBATCH_{name.upper()}", ""))
    return vars(parser.parse_known_args(options)[0])


def gpu_of(options: Sequence[str]) -> str | None:
    """ANY_GPU if sbatch will ask for one with these options, and otherwise None."""
    asked = _requests(options)
    resources = f"{asked['gres']},{asked['tres_per_task']}".split(",")
    gpus = [one for one in resources if re.match(r"(gres[/:])?(gpu|mps|shard)\b", one)]
    for name in _GPU_COUNTS:
        gpus += filter(None, asked[name].split(","))
    counts = [re.split("[:=]", one)[-1] for one in gpus]  # each ends in its count, if it has one
    return ANY_GPU if any(count != "0" for count in counts) else None


def submit(jobs: Sequence[Job], options: Sequence[str], *, throttle: int | None) -> None:
    """Submit an array for each log folder, unless squeue still lists an earlier one for it."""
    require(
        not _requests(options)["clusters"],
        "with --clusters or SBATCH_CLUSTERS, squeue would not see the array, and runs could be "
        "submitted twice; log in to that cluster and submit there",
    )
    for program in ("sbatch", "squeue"):
        require(shutil.which(program), f"--slurm needs {program}, which is not on the PATH")
    for job in jobs:
        if kind := OURS.get(job.script):
            kind(**parse_each_flag(kind, job.args)).fetch()  # compute nodes are often offline
    gpu = gpu_of(options)
    for log_dir in dict.fromkeys(job.log_dir for job in jobs):
        own = [job.on(gpu) for job in jobs if job.log_dir == log_dir]
        folder = log_dir / "slurm"
        # Slurm drops the backslashes in the path of its output.
        require("\\" not in str(folder), f"Slurm cannot write to {folder}; use a path without \\")
        make_folder(folder, "--log_dir")
        with lock(folder / "submit.lock", "use a --log_dir"):
            if array := live_array(log_dir):
                print(f"submitted nothing for {log_dir}: squeue still lists its array {array}")
            else:
                array = _submit_array(own, folder, options, throttle)
                print(f"submitted {len(own)} runs for {log_dir} as array {array}")


def _submit_array(
    jobs: list[Job], folder: Path, options: Sequence[str], throttle: int | None
) -> str:
    """Returns the array's id. `folder` is the log folder's `slurm/`."""
    task_file = folder / "tasks.pickle"  # which no earlier array can still need
    write_atomically(task_file, pickle.dumps((os.getcwd(), jobs)))
    write_atomically(folder / "task.sh", _JOB_SCRIPT)

    output = str(folder).replace("%", "%%") + "/%A_%a.out"  # Slurm reads % as a pattern
    defaults = [*_cpu_options(jobs, options), f"--output={output}", "--export=ALL"]
    tasks = f"0-{len(jobs) - 1}" + (f"%{throttle}" if throttle else "")
    needed = ["--parsable", f"--job-name={_job_name(folder.parent)}", f"--array={tasks}"]
    task = [str(folder / "task.sh"), sys.executable, "-Pm", __name__, str(task_file)]
    # A later option wins, so the user's override our defaults, but not what the tasks need.
    answer = _call(["sbatch", *defaults, *options, *needed, *task])
    return answer.partition(";")[0]


def _cpu_options(jobs: list[Job], options: Sequence[str]) -> list[str]:
    asked = _requests(options)
    if asked["cpus_per_gpu"] or re.search(r"\bcpu[:=]", asked["tres_per_task"]):
        return []  # sbatch refuses --cpus-per-task beside either
    threads = max(job.config.get("threads", 1) for job in jobs)
    return [f"--cpus-per-task={threads}"]


def live_array(log_dir: Path) -> str | None:
    """The id of the folder's array, if squeue still lists one."""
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
    folder, jobs = pickle.loads(task_file.read_bytes())
    job = jobs[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    os.chdir(folder)
    console_start = job.output_size()
    process = job.start()
    with on_stop_signal(lambda _: process.send_signal(signal.SIGTERM)):
        status = job.conclude(process.wait())
    failures.note(job, status, job.output(console_start))
    return status if status >= 0 else 128 - status  # a negative one is a signal's number


if __name__ == "__main__":
    sys.exit(_run_task(Path(sys.argv[1])))
