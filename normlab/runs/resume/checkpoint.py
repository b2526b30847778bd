"""A run's checkpoint: when it is saved, and whether the run may go on from it."""

import ast
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from normlab.runs import files, tensors
from normlab.runs.recorder import Recorder
from normlab.runs.resume import proof
from normlab.runs.resume.carried import carried_locals, loop_frames
from normlab.runs.resume.parts import LoopParts, State
from normlab.runs.settings import Settings
from normlab.runs.writer import LogWriter
from normlab.support.cli import UserError, is_out_of_memory, require

if TYPE_CHECKING:
    from normlab.runs.run import Run

_MOST_SECONDS_TO_DISCARD = 600
_MEND = "Give that state to run.steps, as a part or in a dict, or keep it in run.outcome"


class StartAgain(BaseException):
    """A resume has failed, and may have changed the script's globals on the way."""


class Checkpoints:
    def __init__(
        self, run: "Run", settings: Settings, recorder: Recorder, log: LogWriter, is_fixed: bool
    ) -> None:
        """A run that `is_fixed` may depend on its --steps, though they are not in its tag."""
        self._run, self._settings, self._recorder, self._log = run, settings, recorder, log
        self._is_fixed = is_fixed
        self._path = files.run_file(settings, ".ckpt")
        # Any GPU may go on from another.
        self._made_by = {"engine": recorder.engine, "device": torch.device(settings.device).type}
        self._resumed_at = 0
        self._unproved: State = {}  # the checkpoint whose stretch the run is repeating
        self._to_extend: State = {}
        self._stretch: proof.Stretch

    def restore_or_start(self, named: Mapping[str, Any]) -> None:
        self._parts = LoopParts(named, self._run.outcome, self._settings.device)
        self._recorder.note_optimizers(named)
        self._visible = proof.visible_from(frames := loop_frames())
        carried = ", ".join(f"`{name}`" for name in carried_locals(frames, named.values()))
        doubt = carried and f"its loop carries {carried} from step to step, unsaved. {_MEND}"
        if self._is_fixed and self._recorder.has_another_budget:
            doubt = "it began with other --steps, and your parts may have a schedule"
        saved = self._load() if self._recorder.earlier else {}
        if saved and (not doubt or self._goes_on_despite(doubt, saved)):
            self._restore(saved)
            return
        if carried and not saved:
            print(f"note: this run could not be resumed, since {doubt}")
        files.set_aside(self._log.path)
        self._write_from_here()

    def save_when_due(self) -> None:
        """Between two steps."""
        if then := self._unproved.get("proof"):
            if self._run.step == then["step"]:
                states = self._parts.states(self._run.outcome)
                self._conclude(self._stretch.difference(then, states))
        elif self._stretch.is_long_enough():
            began = time.monotonic()
            found = self._stretch.proof(self._parts.states(self._run.outcome))
            found |= {"step": self._run.step, "by": self._recorder.arithmetic}
            state = self._stretch.state | {"proof": found}
            self._save(state, "running")
            self._to_extend = state if self._settings.can_extend else {}
            self._stretch = proof.Stretch(self._capture(), self._log, self._visible, began)

    def save_the_end(self, status: str) -> None:
        if self._unproved:
            self._conclude("its end")
        state = self._capture() | {"has_ended": True}
        if self._settings.can_extend:
            state["to_extend"] = self._to_extend or self._stretch.state
        self._save(state, status)

    def blame(self, error: Exception) -> None:
        """An error that the unbroken run did not meet shows that the resume has lost something."""
        is_repeating = self._unproved and self._rounds_alike()
        lost_a_local = self._resumed_at and isinstance(error, UnboundLocalError)
        if (is_repeating or lost_a_local) and not self._settings.resume_anyway:
            self._goes_on_despite(f"its resume raised {error!r}. {_MEND}", self._unproved)
            raise StartAgain

    def _restore(self, saved: State) -> None:
        try:
            self._parts.restore(self._run.outcome, saved)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            doubt = f"its checkpoint does not fit the parts ({' '.join(repr(error).split())})"
            require(not self._settings.resume_anyway, f"{doubt}; use --force to start again")
            self._goes_on_despite(doubt, saved)
            raise StartAgain from None
        self._run.step = self._resumed_at = saved["step"]
        self._log.lines = saved.pop("lines")
        self._recorder.go_on(saved["seconds"])
        print(f"{self._settings.tag}: going on from step {saved['step']}")
        self._unproved = saved
        self._stretch = proof.Stretch(saved, self._log, self._visible, time.monotonic())
        if "proof" not in saved:  # one of step 0, or of an earlier release
            self._conclude(None)

    def _conclude(self, difference: str | None) -> None:
        saved = self._unproved
        if difference:
            found = f"{difference} came out differently when it repeated its last steps"
            if not self._rounds_alike():
                print(
                    f"note: {found}. Another processor, other threads, other code or a GPU may "
                    "round differently, but so would state that is outside the checkpoint"
                )
                self._recorder.resumed_anyway.append(saved["step"])
            elif not self._goes_on_despite(f"{found}, so some state is unsaved. {_MEND}", saved):
                raise StartAgain
        self._unproved, self._to_extend = {}, saved if self._settings.can_extend else {}
        if self._recorder.earlier["status"] == "finished":
            files.keep_as_snapshot(self._settings, self._recorder.earlier["last_step"])
        self._write_from_here()

    def _goes_on_despite(self, doubt: str, saved: State) -> bool:
        """Otherwise it starts again, unless that would discard too much."""
        if self._settings.resume_anyway:
            print(f"note: going on with --resume_anyway, though {doubt}")
            self._recorder.resumed_anyway.append(saved["step"])
            return True
        if (seconds := self._seconds_at_stake(saved)) >= _MOST_SECONDS_TO_DISCARD:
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
        # Version 0.2 listed our own files last, whether or not the run used them.
        now = self._recorder.arithmetic
        return self._settings.device == "cpu" and self._unproved["proof"]["by"][: len(now)] == now

    def _write_from_here(self) -> None:
        """Until now, the run has changed none of its files."""
        began = time.monotonic()
        self._recorder.write("running", self._run.step, {}, self._log.lines)
        self._log.sync()
        self._stretch = proof.Stretch(self._capture(), self._log, self._visible, began)

    def _capture(self) -> State:
        about = {"step": self._run.step, "seconds": self._recorder.seconds, **self._made_by}
        return self._parts.capture(self._run.outcome) | self._log.mark() | about

    def _save(self, state: State, status: str) -> None:
        self._log.sync()
        tensors.save(self._path, state)
        self._recorder.write(status, self._run.step, self._run.outcome, self._log.lines)

    def _load(self) -> State:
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
            return _migrated(saved) | {"lines": lines}
        print(f"note: starting again, since its checkpoint {problem}")
        return {}


def _migrated(state: State) -> State:
    """A checkpoint of an earlier release in today's form."""
    if "on_device" not in state:  # version 0.1
        if "random" in state:
            state["random"]["device"] = state["random"].pop("cuda")
        # nGPT's losses since its last row, which are now a part.
        state["parts"]["this_epoch"] = state["memo"].pop("this_epoch", [])
    if later := state.pop("one_step_later", None):  # version 0.2
        by = ast.literal_eval(later["by"])
        state["proof"] = {"step": state["step"] + 1, proof.TENSORS: later["hash"], "by": by}
    return {"on_device": [], "gradients": {}, "training": {}, "kept": [], "seconds": 0} | state
