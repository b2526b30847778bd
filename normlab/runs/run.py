"""A trainer's side of a run: its lock, log, record and checkpoint, and going on after a stop."""

import hashlib
import itertools
import json
import os
import platform
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import Timeout
from threadpoolctl import threadpool_limits

from normlab.cli import make_folder, require
from normlab.runs import files, tensors
from normlab.runs.files import Record, run_file
from normlab.runs.settings import Settings

CHECKPOINT_SECONDS = 30.0

AnySettings = TypeVar("AnySettings", bound=Settings)


class _Stopped(Exception):
    """A signal arrived, and the checkpoint is written."""


class Run:
    """Call `start` once, `reached` at the top of each step, `log` for each row, then `finish`."""

    def __init__(self, settings: Settings, earlier: Record) -> None:
        self.settings = settings
        self.budget = settings.steps
        self.stop_signal = 0
        self.status = "running"
        self._earlier = earlier  # the record of a run to go on with, or empty
        self._log = run_file(settings, ".csv")
        self._written = bytearray()  # the log so far
        self._saved_at = self._began = time.monotonic()
        self._commit = _commit()
        self._device_kind = torch.device(settings.device).type  # any GPU may go on from another

    def start(self, **parts: Any) -> tuple[int, dict[str, Any]]:
        """Restore `parts`, which have a `state_dict`. Return the step, and a dict for the rest."""
        self._parts, self._step = parts, 0
        self._memo: dict[str, Any] = {}
        if self._earlier:
            self.budget = max(self.budget, self._earlier["config"].get("steps", 0))
        if saved := self._earlier and self._load_checkpoint():
            for name, part in parts.items():
                part.load_state_dict(saved["parts"][name])
            self._step, self._memo = saved["step"], saved["memo"]
            self._began -= saved["seconds"]
            print(f"{self.settings.tag}: going on from step {self._step}")
        else:
            self._set_aside()
        self._write_record({})
        with self._log.open("ab") as file:
            file.truncate(len(self._written))
        return self._step, self._memo

    def reached(self, step: int) -> None:
        """The parts hold the state after `step` updates, whose row is not logged yet."""
        # Even the last checkpoint dates from here, since a longer run might not log that row.
        self._step, self._log_bytes, self._memo_then = step, len(self._written), dict(self._memo)
        if self.stop_signal or time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self._save_checkpoint()
        if self.stop_signal:
            self._write_record({})
            print(f"{self.settings.tag}: stopped at step {step}; the same command goes on")
            raise _Stopped

    def log(self, row: Mapping[str, float | None]) -> None:
        cells = (
            "" if x is None else str(x) if isinstance(x, int) else f"{x:.9g}" for x in row.values()
        )
        text = ("" if self._written else ",".join(row) + "\n") + ",".join(cells) + "\n"
        with self._log.open("ab") as file:
            file.write(text.encode())
        self._written += text.encode()

    def finish(self, outcome: dict[str, Any], *, diverged: bool = False) -> None:
        self.status = "diverged" if diverged else "finished"
        self._save_checkpoint()
        self._write_record(outcome)

    def _save_checkpoint(self) -> None:
        with self._log.open("ab") as file:
            os.fsync(file.fileno())
        state = {
            "engine": self.settings.engine,
            "device": self._device_kind,
            "step": self._step,
            "memo": self._memo_then,
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "seconds": time.monotonic() - self._began,
            "log_bytes": self._log_bytes,
            "log_sha256": hashlib.sha256(self._written[: self._log_bytes]).hexdigest(),
        }
        tensors.save(run_file(self.settings, ".ckpt"), state)
        self._saved_at = time.monotonic()

    def _load_checkpoint(self) -> dict[str, Any] | None:
        path = run_file(self.settings, ".ckpt")
        saved = tensors.load(path) or {}
        so_far = self._log.read_bytes()[: saved.get("log_bytes")]
        if "log_sha256" not in saved:
            problem = "is damaged" if path.exists() else "is missing"
        elif (saved["engine"], saved["device"]) != (self.settings.engine, self._device_kind):
            problem = f"is from the {saved['engine']} engine on {saved['device']}"
        elif saved["log_sha256"] != hashlib.sha256(so_far).hexdigest():
            problem = "does not match the log"
        else:
            self._written += so_far
            return saved
        print(f"{self.settings.tag}: starting again, since its checkpoint {problem}")
        return None

    def _set_aside(self) -> None:
        """Move an earlier log, record and weights into old/, under a name that is free."""
        tag, old = self.settings.tag, self.settings.log_dir / "old"
        if self._log.exists():
            old.mkdir(exist_ok=True)
            names = (f"{tag}.{n}" if n else tag for n in itertools.count())
            name = next(name for name in names if not (old / f"{name}.csv").exists())
            # The log first: without one, a run is simply new.
            for suffix in (".csv", ".json", files.WEIGHTS):
                if run_file(self.settings, suffix).exists():
                    run_file(self.settings, suffix).replace(old / (name + suffix))
        run_file(self.settings, ".ckpt").unlink(missing_ok=True)

    def _write_record(self, outcome: dict[str, Any]) -> None:
        config = self.settings.config()
        if "steps" in config:
            config["steps"] = self.budget
        libraries = {name: version(name) for name in ("torch", "numpy", "numba")}
        record = {
            "format": files.FORMAT,
            "experiment": self.settings.experiment,
            "recipe": self.settings.recipe,
            "config": config,
            "status": self.status,
            "last_step": self._step,
            "outcome": outcome,
            "last_row": self._written.decode().splitlines()[-1] if outcome else None,
            "wall_seconds": round(time.monotonic() - self._began, 1),
            "engine": self.settings.engine,
            "device": self.settings.device,
            "versions": {"python": platform.python_version(), **libraries},
            "commit": self._commit,
        }
        text = json.dumps(record, indent=2) + "\n"
        files.write_atomically(run_file(self.settings, ".json"), text.encode())


def execute(
    settings: AnySettings,
    train: Callable[[AnySettings, Run], None],
    prepare: Callable[[], object] = lambda: None,
) -> int:
    """Call `train` unless the run is done or another process has it; return an exit status.

    `prepare` may still refuse a run that is due, before any file is made.
    """
    _check_device(settings.device)
    with ExitStack() as stack:
        state, record = ("new", {}) if settings.force else files.inspect(settings)
        if state in ("new", "unfinished"):
            prepare()
            make_folder(settings.log_dir, "--log_dir")
            try:  # a worker that only looks at the lock holds it for a moment
                stack.enter_context(files.run_lock(settings).acquire(timeout=1))
            except Timeout:
                print(f"{settings.tag}: another process is training it")
                return files.BUSY
            state, record = ("new", {}) if settings.force else files.inspect(settings)
        if state in ("finished", "diverged"):
            print(
                f"{settings.tag}: already {state}; use --force or another --log_dir to run it again"
            )
            return 0

        run = Run(settings, record)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(
                    number, lambda caught, _: setattr(run, "stop_signal", caught)
                )
                stack.callback(signal.signal, number, before)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(settings.threads, user_api="blas"))
        torch.set_num_threads(settings.threads)
        torch.set_float32_matmul_precision("highest")  # no TF32
        try:
            train(settings, run)
        except _Stopped:
            return 128 + run.stop_signal
        except OSError as error:  # a failed write does not say where
            error.filename = error.filename or str(run_file(settings, ".csv"))
            raise
        return int(run.status == "diverged")


def _check_device(name: str) -> None:
    device = torch.device(name)
    if device.type != "cpu":
        backend = getattr(torch, device.type)
        present = backend.is_available() and (device.index or 0) < backend.device_count()
        require(present, f"--device {name}: PyTorch finds no such device here; use --device cpu")


def _commit() -> str | None:
    """Of the checkout that this code runs from, with `-dirty` if Python files were edited since."""
    root = Path(__file__).parents[2]
    git = ["git", "--no-optional-locks", "-C", str(root)]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    head, edits = (
        subprocess.run([*git, *question], capture_output=True, text=True)
        for question in (["rev-parse", "HEAD"], ["status", "--porcelain", "--", "*.py"])
    )
    return None if head.returncode else head.stdout.strip() + ("-dirty" if edits.stdout else "")
