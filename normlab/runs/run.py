"""The loop that every run goes through: it restores, yields each step, logs and saves."""

import math
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from normlab.runs.files import run_file
from normlab.runs.recorder import Recorder
from normlab.runs.resume.checkpoint import Checkpoints
from normlab.runs.settings import Settings
from normlab.runs.writer import LogWriter
from normlab.support.cli import require
from normlab.support.terminal import raise_if_stopping


class Run:
    """The `run` of `train(settings, run)`, which loops over `steps` and may `log` at any time.

    `outcome` is a dict that survives a resume and ends in the record, and `step` counts the updates
    made so far.
    """

    def __init__(self, settings: Settings, recorder: Recorder, may_depend_on_steps: bool) -> None:
        """Only `execute` makes one. `Checkpoints` explains `may_depend_on_steps`."""
        self.outcome: dict[str, Any] = {}
        self.step = 0
        self.has_diverged = False
        self.budget = recorder.budget
        self.engine = recorder.engine
        self._settings = settings
        self._log = LogWriter(run_file(settings, ".csv"))
        self.checkpoints = Checkpoints(self, settings, recorder, self._log, may_depend_on_steps)
        self._has_begun = False
        self._bar: Any = None

    def steps(self, **parts: Any) -> Iterator[int]:
        """Restore the parts if the run is resumed, and yield each step that is left.

        A part is anything with a `state_dict`, a random generator, a tensor, a list, a dict, or an
        object of your own class.
        """
        require(not self._has_begun, "call run.steps once; to train in phases, look at `step`")
        self._has_begun = True
        self.checkpoints.restore_or_start(parts)
        self._bar = tqdm(
            desc=self._settings.tag,
            initial=self.step,
            total=self.budget,
            unit="step",
            disable=None,  # unless there is a terminal
            leave=False,
        )
        with self._bar:
            while self.step < self.budget:
                yield self.step
                raise_if_stopping()
                if self.has_diverged:
                    return
                self.step += 1
                self.checkpoints.save_when_due()
                self._bar.update()

    def log(self, **values: Any) -> None:
        """Add a row of numbers at this step. None is an empty cell, and a new name a new column."""
        row = values if "step" in values else {"step": self.step, **values}
        require(len(row) > 1, "run.log needs a value, as in run.log(loss=loss)")
        numbers = self._log.append(row)
        losses = [numbers.get(name) or 0 for name in self._settings.watched_losses]
        self.has_diverged |= not all(map(math.isfinite, losses))
        if self._bar is not None:
            shown = [name for name in numbers if name.endswith(("acc", "loss"))][:4]
            self._bar.set_postfix({name: numbers[name] for name in shown}, refresh=False)

    def finish(self) -> None:
        """Save the run's end, once `train` has returned."""
        raise_if_stopping()
        if not self._has_begun:
            self.checkpoints.restore_or_start({})
        self.checkpoints.save_the_end("diverged" if self.has_diverged else "finished")
