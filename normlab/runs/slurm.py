"""Submit jobs as Slurm arrays, one per log folder. Run as a module, this is one task of an array.

The commands travel in a JSON file, and the job script is a constant, so no queue text is code.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from normlab.cli import make_folder, require
from normlab.runs.files import write_atomically
from normlab.runs.queue import Job
from normlab.runs.worker import job_environment

# With exec, the SIGTERM that Slurm sends at a cancel or a time limit reaches the trainer itself.
_JOB_SCRIPT = b'#!/bin/sh\nexec "$@"\n'


def submit(jobs: Sequence[Job], options: Sequence[str], *, throttle: int | None, gpu: bool) -> None:
    for program in ("sbatch", "squeue"):
        require(shutil.which(program), f"--slurm needs {program}, which is not on the PATH")
    for log_dir in dict.fromkeys(job.log_dir for job in jobs):
        own = [job for job in jobs if job.log_dir == log_dir]
        folder = log_dir / "slurm"
        # Slurm reads % in this path as a pattern, and drops backslashes.
        require("\\" not in str(folder), f"Slurm cannot write to {folder}; use a path without \\")
        output = str(folder).replace("%", "%%") + "/%A_%a.out"
        make_folder(folder, "--log_dir")
        name = f"normlab-{_digest(os.fsencode(log_dir))}"
        with FileLock(folder / "submit.lock"):
            if listed := _call(["squeue", "--all", "--noheader", f"--name={name}", "--format=%F"]):
                array = listed.split()[0]
                print(f"submitted nothing for {log_dir}: squeue still lists its array {array}")
                continue
            tasks = [
                {"cwd": os.getcwd(), "command": job.command(gpu=gpu), "console": str(job.console)}
                for job in own
            ]
            content = json.dumps(tasks, indent=1).encode()
            task_file = folder / f"tasks_{_digest(content)}.json"
            write_atomically(task_file, content)
            write_atomically(folder / "task.sh", _JOB_SCRIPT)
            threads = max(job.settings.threads if job.settings else 1 for job in own)
            # The user's options may override the first three, but not those that the tasks need.
            answer = _call(
                [
                    *("sbatch", f"--cpus-per-task={threads}", f"--output={output}", "--export=ALL"),
                    *options,
                    *("--parsable", f"--job-name={name}"),
                    f"--array=0-{len(own) - 1}" + (f"%{throttle}" if throttle else ""),
                    *(str(folder / "task.sh"), sys.executable, "-Pm", __name__, str(task_file)),
                ]
            )
            print(f"submitted {len(own)} runs for {log_dir} as array {answer.split(';')[0]}")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _call(command: list[str]) -> str:
    # A user's SQUEUE_PARTITION or SQUEUE_STATES would hide the array.
    env = {k: v for k, v in job_environment().items() if not k.startswith("SQUEUE_")}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
    require(done.returncode == 0, f"{command[0]} refused:\n{(done.stderr or done.stdout).strip()}")
    print(done.stderr, end="", file=sys.stderr)
    return done.stdout.strip()


def _become_task(task_file: Path) -> None:
    task = json.loads(task_file.read_bytes())[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    os.chdir(task["cwd"])
    with open(task["console"], "ab") as console:
        os.dup2(console.fileno(), 1)
        os.dup2(console.fileno(), 2)
    os.execv(task["command"][0], task["command"])


if __name__ == "__main__":
    _become_task(Path(sys.argv[1]))
