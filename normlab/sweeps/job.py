"""One expanded line of a queue: how it starts and ends, and how far it is.

A user's line may train other runs than the one that its flags name. So `execute` lists its runs in
a receipt, which is closed when the line exits 0, and kept unless it lists just that one.
"""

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

from normlab.runs import files, standing
from normlab.runs.provenance.code import ROOT, Code
from normlab.runs.standing import Wanted
from normlab.support.cli import UserError
from normlab.support.disk import make_folder
from normlab.support.terminal import stop_signals
from normlab.sweeps import warm

_THREADS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"


@dataclasses.dataclass(frozen=True)
class Job:
    script: Path
    args: tuple[str, ...]
    log_dir: Path
    wanted: Wanted | None = None  # these two are None if its script cannot be asked
    code: Code | None = None
    machine_flags: dict[str, Any] = dataclasses.field(default_factory=dict)  # that the line gives

    @functools.cached_property
    def name(self) -> str:
        return self.wanted.log.stem if self.wanted else shlex.join([self.script.name, *self.args])

    @functools.cached_property
    def console(self) -> Path:
        """The file for its output. Two jobs with the same one are the same run."""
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

    @functools.cached_property
    def _receipt(self) -> Path | None:
        is_ours = self.script.parent == ROOT and self.script.name in files.TRAINERS
        return files.receipt_of(self.wanted.log) if self.wanted and not is_ours else None

    def _read_receipt(self) -> tuple[list[Path], bool]:
        """The logs that it lists, and whether it was closed, with a budget as large as this."""
        if not (self._receipt and self._receipt.exists()):
            return [], False
        lines = self._receipt.read_text("utf-8").splitlines()
        logs = [(self._receipt.parent / line).resolve() for line in lines if line.endswith(".csv")]
        budgets = [int(line) for line in lines if line.isdigit()]
        return list(dict.fromkeys(logs)), bool(logs) and max(budgets, default=-1) >= self.steps

    @property
    def logs(self) -> list[Path]:
        """Of the runs that it names, or is known to train."""
        listed, _ = self._read_receipt()
        return list(dict.fromkeys([self.wanted.log, *listed])) if self.wanted else []

    def command(self, *, gpu: bool) -> list[str]:
        """With `gpu`, a line that chose neither a device nor the CPU's engine goes to the GPU."""
        chosen = re.search(r"(^| )--(device[ =]|engine[ =]fast)", " ".join(self.args))
        device = ["--device", "cuda"] if gpu and not chosen else []
        return [sys.executable, str(self.script), *self.args, *device]

    def start(self, *, gpu: bool, card: str | None = None, may_fork: bool = False) -> warm.Process:
        env = job_environment()
        if card and not re.search(r"(^| )--device[ =]cuda:", " ".join(self.args)):
            env["CUDA_VISIBLE_DEVICES"] = card
        make_folder(self._receipt.parent if self._receipt else self.log_dir, "--log_dir")
        if self._receipt:
            self._receipt.write_text("")
            env[files.RECEIPT] = str(self._receipt)
        is_on_cpu = self.config.get("device") == "cpu" and not gpu  # CUDA does not survive a fork
        return warm.start(self.command(gpu=gpu), self.console, env, may_fork and is_on_cpu)

    def output(self, start: int = 0) -> str:
        """What it has printed, from this byte of its console file on."""
        if not self.console.exists():
            return ""
        return self.console.read_bytes()[start:].decode(errors="replace")

    def output_size(self) -> int:
        return self.console.stat().st_size if self.console.exists() else 0

    def seconds_since_a_row(self, started: float = 0) -> float:
        """Or since it was `started`, in Unix time, if that is later."""
        times = [started]
        for log in self.logs:
            with contextlib.suppress(FileNotFoundError):
                times.append(log.stat().st_mtime)
        return max(0, time.time() - max(times)) if any(times) else 0

    def conclude(self, status: int) -> int:
        """Its process has ended with this status. Returns the one that its runs deserve."""
        if status or not (self.wanted and self._receipt and self._receipt.exists()):
            return status
        logs, _ = self._read_receipt()
        if any(map(files.is_running, logs)):
            return files.TRY_AGAIN
        try:
            records = [files.read_record(log.with_suffix(".json")) for log in logs]
        except UserError:
            return 1
        if any(record["status"] == "running" for record in records):
            return 1
        if logs == [self.wanted.log] and "line" not in records[0]:
            self._receipt.unlink(missing_ok=True)
        else:
            with self._receipt.open("a") as file:
                print(self.steps, file=file)
        return 0

    def state(self) -> str:
        """A `files.State`, or `running`. Refuses a run that must not be touched."""
        if not (self.wanted and self.code):
            return "new"
        if any(map(files.is_running, self.logs)):  # asked first, since its files may be on the move
            return "running"
        logs, is_closed = self._read_receipt()
        if is_closed:
            states = {standing.inspect(log, self.code)[0] for log in logs}
            return "finished" if states <= {"finished", "diverged"} else "unfinished"
        state, record = standing.inspect(self.wanted.log, self.code, self.wanted)
        may_have_more = self._receipt and (self._receipt.exists() or "line" in record)
        return "unfinished" if state == "finished" and may_have_more else state


def job_environment() -> dict[str, str]:
    """One thread each, and this copy of normlab for scripts that lie elsewhere."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", files.RECEIPT: ""}
    return {**os.environ, **dict.fromkeys(_THREADS, "1"), **ours}


def wait_or_kill(processes: Sequence[warm.Process], seconds: float) -> None:
    """Kill those that have not ended in that time, or by the next signal to stop."""
    deadline, signals = time.monotonic() + seconds, len(stop_signals)
    try:
        while any(process.poll() is None for process in processes):
            if time.monotonic() > deadline or len(stop_signals) > signals:
                break
            time.sleep(0.02)
    finally:
        for process in processes:
            process.send_signal(signal.SIGKILL)
            process.wait()
