"""A run's checkpoint: when it is saved, and whether the run may go on from it.

A checkpoint is written only once its stretch, the next ten seconds or so of training, has ended.
With it goes a proof: what that stretch did, and which variables the loop has changed. A resume
repeats the stretch, and writes nothing until it has come to the same proof.
"""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from normlab.runs import files, tensors
from normlab.runs.recorder import Recorder
from normlab.runs.resume import clocks, older, proof
from normlab.runs.resume.parts import LoopParts, State
from normlab.runs.resume.watch import Watch
from normlab.runs.settings import Settings
from normlab.runs.writer import LogWriter
from normlab.support.cli import UserError, is_out_of_memory, require

if TYPE_CHECKING:
    from normlab.runs.run import Run

_MOST_SECONDS_TO_DISCARD = 600
_MOST_NAMES_SHOWN = 8
_MEND = (
    "Give each such list, tensor or object to run.steps as a part and change it only in place, and "
    "keep plain numbers in run.outcome or in a dict that is a part. docs/resuming.md shows how, "
    "also for a DataLoader, for an object's attributes and for timings"
)


class StartAgain(BaseException):
    """A resume has failed, and may have changed the script's globals on the way."""


class Checkpoints:
    def __init__(
        self, run: "Run", settings: Settings, recorder: Recorder, log: LogWriter, is_fixed: bool
    ) -> None:
        """A run that `is_fixed` may depend on its --steps, though they are not in its tag."""
        self._run = run
        self._settings = settings
        self._recorder = recorder
        self._log = log
        self._is_fixed = is_fixed
        self._path = files.run_file(settings, ".ckpt")
        # Any GPU may go on from another.
        self._made_by = {"engine": recorder.engine, "device": torch.device(settings.device).type}
        self._readings = clocks.Readings()  # before `train` reads a clock
        self._resumed_at = 0
        self._unproved: State = {}  # the checkpoint whose stretch the run is repeating
        self._to_extend: State = {}  # the checkpoint that a larger --steps would go on from
        self._already_named: set[str] = set()  # variables that a note has told the user of
        self._stretch: proof.Stretch

    def restore_or_start(self, named: Mapping[str, Any]) -> None:
        self._parts = LoopParts(named, lambda: self._run.outcome, self._settings.device)
        self._recorder.note_optimizers(named)
        began = time.monotonic()
        self._watch = Watch(self._parts, self._readings)

        saved = self._load() if self._recorder.earlier else {}
        if saved and self._is_fixed and self._recorder.has_another_budget:
            doubt = "it began with other --steps, and your parts may have a schedule"
            if not self._goes_on_despite(doubt, saved):
                saved = {}
        if saved:
            self._restore(saved)
        else:
            files.set_aside(self._log.path)
            self._write_from_here(began)

    def save_when_due(self) -> None:
        """Called between every two steps."""
        self._watch.follow_the_loop()
        if self._unproved:
            if self._run.step == self._unproved["proof"]["step"]:
                began = time.monotonic()
                self._conclude(self._differences(), began)
        elif self._stretch.is_long_enough():
            self._save_with_proof()

    def save_the_end(self, status: str) -> None:
        if self._unproved:
            self._conclude(["its end"], time.monotonic())
        state = self._capture() | {"has_ended": True}
        if self._settings.can_extend:
            state["to_extend"] = self._to_extend or self._stretch.state
        self._save(state, status)

    def blame(self, error: Exception) -> None:
        """An error that the unbroken run did not meet shows that the resume has lost something."""
        is_repeating = self._unproved and self._rounds_alike()
        lost_a_local = self._resumed_at and isinstance(error, NameError)
        if (is_repeating or lost_a_local) and not self._settings.resume_anyway:
            self._goes_on_despite(f"its resume raised {error!r}. {_MEND}", self._unproved)
            raise StartAgain

    def _save_with_proof(self) -> None:
        """Save the state from which the stretch began, and begin the next stretch."""
        began = time.monotonic()
        self._watch.look()
        found = self._stretch.proof(self._parts.states())
        found["changes"] = self._watch.changes()
        found["step"] = self._run.step
        found["by"] = self._recorder.arithmetic
        state = self._stretch.state | {"proof": found}
        self._save(state, "running")
        self._to_extend = state if self._settings.can_extend else {}
        self._tell_of_unsaved_variables()
        self._stretch = proof.Stretch(self._capture(), self._log, began)

    def _tell_of_unsaved_variables(self) -> None:
        surely, perhaps = self._watch.unsaved()
        surely = [name for name in surely if name not in self._already_named]
        perhaps = [name for name in perhaps if name not in self._already_named]
        if not surely:
            return
        self._already_named.update(surely, perhaps)
        note = (
            f"note: the loop has changed {_listed(_quoted(surely))}, which no checkpoint holds, "
            "so this run may have to start again if it is stopped."
        )
        if perhaps:
            note += (
                f" It has also changed {_listed(_quoted(perhaps))}, which may or may not matter."
            )
        tqdm.write(f"{note} {_MEND}")  # which keeps clear of the progress bar

    def _differences(self) -> list[str]:
        """What the repeated stretch has not reproduced, in words."""
        then = self._unproved["proof"]
        states = self._parts.states()
        now = self._stretch.proof(states)
        self._watch.look()
        if "changes" in then:
            names = self._watch.differences(then["changes"])
        else:
            names, _ = self._watch.unsaved()
            now |= older.observed_as_by_version_0_3(then, states)
        self._already_named.update(names)
        differences = _quoted(names)
        other = proof.first_difference(then, now)
        if other and other not in differences:
            differences.append(other)
        return differences

    def _restore(self, saved: State) -> None:
        try:
            self._parts.restore(saved)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            cause = " ".join(repr(error).split())
            doubt = f"its checkpoint does not fit the parts ({cause})"
            require(not self._settings.resume_anyway, f"{doubt}; use --force to start again")
            self._goes_on_despite(doubt, saved)
            raise StartAgain from None
        self._run.step = self._resumed_at = saved["step"]
        self._log.lines = saved.pop("lines")
        self._recorder.go_on(saved["seconds"])
        print(f"{self._settings.tag}: going on from step {saved['step']}")
        self._unproved = saved
        self._stretch = proof.Stretch(saved, self._log, time.monotonic())
        if "proof" not in saved:  # one of step 0, or of version 0.1
            self._conclude([], time.monotonic())

    def _conclude(self, differences: list[str], began: float) -> None:
        """Go on or start again, now that the stretch has been repeated and checked."""
        saved = self._unproved
        if differences:
            found = f"{_listed(differences)} came out differently when it repeated its last steps"
            if not self._rounds_alike():
                print(
                    f"note: {found}. Another processor, other threads, other code or a GPU may "
                    "round differently, but so would state that is outside the checkpoint"
                )
                self._recorder.resumed_anyway.append(saved["step"])
            elif not self._goes_on_despite(f"{found}, so some state is unsaved. {_MEND}", saved):
                raise StartAgain
        self._unproved = {}
        self._to_extend = saved if self._settings.can_extend else {}
        if self._recorder.earlier["status"] == "finished":
            files.keep_as_snapshot(self._settings, self._recorder.earlier["last_step"])
        self._write_from_here(began)

    def _goes_on_despite(self, doubt: str, saved: State) -> bool:
        """Whether to go on. If not, the run starts again, or is refused if too much is at stake."""
        if self._settings.resume_anyway:
            print(f"note: going on with --resume_anyway, though {doubt}")
            self._recorder.resumed_anyway.append(saved["step"])
            return True
        seconds = self._seconds_at_stake(saved)
        if seconds >= _MOST_SECONDS_TO_DISCARD:
            raise UserError(
                f"{self._settings.tag} cannot be shown to resume exactly, since {doubt}. --force "
                f"discards its {seconds / 60:.0f} minutes and starts again; --resume_anyway goes on"
            )
        print(f"note: starting again, since {doubt}")
        return False

    def _seconds_at_stake(self, saved: State) -> float:
        is_whole = self._recorder.earlier["status"] == "finished"  # and so it stays, in old/
        return 0 if is_whole else max(saved.get("seconds", 0), self._recorder.seconds)

    def _rounds_alike(self) -> bool:
        """Whether this process rounds every sum as the one that saved the checkpoint did."""
        now = self._recorder.arithmetic
        # Version 0.2 listed our own files last, whether or not the run used them.
        then = self._unproved["proof"]["by"][: len(now)]
        return self._settings.device == "cpu" and then == now

    def _write_from_here(self, began: float) -> None:
        """Until now, the run has changed none of its files."""
        self._recorder.write("running", self._run.step, {}, self._log.lines)
        self._log.sync()
        self._stretch = proof.Stretch(self._capture(), self._log, began)

    def _capture(self) -> State:
        about = {"step": self._run.step, "seconds": self._recorder.seconds, **self._made_by}
        return self._parts.capture() | self._log.mark() | about

    def _save(self, state: State, status: str) -> None:
        self._log.sync()
        tensors.save(self._path, state)
        self._recorder.write(status, self._run.step, self._run.outcome, self._log.lines)

    def _load(self) -> State:
        """The checkpoint, with the log's lines up to it. Empty if the run must start again."""
        saved = tensors.load(self._path) or {}
        saved = saved.get("to_extend", saved)
        if "log_sha256" not in saved:
            problem = "is damaged" if self._path.exists() else "is missing, or not yet saved"
        elif not self._made_by.items() <= saved.items():
            engine = f"the {saved['engine']} engine" if saved["engine"] else "a run"
            problem = f"is from {engine} on {saved['device']}"
        elif saved.get("has_ended") or (lines := self._log.marked_lines(saved)) is None:
            problem = "does not match the log"
            require(
                saved.get("has_ended") or self._seconds_at_stake(saved) < _MOST_SECONDS_TO_DISCARD,
                f"{self._path} {problem}; put the log back, or start again with --force",
            )
        else:
            return older.in_todays_form(saved) | {"lines": lines}
        print(f"note: starting again, since its checkpoint {problem}")
        return {}


def _quoted(names: list[str]) -> list[str]:
    quoted = [f"`{name}`" for name in names[:_MOST_NAMES_SHOWN]]
    if len(names) > _MOST_NAMES_SHOWN:
        quoted.append(f"{len(names) - _MOST_NAMES_SHOWN} more")
    return quoted


def _listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
