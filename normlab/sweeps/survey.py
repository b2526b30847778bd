"""Look at each of a queue's runs once, and train none: for --status, --dry_run and --slurm."""

import statistics
from collections.abc import Sequence

from normlab.runs import files
from normlab.support.cli import UserError
from normlab.sweeps.job import Job
from normlab.sweeps.progress import duration, longest_silence

_CANNOT_TELL = "cannot tell"  # the state of a line whose script cannot be asked


class Survey:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.refusals: list[str] = []
        self._states: list[tuple[Job, str]] = []
        for job in jobs:
            try:
                state = job.state() if job.wanted else _CANNOT_TELL
            except (UserError, OSError) as error:
                state = "refused"
                self.refusals.append(str(error))
            self._states.append((job, state))

    @property
    def due(self) -> list[Job]:
        """The jobs that a worker would start."""
        return self._jobs("new", "unfinished", _CANNOT_TELL)

    @property
    def summary(self) -> str:
        done = len(self._jobs("finished", "diverged"))
        running = len(self._jobs("running"))
        left = len(self._jobs("new", "unfinished"))
        words = f"{done} done, {running} running, {left} left"
        if unknown := self._jobs(_CANNOT_TELL):
            words += f"; cannot tell of {len(unknown)}"
        return words

    def print_status(self, slots: int) -> None:
        """`slots` is how many runs a worker would train at a time."""
        for job, state in self._states:
            if state not in ("new", "finished"):
                print(f"{state}: {job.name}")
        if running := self._jobs("running"):
            print(longest_silence({job.name: job.seconds_since_a_row() for job in running}))
        print(f"{len(self._states)} runs: {self.summary}{self._time_left(slots)}")

    def _jobs(self, *states: str) -> list[Job]:
        return [job for job, state in self._states if state in states]

    def _time_left(self, slots: int) -> str:
        """The end of a sentence, if the other runs take as long as the finished ones did."""
        seconds = []
        for job in self._jobs("finished"):
            if job.wanted and job.wanted.log.exists():
                record = files.read_record(job.wanted.log.with_suffix(".json"))
                seconds.append(record["wall_seconds"])
        to_come = len(self._jobs("new", "unfinished", "running"))
        if not seconds or not to_come:
            return ""
        at_a_time = min(max(slots, len(self._jobs("running"))), to_come)
        left = statistics.mean(seconds) * to_come / at_a_time
        return f"; about {duration(left)} more, with {at_a_time} at a time"
