"""The loop that every run goes through: it resumes, logs, saves and stops on a signal."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from normlab.runs import checkpoint, files, tensors
from normlab.runs.checkpoint import Parts, State
from normlab.runs.files import Record, run_file
from normlab.runs.recorder import Recorder
from normlab.runs.settings import Settings
from normlab.runs.writer import LogWriter
from normlab.support.cli import UserError, require
from normlab.support.disk import write_atomically

CHECKPOINT_SECONDS = 30.0


class Stopped(BaseException):
    """A signal arrived, and nothing is left to save."""


class Run:
    """What `train(settings, run)` is given. It loops over `steps`, and may `log` at any time.

    `outcome` is a dict that survives a resume and ends in the record, and `step` counts the updates
    made so far.
    """

    def __init__(self, settings: Settings, recorder: Recorder, earlier: Record) -> None:
        """`earlier` is the record of a run to go on with, or empty."""
        self.outcome: dict[str, Any] = {}
        self.step, self.has_diverged, self.stop_signal = 0, False, 0
        self.budget, self.engine = recorder.budget, recorder.engine
        self._settings, self._recorder = settings, recorder
        self._log = LogWriter(run_file(settings, ".csv"))
        self._resumed = self._load_checkpoint() if earlier else {}
        self._is_extended = settings.can_extend and earlier.get("status") == "finished"
        self._as_found: dict[Path, bytes] = {}  # until a resume has proved right
        self._parts: Parts = {}
        self._has_begun = False
        self._early_rows: list[dict[str, Any]] = []
        self._held: State = {}  # a checkpoint that waits for the step after it
        self._is_stopping = False
        self._can_stop_at_once = True
        self._saved_at = time.monotonic()
        self._bar: Any = None

    def steps(self, **parts: Any) -> Iterator[int]:
        """Restore the parts if the run is resumed, and yield each step that is left.

        A part is anything with a `state_dict`, a random generator, a tensor, a list or a dict.
        """
        require(not self._has_begun, "call run.steps once; to train in phases, look at `step`")
        self._begin(parts)
        # A run that can be extended also measures the state that its last update leaves.
        last = self.budget if self._settings.can_extend else self.budget - 1
        about = {"desc": self._settings.tag, "initial": self.step, "total": self.budget}
        self._bar = tqdm(**about, unit="step", disable=None, leave=False)
        try:
            for self.step in range(self.step, last + 1):  # noqa: B020
                self._before_step(is_last=self.step == last)
                yield self.step
                if self.has_diverged:
                    return
                self._after_step(is_last=self.step == last)
                self._bar.update()
            self.step = self.budget
        finally:
            self._bar.close()
            self._can_stop_at_once = True

    def log(self, **values: Any) -> None:
        """Add a row of numbers at this step. None is an empty cell, and a new name a new column."""
        row = values if "step" in values else {"step": self.step, **values}
        require(len(row) > 1, "run.log needs a value, as in run.log(loss=loss)")
        if not self._has_begun:
            self._early_rows.append(row)
            return
        numbers = self._log.append(row)
        losses = [numbers.get(name) or 0 for name in self._settings.watched_losses]
        self.has_diverged |= not all(map(math.isfinite, losses))
        shown = [name for name in numbers if name.endswith(("acc", "loss"))][:4]
        if self._bar is not None:
            self._bar.set_postfix({name: numbers[name] for name in shown}, refresh=False)

    def stop(self, signal_number: int) -> None:
        """Inside the loop, once a checkpoint is written; before it and after it, at once."""
        self.stop_signal = signal_number
        if self._can_stop_at_once:
            raise Stopped

    def finish(self) -> None:
        """`train` has returned."""
        if not self._has_begun:
            self._begin({})
        self._can_stop_at_once = False
        self._log.sync()
        self._write_record("diverged" if self.has_diverged else "finished")
        if not (self._settings.can_extend and self.step == self.budget):  # which has its own
            self._save(self._capture() | {"has_ended": True})

    def _begin(self, parts: Parts) -> None:
        self._has_begun, self._can_stop_at_once = True, False
        self._parts = checkpoint.completed(parts)
        self._capture()  # so that a part that cannot be saved is refused before any work
        self._recorder.begin(parts, seconds_so_far=self._resumed.get("seconds", 0))
        if self._resumed:
            checkpoint.restore(self._parts, self.outcome, self._settings.device, self._resumed)
            self.step = self._resumed["step"]
            self._as_found = files.read_own(self._settings)
            if self._is_extended:
                files.keep_as_snapshot(self._settings, self.step)
            print(f"{self._settings.tag}: going on from step {self.step}")
        else:
            files.set_aside(self._settings)
        self._write_record("running")
        self._log.rewrite()
        for row in [] if self._resumed else self._early_rows:
            self.log(**row)

    def _before_step(self, *, is_last: bool) -> None:
        """Checkpoints date from here, so a resumed loop always takes at least one step."""
        self._is_stopping = bool(self.stop_signal)  # read once: it can change between two lines
        is_due = time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        if self._resumed:
            self._stop_if_asked()
        elif is_last or self._is_stopping:
            self._held = self._capture()
            self._save(self._held)  # at once, in case a kill follows
        elif is_due:
            self._held = self._capture()
        elif self.step == 1:
            self._capture()  # an optimiser has its state only now

    def _after_step(self, *, is_last: bool) -> None:
        """A checkpoint holds a hash of the next step's result, which a resume must reproduce."""
        if not self._resumed and not self._held:
            return
        result = {
            "hash": checkpoint.fingerprint(self._parts),
            "by": self._recorder.arithmetic,
        }
        resumed, held, self._resumed, self._held = self._resumed, self._held, {}, {}
        if resumed:
            self._check_same_step(resumed.get("one_step_later", result), result)
        else:
            self._save(held | {"one_step_later": result})
        if is_last and self._settings.can_extend:  # that update was only for the hash
            checkpoint.restore(self._parts, {}, self._settings.device, resumed or held)
        if not is_last:
            self._stop_if_asked()

    def _check_same_step(self, then: dict[str, str], now: dict[str, str]) -> None:
        if then["hash"] == now["hash"]:
            return
        suspects = " or ".join(checkpoint.unsaved_attributes(self._parts))
        cause = suspects or "a count of calls, a running mean or a generator of your own"
        found = f"step {self.step} came out differently than before the run stopped"
        if then["by"] == now["by"] and self._settings.device == "cpu":
            for path, content in self._as_found.items():
                write_atomically(path, content)
            raise UserError(
                f"{found}, so it depends on state outside its checkpoint, such as {cause}. Keep "
                "that in a `state_dict`, give it to run.steps, or work it out from `step`; then "
                "use --force, which starts again"
            )
        print(
            f"note: {found}. Another processor, other threads, other code or a GPU "
            f"may round differently, but so would state outside the checkpoint, such as {cause}"
        )

    def _stop_if_asked(self) -> None:
        if self._is_stopping:
            self._write_record("running")
            print(f"{self._settings.tag}: stopped at step {self.step}; the same command goes on")
            raise Stopped

    def _capture(self) -> State:
        state = checkpoint.capture(self._parts, self.outcome, self._settings.device)
        return state | {"step": self.step, **self._log.mark()}

    def _save(self, state: State) -> None:
        self._log.sync()
        about = {
            "engine": self.engine,
            "device": self._device_kind,
            "seconds": self._recorder.seconds,
        }
        tensors.save(run_file(self._settings, ".ckpt"), state | about)
        self._saved_at = time.monotonic()

    def _load_checkpoint(self) -> State:
        path = run_file(self._settings, ".ckpt")
        saved = tensors.load(path) or {}
        if "log_sha256" not in saved:
            problem = "is damaged" if path.exists() else "is missing"
        elif (saved["engine"], saved["device"]) != (self.engine, self._device_kind):
            engine = f"the {saved['engine']} engine" if saved["engine"] else "a run"
            problem = f"is from {engine} on {saved['device']}"
        elif saved.get("has_ended") or not self._log.go_back_to(saved):
            problem = "does not match the log"
        else:
            return checkpoint.migrated(saved)
        print(f"note: starting again, since its checkpoint {problem}")
        return {}

    @property
    def _device_kind(self) -> str:
        return torch.device(self._settings.device).type  # any GPU may go on from another

    def _write_record(self, status: str) -> None:
        self._recorder.write(status, self.step, self.outcome, self._log.lines)
