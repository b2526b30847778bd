"""A job is one expanded line of a queue: how it starts and ends, and how far it is."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normlab.runs import files, receipts, standing
from normlab.runs.provenance.code import ROOT, Code
from normlab.runs.receipts import Receipt
from normlab.runs.standing import Wanted
from normlab.support.cli import UserError
from normlab.support.disk import make_folder
from normlab.support.terminal import stop_signals
from normlab.sweeps import warm

ANY_GPU = "any"  # whichever the job's process finds, as when Slurm has chosen it

_THREADS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"


@dataclasses.dataclass(frozen=True)
class Job:
    script: Path
    args: tuple[str, ...]
    log_dir: Path
    # The run that its flags name, and its code. Both are None if the script cannot be asked.
    wanted: Wanted | None = None
    code: Code | None = None
    machine_flags: dict[str, Any] = dataclasses.field(default_factory=dict)  # that the line gives
    gpu: str | None = None  # the one that it is offered: an entry of --gpus, or ANY_GPU

    @functools.cached_property
    def name(self) -> str:
        return self.wanted.log.stem if self.wanted else shlex.join([self.script.name, *self.args])

    @functools.cached_property
    def console(self) -> Path:
        """The file for the job's output. Two jobs with the same one are the same run."""
        if self.wanted:
            return self.log_dir / f"{self.name}.out"
        digest = hashlib.sha256(repr((self.script, self.args)).encode()).hexdigest()
        return self.log_dir / f"{self.script.stem}_{digest[:12]}.out"

    @property
    def steps(self) -> int:
        return self.wanted.steps if self.wanted else 0

    @property
    def config(self) -> dict[str, Any]:
        return self.wanted.config | self.machine_flags if self.wanted else {}

    @property
    def logs(self) -> list[Path]:
        """The log of the run that the job names, and those of any others that it has trained."""
        if not self.wanted:
            return []
        listed = self._receipt.logs() if self._receipt else []
        return list(dict.fromkeys([self.wanted.log, *listed]))

    def on(self, gpu: str | None) -> "Job":
        return dataclasses.replace(self, gpu=gpu)

    def command(self) -> list[str]:
        """The job takes the GPU that it is offered, unless its line has chosen where to run."""
        has_chosen = self._line_has(r"--device[ =]") or self._line_has(r"--engine[ =]fast")
        device = ["--device", "cuda"] if self.gpu and not has_chosen else []
        return [sys.executable, str(self.script), *self.args, *device]

    def start(self, *, may_fork: bool = False) -> warm.Process:
        env = job_environment()
        if self.gpu and self.gpu != ANY_GPU and not self._line_has(r"--device[ =]cuda:"):
            env["CUDA_VISIBLE_DEVICES"] = self.gpu
        make_folder(self.log_dir, "--log_dir")
        if self._receipt:
            self._receipt.begin()
            env[receipts.VARIABLE] = str(self._receipt.path)
        is_on_cpu = self.config.get("device") == "cpu" and not self.gpu
        may_fork = may_fork and is_on_cpu  # CUDA does not survive a fork
        return warm.start(self.command(), self.console, env, may_fork)

    def output(self, start: int = 0) -> str:
        """What the job has printed, from this byte of its console file on."""
        if not self.console.exists():
            return ""
        return self.console.read_bytes()[start:].decode(errors="replace")

    def output_size(self) -> int:
        return self.console.stat().st_size if self.console.exists() else 0

    def seconds_since_a_row(self, started: float = 0) -> float:
        """How long ago the job logged a row or, if that is later, `started` in Unix time."""
        times = [started]
        for log in self.logs:
            with contextlib.suppress(FileNotFoundError):
                times.append(log.stat().st_mtime)
        return max(0, time.time() - max(times)) if any(times) else 0

    def conclude(self, status: int) -> int:
        """The job's process has ended with this status. Return the one that its runs deserve.

        A user's script may exit 0 though one of its runs has not ended.
        """
        if status or not (self.wanted and self._receipt and self._receipt.path.exists()):
            return status
        logs = self._receipt.logs()
        if any(map(files.is_running, logs)):
            return files.TRY_AGAIN
        try:
            records = [files.read_record(log.with_suffix(".json")) for log in logs]
        except UserError:
            return 1
        if any(record["status"] == "running" for record in records):
            return 1
        is_just_its_own_run = logs == [self.wanted.log] and "line" not in records[0]
        if is_just_its_own_run:
            self._receipt.path.unlink(missing_ok=True)
        else:
            self._receipt.close(self.steps)
        return 0

    def state(self) -> str:
        """A `files.State`, or `running`. Refuses a run that must not be touched."""
        if not (self.wanted and self.code):
            return "new"
        if any(map(files.is_running, self.logs)):  # asked first, since its files may be on the move
            return "running"
        if self._receipt and self._receipt.is_closed(self.steps):
            states = {standing.inspect(log, self.code)[0] for log in self._receipt.logs()}
            return "finished" if states <= {"finished", "diverged"} else "unfinished"
        state, record = standing.inspect(self.wanted.log, self.code, self.wanted)
        # The line may have more runs to train if it was stopped, or if another line made this run.
        may_have_more = self._receipt and (self._receipt.path.exists() or "line" in record)
        return "unfinished" if state == "finished" and may_have_more else state

    @functools.cached_property
    def _receipt(self) -> Receipt | None:
        is_our_trainer = self.script.parent == ROOT and self.script.name in files.TRAINERS
        return Receipt(self.wanted.log) if self.wanted and not is_our_trainer else None

    def _line_has(self, pattern: str) -> bool:
        return bool(re.search(f"(^| ){pattern}", " ".join(self.args)))


def job_environment() -> dict[str, str]:
    """A run's variables, which give it one thread, and this copy of normlab to import."""
    env = dict(os.environ) | dict.fromkeys(_THREADS, "1")
    users_path = env.get("PYTHONPATH")
    env["PYTHONPATH"] = f"{ROOT}{os.pathsep}{users_path}" if users_path else str(ROOT)
    env["PYTHONUNBUFFERED"] = "1"
    env[receipts.VARIABLE] = ""
    return env


def wait_or_kill(processes: Sequence[warm.Process], seconds: float) -> None:
    """Kill the processes that have not ended in that time, or by the next signal to stop."""
    deadline = time.monotonic() + seconds
    signals = len(stop_signals)
    try:
        while any(process.poll() is None for process in processes):
            if time.monotonic() > deadline or len(stop_signals) > signals:
                break
            time.sleep(0.02)
    finally:
        for process in processes:
            process.send_signal(signal.SIGKILL)
            process.wait()
