"""One expanded line of a queue: its command, and how far it is.

A user's line may train other runs than the one that its flags name. So `execute` lists its runs in
a receipt, which is closed when the line exits 0, and kept unless it lists just that one.
"""

import dataclasses
import functools
import hashlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from normlab.runs import files, standing
from normlab.runs.code import ROOT, Code
from normlab.runs.standing import Wanted
from normlab.support.cli import UserError
from normlab.support.disk import make_folder

_THREADS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"


class Receipt(NamedTuple):
    log: str  # of the run that the line names
    steps: int

    @property
    def path(self) -> Path:
        return files.receipt_of(Path(self.log))

    def read(self) -> tuple[list[Path], bool]:
        """The logs that it lists, and whether it was closed, with a budget as large as this."""
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        logs = [(self.path.parent / line).resolve() for line in lines if line.endswith(".csv")]
        budgets = [int(line) for line in lines if line.isdigit()]
        return list(dict.fromkeys(logs)), bool(logs) and max(budgets, default=-1) >= self.steps

    def open(self) -> dict[str, str]:
        """Returns what the line's environment needs."""
        make_folder(self.path.parent, "--log_dir")
        self.path.write_text("")
        return {files.RECEIPT: str(self.path)}

    def close(self) -> int:
        """The line has exited 0. Returns the status that its runs deserve."""
        logs = self.read()[0]
        if any(map(files.is_running, logs)):
            return files.TRY_AGAIN
        try:
            records = [files.read_record(log.with_suffix(".json")) for log in logs]
        except UserError:
            return 1
        if any(record["status"] == "running" for record in records):
            return 1
        if logs == [Path(self.log)] and "line" not in records[0]:
            self.path.unlink(missing_ok=True)
        elif self.path.exists():
            with self.path.open("a") as file:
                print(self.steps, file=file)
        return 0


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
    def receipt(self) -> Receipt | None:
        is_ours = self.script.parent == ROOT and self.script.name in files.TRAINERS
        return Receipt(str(self.wanted.log), self.steps) if self.wanted and not is_ours else None

    @property
    def logs(self) -> list[Path]:
        """Of the runs that it names, or is known to train."""
        listed = self.receipt.read()[0] if self.receipt else []
        return list(dict.fromkeys([self.wanted.log, *listed])) if self.wanted else []

    @property
    def names_a_card(self) -> bool:
        return bool(re.search(r"(^| )--device[ =]cuda:", " ".join(self.args)))

    def command(self, *, gpu: bool = False) -> list[str]:
        """With `gpu`, a line that chose neither a device nor the CPU's engine goes to the GPU."""
        chosen = re.search(r"(^| )--(device[ =]|engine[ =]fast)", " ".join(self.args))
        device = ["--device", "cuda"] if gpu and not chosen else []
        return [sys.executable, str(self.script), *self.args, *device]

    def state(self) -> tuple[str, float]:
        """A `files.State` or `running`, and its seconds. Refuses a run that must not be touched."""
        if not (self.wanted and self.code):
            return "new", 0
        if any(map(files.is_running, self.logs)):  # asked first, since its files may be on the move
            return "running", 0
        logs, is_closed = self.receipt.read() if self.receipt else ([], False)
        if is_closed:
            found = [standing.inspect(log, self.code) for log in logs]
            is_done = all(state in ("finished", "diverged") for state, _ in found)
            seconds = sum(record.get("wall_seconds", 0) for _, record in found)
            return "finished" if is_done else "unfinished", seconds
        state, record = standing.inspect(self.wanted.log, self.code, self.wanted)
        if (
            state == "finished"
            and self.receipt
            and (self.receipt.path.exists() or "line" in record)
        ):
            state = "unfinished"  # nothing shows that this was all of the line's work
        return state, record.get("wall_seconds", 0)


def job_environment() -> dict[str, str]:
    """One thread each, and this copy of normlab for scripts that lie elsewhere."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", files.RECEIPT: ""}
    return {**os.environ, **dict.fromkeys(_THREADS, "1"), **ours}
