"""A trainer's side of a run: its lock, log, record and checkpoint, and going on after a stop."""

import glob
import itertools
import json
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import Timeout
from threadpoolctl import threadpool_limits

from normlab.runs import files, probe, rehearsal, state, tensors
from normlab.runs.files import Record, run_file
from normlab.runs.settings import Settings, calling_file, stored_defaults
from normlab.runs.writer import LogWriter
from normlab.support.cli import UserError, is_out_of_memory, require
from normlab.support.disk import make_folder, write_atomically
from normlab.support.terminal import on_stop_signal

CHECKPOINT_SECONDS = 30.0
# Steps. Not all of them, since a witness costs a copy of the state.
_EARLY_WITNESSES, _WITNESS_EVERY = (0, 1, 3, 9, 19), 50

AnySettings = TypeVar("AnySettings", bound=Settings)


class _Stopped(BaseException):
    """A signal arrived, and nothing is left to save."""


class Run:
    """Call `start` once, `reached` at the top of each step, `log` for each row, then `finish`."""

    def __init__(self, settings: Settings, earlier: Record, script: Path) -> None:
        """`earlier` is the record of a run to go on with, or empty."""
        self.settings, self.script = settings, script
        self.budget = max(settings.steps, earlier.get("config", {}).get("steps", 0))
        self.stop_signal = 0
        self.status = "running"
        self._log = LogWriter(run_file(settings, ".csv"))
        self._saved_at = self._began = time.monotonic()
        self._commit = _commit()
        self._device_kind = torch.device(settings.device).type  # any GPU may go on from another
        self._saved = self._load_checkpoint() if earlier else {}
        self._witnesses: dict[str, rehearsal.Witness] = self._saved.get("witnesses", {})
        self._before: state.State | None = None  # the step under way, if it is to be a witness
        self._has_unsaved_work = False

    def refuse_edited_code(self, train: Callable[[Any, "Run"], None]) -> None:
        for then in self._witnesses.values():
            now = rehearsal.rehearse(train, self.settings, self.budget, then["before"])
            if difference := rehearsal.difference(then, now, self._witnesses["first"]):
                raise state.edited(f"at step {then['before']['step']}, {difference}")
        if self._saved.get("step") and not self._witnesses:  # checked from here on, at least
            self._witnesses["first"] = rehearsal.rehearse(train, self.settings, self.budget, None)

    def start(self, **parts: Any) -> tuple[int, dict[str, Any]]:
        """Restore `parts`, which have a `state_dict`. Return the step, and a dict for the rest."""
        saved, self._saved = self._saved, {}
        self._parts, self._step = parts, saved.get("step", 0)
        self._memo: dict[str, Any] = saved.get("memo", {})
        if self._step:
            state.restore(parts, saved)
        self._has_unsaved_work = True
        if saved:
            self._began -= saved["seconds"]
            print(f"{self.settings.tag}: going on from step {self._step}")
        else:
            self._set_aside()
        self._write_record({})
        self._log.rewrite()
        return self._step, self._memo

    def reached(self, step: int) -> None:
        """The parts hold the state after `step` updates, whose row is not logged yet."""
        self._has_unsaved_work = True
        # Even the last checkpoint dates from here, since a longer run might not log that row.
        self._step, self._lines_then, self._memo_then = step, len(self._log.lines), dict(self._memo)
        self._keep_witnesses()
        last = step == self.budget
        if last or time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self._save_checkpoint()
        if self.stop_signal:  # read once, since a signal can arrive between any two lines
            self._save_checkpoint()
            self._write_record({})
            print(f"{self.settings.tag}: stopped at step {step}; the same command goes on")
            raise _Stopped
        self._has_unsaved_work = not last

    def log(self, row: Mapping[str, Any]) -> None:
        """Numbers, or None for an empty cell. A new name adds a column."""
        self._log.append(row)

    def finish(self, outcome: dict[str, Any], *, diverged: bool = False) -> None:
        self._has_unsaved_work = True
        self.status = "diverged" if diverged else "finished"
        self._save_checkpoint()
        self._write_record(outcome)

    def stop(self, signal_number: int) -> None:
        """At the next `reached`; or at once, before the first step and after the last."""
        self.stop_signal = signal_number
        if not self._has_unsaved_work:
            raise _Stopped

    def _keep_witnesses(self) -> None:
        if self._before and self._step > self._before["step"]:
            which = "recent" if self._witnesses else "first"
            self._witnesses[which] = rehearsal.witness_of(self._before, self._parts)
        self._before = None
        if self._step in _EARLY_WITNESSES or (self._step + 1) % _WITNESS_EVERY == 0:
            self._before = state.capture(self._parts, self._step, self._memo)

    def _save_checkpoint(self) -> None:
        content = {
            **state.capture(self._parts, self._step, self._memo_then),
            **self._log.mark(self._lines_then),
            "witnesses": self._witnesses,
            "engine": str(self.settings.engine),
            "device": self._device_kind,
            "seconds": time.monotonic() - self._began,
        }
        tensors.save(run_file(self.settings, ".ckpt"), content)
        self._saved_at = time.monotonic()

    def _load_checkpoint(self) -> dict[str, Any]:
        path = run_file(self.settings, ".ckpt")
        saved = tensors.load(path) or {}
        if "log_sha256" not in saved:
            problem = "is damaged" if path.exists() else "is missing"
        elif (saved["engine"], saved["device"]) != (self.settings.engine, self._device_kind):
            problem = f"is from the {saved['engine']} engine on {saved['device']}"
        elif not self._log.go_back_to(saved):
            problem = "does not match the log"
        else:
            return saved
        print(f"{self.settings.tag}: starting again, since its checkpoint {problem}")
        return {}

    def _set_aside(self) -> None:
        """Move whatever an earlier run left into old/, under a name that is free."""
        tag, old = self.settings.tag, self.settings.log_dir / "old"
        snapshots = self.settings.log_dir.glob(f"{glob.escape(tag)}.step*{files.WEIGHTS}")
        suffixes = [".csv", ".json", files.WEIGHTS, ".ckpt"]  # without its log, a run is simply new
        suffixes += [path.name.removeprefix(tag) for path in snapshots]
        for number in itertools.count():
            name = f"{tag}.{number}" if number else tag
            if not any((old / (name + suffix)).exists() for suffix in suffixes):
                break
        for suffix in suffixes:
            if run_file(self.settings, suffix).exists():
                old.mkdir(exist_ok=True)
                run_file(self.settings, suffix).replace(old / (name + suffix))

    def _write_record(self, outcome: dict[str, Any]) -> None:
        config = self.settings.config()
        if "steps" in config:
            config["steps"] = self.budget
        libraries = {name: version(name) for name in ("torch", "numpy", "numba")}
        record = {
            "format": files.FORMAT,
            "experiment": self.settings.experiment,
            "recipe": self.settings.recipe,
            "script": self.script.name,
            "config": config,
            "status": self.status,
            "last_step": self._step,
            "outcome": outcome,
            "last_row": self._log.lines[-1] if outcome else None,
            "wall_seconds": round(time.monotonic() - self._began, 1),
            "engine": self.settings.engine,
            "device": self.settings.device,
            "versions": {"python": platform.python_version(), **libraries},
            "commit": self._commit,
        }
        if self.script.name != type(self.settings).script:  # so that a queue line can name it again
            record["script_path"] = os.path.relpath(self.script)
            record["defaults"] = stored_defaults(self.settings)
        text = json.dumps(record, indent=2, default=_as_json) + "\n"
        write_atomically(run_file(self.settings, ".json"), text.encode())


def execute(settings: AnySettings, train: Callable[[AnySettings, Run], None]) -> int:
    """Call `train` unless the run is done or another process has it; return an exit status."""
    path = getattr(settings, "script_path", None) or calling_file(depth=1)
    script = path.name
    probe.answer(settings)
    _check_device(settings.device)
    with ExitStack() as stack:
        found, record = ("new", {}) if settings.force else files.inspect(settings, script)
        if found in ("new", "unfinished"):
            settings.fetch()
            make_folder(settings.log_dir, "--log_dir")
            try:  # a worker that only looks at the lock holds it for a moment
                stack.enter_context(files.run_lock(settings).acquire(timeout=1))
            except Timeout:
                print(f"{settings.tag}: another process is training it")
                return files.BUSY
            found, record = ("new", {}) if settings.force else files.inspect(settings, script)
        _check_same_file(record, path)
        if found in ("finished", "diverged"):
            print(
                f"{settings.tag}: already {found}; use --force or another --log_dir to run it again"
            )
            return 0

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(settings.threads, user_api="blas"))
        torch.set_num_threads(settings.threads)
        torch.set_float32_matmul_precision("highest")  # no TF32
        return _train_or_stop(Run(settings, record, path), train)


def _train_or_stop(run: Run, train: Callable[[Any, Run], None]) -> int:
    try:
        with on_stop_signal(run.stop):
            run.refuse_edited_code(train)
            train(run.settings, run)
    except _Stopped:
        pass
    except (MemoryError, RuntimeError, OSError) as error:
        if is_out_of_memory(error):
            raise UserError(f"out of memory; lower {run.settings.size_flags}") from None
        raise
    return 128 + run.stop_signal if run.stop_signal else int(run.status == "diverged")


def _as_json(value: Any) -> Any:
    require(hasattr(value, "tolist"), f"a run's record cannot hold a {type(value).__name__}")
    return value.tolist()  # of torch or NumPy


def _check_same_file(record: Record, script: Path) -> None:
    """Two scripts of one name, in different folders, give their runs the same tags."""
    author = Path(record.get("script_path") or script)
    require(
        not (author.is_file() and script.is_file()) or author.read_bytes() == script.read_bytes(),
        f"this run was written by {author}, which is not this {script.name}; "
        "use --force to start again, or another --log_dir",
    )


def _check_device(name: str) -> None:
    device = torch.device(name)
    if device.type != "cpu":
        backend = getattr(torch, device.type)
        present = backend.is_available() and (device.index or 0) < backend.device_count()
        require(present, f"--device {name}: PyTorch finds no such device here; use --device cpu")


def _commit() -> str | None:
    """Of the checkout that this code runs from, with `-dirty` if its Python files differ."""
    root = Path(__file__).parents[2]
    git = ["git", "--no-optional-locks", "-C", str(root)]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    head, edits = (
        subprocess.run([*git, *question], capture_output=True, text=True)
        for question in (["rev-parse", "HEAD"], ["status", "--porcelain", "--", "*.py"])
    )
    return None if head.returncode else head.stdout.strip() + ("-dirty" if edits.stdout else "")
