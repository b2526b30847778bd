"""A run's checkpoint: when it is saved, and whether the run may go on from it.

The state is captured at one step, and written only once its **stretch**, the next ten seconds or so
of training, has ended. With it goes a **proof**: what that stretch did, and which variables the
loop has changed. So the file is always one stretch behind the run.

    step       100                        200                        300
    the run    captures A --- stretch --> writes A with its proof,
                                          captures B --- stretch --> writes B with its proof

A run that is stopped at step 250 resumes from A. It repeats steps 100 to 200, and writes nothing
until it has come to the same proof. If it comes to another, the first of these applies:

- on a GPU, or if its sums may round differently, it goes on with a note, and marks its record;
- with --resume_anyway it does the same;
- if that would discard ten minutes of work, it refuses to start again unasked;
- otherwise it starts again from step 0.

A run's last checkpoint holds its final state, from which no loop can go on. So the checkpoint
before it is kept until the record says that the run has ended. A run that may later be given more
--steps (`settings.can_extend`, as in clamp_gen.py) keeps that one for good, inside its last.
"""

import time
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from tqdm import tqdm

from normlab.runs import files, tensors
from normlab.runs.recorder import Recorder
from normlab.runs.resume import clocks, older, proof
from normlab.runs.resume.parts import LoopParts
from normlab.runs.resume.watch import Watch
from normlab.runs.settings import Settings
from normlab.runs.writer import LogWriter
from normlab.support.cli import UserError, is_out_of_memory, require

_MOST_SECONDS_TO_DISCARD = 600
_MOST_NAMES_SHOWN = 8
_MEND = (
    "Give each such list, tensor or object to run.steps as a part and change it only in place, and "
    "keep plain numbers in run.outcome or in a dict that is a part. docs/resuming.md shows how, "
    "also for a DataLoader, for an object's attributes and for timings"
)


# The keys of `LoopParts.capture` and of `LogWriter.mark`, with `step`, `seconds`, `engine` and
# `device`. In the file it also has a `proof`, or else `has_ended` and perhaps `to_extend`.
Checkpoint = dict[str, Any]


class StartAgain(BaseException):
    """A resume has failed, and may have changed the script's globals on the way."""


class _Run(Protocol):
    """What a checkpoint reads of the `Run`, and sets."""

    step: int
    outcome: dict[str, Any]


class Checkpoints:
    def __init__(
        self,
        run: _Run,
        settings: Settings,
        recorder: Recorder,
        log: LogWriter,
        may_depend_on_steps: bool,
    ) -> None:
        """`may_depend_on_steps` marks a run that could be extended but for the user's functions.

        Those may depend on --steps, though the run's tag does not.
        """
        self._run = run
        self._settings = settings
        self._recorder = recorder
        self._log = log
        self._may_depend_on_steps = may_depend_on_steps
        self._path = files.run_file(settings, ".ckpt")
        self._previous_path = files.run_file(settings, files.PREVIOUS_CHECKPOINT)
        # A resume needs the same of these. It is only the kind of device, so any GPU will do.
        self._made_by = {"engine": recorder.engine, "device": torch.device(settings.device).type}
        self._readings = clocks.Readings()  # before `train` reads a clock
        self._resumed_at = 0
        self._unproved: Checkpoint = {}  # the checkpoint whose stretch the run is repeating
        self._last_proved: Checkpoint = {}  # kept only for a run that may be given more --steps
        self._already_named: set[str] = set()  # variables that a note has told the user of
        self._stretch: proof.Stretch

    def restore_or_start(self, named: Mapping[str, Any]) -> None:
        """Called before the first step, with the parts that the user has named."""
        self._parts = LoopParts(named, lambda: self._run.outcome, self._settings.device)
        self._recorder.note_optimizers(named)
        saving_began = time.monotonic()
        self._watch = Watch(self._parts, self._readings)

        saved = self._load() if self._recorder.earlier else {}
        if saved and self._may_depend_on_steps and self._recorder.has_another_budget:
            doubt = "it began with other --steps, and your functions may depend on them"
            if not self._goes_on_despite(doubt, saved):
                saved = {}  # nothing is restored yet, so this very process can start afresh
        if saved:
            self._restore(saved)
        else:
            files.set_aside(self._log.path)
            self._write_from_here(saving_began)

    def save_when_due(self) -> None:
        """Called between every two steps."""
        self._watch.follow_the_loop()
        if self._unproved:
            if self._run.step == self._unproved["proof"]["step"]:
                saving_began = time.monotonic()
                self._conclude(self._differences(), saving_began)
        elif self._stretch.is_long_enough():
            self._save_with_proof()

    def save_the_end(self, status: str) -> None:
        """Called once `train` has returned."""
        if self._unproved:  # the resume has failed, since the stopped run went on past this step
            self._conclude(["the step at which it ends"], time.monotonic())
        final = self._capture() | {"has_ended": True}
        if self._settings.can_extend:
            # With no proof yet, the stretch began at step 0, which needs none.
            final["to_extend"] = self._last_proved or self._stretch.state
        if self._path.exists():
            self._path.replace(self._previous_path)
        self._save_with_log_and_record(final, status)
        self._previous_path.unlink(missing_ok=True)

    def on_error(self, error: Exception) -> None:
        """Start again if the loop's error shows that the resume has lost something."""
        # The stopped run came through this very stretch without the error.
        is_repeating_exactly = self._unproved and self._rounds_alike()
        # A local that only earlier steps set is missing after a resume.
        lost_a_local = self._resumed_at and isinstance(error, NameError)
        if (is_repeating_exactly or lost_a_local) and not self._settings.resume_anyway:
            self._announce_restart_or_refuse(
                f"its resume raised {error!r}. {_MEND}", self._unproved
            )
            raise StartAgain

    def _save_with_proof(self) -> None:
        """Save the state from which the stretch began, and begin the next stretch."""
        saving_began = time.monotonic()
        self._watch.end_stretch()
        found = self._stretch.proof(self._parts.states())
        found["changes"] = self._watch.changes()
        found["step"] = self._run.step
        found["by"] = self._recorder.arithmetic
        checkpoint = self._stretch.state | {"proof": found}
        self._save_with_log_and_record(checkpoint, "running")
        if self._settings.can_extend:
            self._last_proved = checkpoint
        self._tell_of_unsaved_variables()
        self._stretch = proof.Stretch(self._capture(), self._log, saving_began)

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
        self._watch.end_stretch()
        if "changes" in then:
            names = self._watch.differences(then["changes"])
        else:  # a proof of version 0.3 or earlier
            names, _ = self._watch.unsaved()
            now |= older.observed_as_by_version_0_3(then, states)
        self._already_named.update(names)
        differences = _quoted(names)
        other = proof.first_difference(then, now)
        if other and other not in differences:
            differences.append(other)
        return differences

    def _restore(self, saved: Checkpoint) -> None:
        try:
            self._parts.restore(saved)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            cause = " ".join(repr(error).split())
            doubt = f"its checkpoint does not fit the parts ({cause})"
            require(not self._settings.resume_anyway, f"{doubt}; use --force to start again")
            self._announce_restart_or_refuse(doubt, saved)
            raise StartAgain from None
        self._run.step = self._resumed_at = saved["step"]
        self._log.lines = saved.pop("lines")
        self._recorder.go_on(saved["seconds"])
        print(f"{self._settings.tag}: going on from step {saved['step']}")
        self._unproved = saved
        self._stretch = proof.Stretch(saved, self._log, time.monotonic())
        if "proof" not in saved:  # one of step 0, or of version 0.1
            self._accept_the_resume(time.monotonic())

    def _conclude(self, differences: list[str], saving_began: float) -> None:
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
        self._accept_the_resume(saving_began)

    def _accept_the_resume(self, saving_began: float) -> None:
        if self._settings.can_extend:
            self._last_proved = self._unproved
        self._unproved = {}
        if self._recorder.earlier["status"] == "finished":  # and is now given more --steps
            files.keep_as_snapshot(self._settings, self._recorder.earlier["last_step"])
        self._write_from_here(saving_began)

    def _goes_on_despite(self, doubt: str, saved: Checkpoint) -> bool:
        """Tell the user of a doubt, and return whether --resume_anyway overrides it."""
        if self._settings.resume_anyway:
            print(f"note: going on with --resume_anyway, though {doubt}")
            self._recorder.resumed_anyway.append(saved["step"])
            return True
        self._announce_restart_or_refuse(doubt, saved)
        return False

    def _announce_restart_or_refuse(self, doubt: str, saved: Checkpoint) -> None:
        """Say that the run starts again, or raise an error if that would discard too much work."""
        seconds = self._seconds_at_stake(saved)
        if seconds >= _MOST_SECONDS_TO_DISCARD:
            raise UserError(
                f"{self._settings.tag} cannot be shown to resume exactly, since {doubt}. --force "
                f"discards its {seconds / 60:.0f} minutes and starts again; --resume_anyway goes on"
            )
        print(f"note: starting again, since {doubt}")

    def _seconds_at_stake(self, saved: Checkpoint) -> float:
        if self._recorder.earlier["status"] == "finished":  # its result stays whole, in old/
            return 0
        return max(saved.get("seconds", 0), self._recorder.seconds)

    def _rounds_alike(self) -> bool:
        """Whether this process rounds every sum as the one that saved the checkpoint did."""
        now = self._recorder.arithmetic
        # Version 0.2 listed our own files last, whether or not the run used them.
        then = self._unproved["proof"]["by"][: len(now)]
        return self._settings.device == "cpu" and then == now

    def _write_from_here(self, saving_began: float) -> None:
        """Write the log and the record, which so far were left alone, and begin a stretch."""
        self._recorder.write("running", self._run.step, {}, self._log.lines)
        self._log.sync()
        self._stretch = proof.Stretch(self._capture(), self._log, saving_began)

    def _capture(self) -> Checkpoint:
        about = {"step": self._run.step, "seconds": self._recorder.seconds, **self._made_by}
        return self._parts.capture() | self._log.mark() | about

    def _save_with_log_and_record(self, checkpoint: Checkpoint, status: str) -> None:
        self._log.sync()
        tensors.save(self._path, checkpoint)
        self._recorder.write(status, self._run.step, self._run.outcome, self._log.lines)

    def _load(self) -> Checkpoint:
        """The checkpoint to resume from, with the log's lines up to it. Empty if there is none."""
        if self._previous_path.exists():  # the run was stopped as it saved its end
            self._previous_path.replace(self._path)
        saved = tensors.load(self._path) or {}
        saved = saved.get("to_extend", saved)
        if problem := self._why_unusable(saved):
            print(f"note: starting again, since its checkpoint {problem}")
            return {}
        lines = self._log.marked_lines(saved)
        if lines is None:
            require(
                self._seconds_at_stake(saved) < _MOST_SECONDS_TO_DISCARD,
                f"{self._path} does not match the log; put the log back, or start again with "
                "--force",
            )
            print("note: starting again, since its checkpoint does not match the log")
            return {}
        return older.in_todays_form(saved) | {"lines": lines}

    def _why_unusable(self, saved: Checkpoint) -> str:
        if "log_sha256" not in saved:
            return "is damaged" if self._path.exists() else "is missing, or not yet saved"
        if not self._made_by.items() <= saved.items():
            engine = f"the {saved['engine']} engine" if saved["engine"] else "a run"
            return f"is from {engine} on {saved['device']}"
        if saved.get("has_ended"):
            return "holds only the final state, and the log no longer reaches that"
        return ""


def _quoted(names: list[str]) -> list[str]:
    quoted = [f"`{name}`" for name in names[:_MOST_NAMES_SHOWN]]
    if len(names) > _MOST_NAMES_SHOWN:
        quoted.append(f"{len(names) - _MOST_NAMES_SHOWN} more")
    return quoted


def _listed(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
