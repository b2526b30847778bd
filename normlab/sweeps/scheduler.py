"""Drain a queue on this machine: a process per run, and no state but the logs."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from normlab.runs import files
from normlab.runs.provenance import versions
from normlab.runs.provenance.labels import labels_of
from normlab.support.cli import UserError
from normlab.support.disk import read_text
from normlab.support.terminal import on_stop_signal, status_of_stop, stop_signals
from normlab.sweeps import failures
from normlab.sweeps.job import Job, wait_or_kill
from normlab.sweeps.progress import Progress
from normlab.sweeps.warm import Process

_POLL_SECONDS = 0.03
_IDLE_POLL_SECONDS = 0.5
_NOTE = re.compile(r"(?:^note|UserWarning): (.*)", re.MULTILINE)
_GRACE_SECONDS = 5.0  # for runs to clean up

Parser = Callable[[str], tuple[list[Job], list[str]]]  # from a queue's text to jobs and problems


class _Child(NamedTuple):
    job: Job
    console_start: int  # in bytes; what comes before is from earlier tries
    started: float  # in Unix time
    process: Process


class Scheduler:
    def __init__(
        self,
        queue: Path,
        parse: Parser,
        gpus: Sequence[str | None],
        progress: Progress,
        after_each_run: Callable[[Job], None] | None = None,
    ) -> None:
        """`gpus` has an entry for each run at a time: its GPU, or None."""
        self._queue = queue
        self._parse = parse
        self._gpus = gpus
        self._progress = progress
        self._after_each_run = after_each_run
        self._sources: dict[Path, bytes | None] = {}  # the queue and its code, as last parsed
        self._problems: list[str] = []  # with the queue as it stands
        self._pending: dict[Path, Job] = {}  # by console file; includes those that are running
        self._settled: dict[Path, int] = {}  # the budget up to which a run needs nothing more
        self._children: dict[int, _Child] = {}  # by slot
        self._done = 0
        self._failed = 0
        self._said: set[str] = set()
        self._started: set[tuple[Path, str]] = set()  # by folder and script

    def drain(self) -> int:
        """Return an exit status once no run is left, here or in another process."""
        self._read_queue()
        with on_stop_signal(lambda _: None):  # the loop looks at `stop_signals` itself
            try:
                with contextlib.suppress(KeyboardInterrupt):  # while a script was being asked
                    self._work()
            finally:
                processes = [child.process for child in self._children.values()]
                for process in processes:
                    process.send_signal(signal.SIGTERM)
                wait_or_kill(processes, _GRACE_SECONDS)
        for folder, script in sorted(self._started):
            if warning := _warning_of_edits(folder, script):
                self._say(warning, failed=True)
        if stop_signals:
            self._progress.close()
            print("stopped; the same command, without any --force, goes on from here")
            return status_of_stop()
        if self._failed:
            return 1
        return 2 if self._problems else 0

    @property
    def summary(self) -> str:
        return f"{self._done} done, {self._failed} failed, {len(self._problems)} queue errors"

    def _work(self) -> None:
        for job in list(self._pending.values()):
            self._look_at(job)
        if self._done:
            self._say(f"skipped {self._done} runs that have ended")
        elif self._pending:
            self._say(f"starting {len(self._pending)} runs", is_routine=True)
        elif not self._failed:
            self._say(f"nothing to run in {self._queue}")
        next_look = 0.0  # at the queue and its code, which may be on a slow network disk
        while not stop_signals:
            has_freed_a_slot = self._collect()
            is_time = has_freed_a_slot or time.monotonic() > next_look
            if is_time and len(self._children) < len(self._gpus):
                next_look = time.monotonic() + _IDLE_POLL_SECONDS
                try:
                    self._read_queue()
                except (UserError, OSError) as error:
                    self._take([], [f"cannot read the queue, so no more runs start: {error}"])
                self._start_runs()
            if not self._pending and not self._children:
                break
            self._show_progress()
            time.sleep(_POLL_SECONDS if self._children else _IDLE_POLL_SECONDS)

    def _read_queue(self) -> None:
        """Parse the queue again if it, or the code of any of its lines, has changed."""
        now = _contents([self._queue, *self._sources])
        if now == self._sources:
            return
        self._sources = now
        jobs, problems = self._parse(read_text(self._queue))
        # What was read before the parsing stays, so that an edit made meanwhile is seen next time.
        self._sources = _contents(_source_files(jobs)) | now
        self._take(jobs, problems)

    def _take(self, jobs: list[Job], problems: list[str]) -> None:
        """The queue now holds these jobs."""
        for problem in problems:
            self._say(f"error: {problem}", failed=True)
        self._problems = problems
        before = self._pending
        self._pending = {
            job.console: job for job in jobs if job.steps > self._settled.get(job.console, -1)
        }
        if dropped := len(before.keys() - self._pending.keys()):
            self._say(f"{dropped} runs are no longer in the queue; any that have started go on")

    def _look_at(self, job: Job) -> str:
        """Settle a run that needs no training, and return its state."""
        try:
            state = job.state()
        except (UserError, OSError) as error:
            self._settle(job, f"refused: {error}", failed=True)
            return "refused"
        if state in ("finished", "diverged"):
            self._settle(job)
        if state == "diverged":
            self._say(f"{job.name}: skipped, since it diverged")
        return state

    def _start_runs(self) -> None:
        ours = {child.job.console for child in self._children.values()}
        free = [slot for slot in range(len(self._gpus)) if slot not in self._children]
        for job in list(self._pending.values()):
            if not free or stop_signals:
                break
            if job.console in ours or self._look_at(job) not in ("new", "unfinished"):
                continue
            try:
                console_start = job.output_size()
                process = job.on(self._gpus[free[0]]).start(may_fork=True)
                self._children[free.pop(0)] = _Child(job, console_start, time.time(), process)
                self._started.add((job.log_dir, job.script.name))
            except (UserError, OSError) as error:
                self._settle(job, f"failed: {job.name}: {error}", failed=True)
        if self._pending and not self._children and not stop_signals:
            self._say(f"waiting for {len(self._pending)} runs that other processes are training")

    def _collect(self) -> bool:
        """Settle the runs whose processes have ended, and say whether there were any."""
        before = len(self._children)
        for slot, child in list(self._children.items()):
            status = child.process.poll()
            if status is not None and not stop_signals:
                del self._children[slot]
                self._progress.trained += 1
                self._report_end(child.job, status, child.job.output(child.console_start))
        return len(self._children) < before

    def _report_end(self, job: Job, status: int, output: str) -> None:
        for note in _NOTE.findall(output):  # nobody would see them in the console file
            self._say(f"note from {job.name}: {note}", topic=note)
        last_line = re.split("[\r\n]", output.strip())[-1].removeprefix(f"{job.name}: ")
        status = job.conclude(status)
        failures.note(job, status, output)
        if status == 0:
            self._settle(job, f"{job.name}: {last_line or 'finished'}")
        elif status != files.TRY_AGAIN:
            cause = _cause_of_failure(status, last_line)
            self._settle(job, f"failed: {job.name}: {cause} (see {job.console})", failed=True)
        elif not job.wanted:  # its lock cannot be watched, unlike a trainer's
            self._settle(job, f"{job.name}: left to the process that is training it")
        if self._after_each_run:
            self._after_each_run(job)

    def _settle(self, job: Job, message: str = "", *, failed: bool = False) -> None:
        """This worker is done with the job, whether it ended well or not."""
        self._settled[job.console] = job.steps
        if self._pending.get(job.console, job).steps <= job.steps:  # else its budget has grown
            self._pending.pop(job.console, None)
        if failed:
            self._failed += 1
        else:
            self._done += 1
        if message:
            self._say(message, failed=failed, is_routine=not failed)

    def _say(
        self, message: str, *, failed: bool = False, is_routine: bool = False, topic: str = ""
    ) -> None:
        """Print a message, but each message or `topic` only once, since many runs may share it."""
        if (topic or message) in self._said:
            return
        self._said.add(topic or message)
        self._show_progress()
        self._progress.say(message, is_error=failed, is_routine=is_routine)

    def _show_progress(self) -> None:
        children = self._children.values()
        waiting = max(0, len(self._pending) - len(children))
        self._progress.count(self._done + self._failed, len(children), waiting)
        if children and self._progress.is_due_for_drawing:
            self._progress.draw(
                {one.job.name: one.job.seconds_since_a_row(one.started) for one in children}
            )


def _cause_of_failure(status: int, last_line: str) -> str:
    if status < 0:
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"killed by signal {-status}{hint}"
    return last_line or f"exit status {status}; is the disk full?"


def _warning_of_edits(folder: Path, script: str) -> str:
    """A note if several versions have made the runs. An edit in mid-sweep refuses none of them."""
    joined = versions.joins(folder)
    runs = [(script, record, joined) for record in files.records_of(folder, script)]
    count = len(set(labels_of(runs)))
    if count < 2:
        return ""
    return (
        f"note: {count} versions of the code made the runs of {script} in "
        f"{os.path.relpath(folder)}, and reports keep them apart. Train the queue in "
        "another --log_dir or, if the edit changes no number, give --same_code"
    )


def _source_files(jobs: list[Job]) -> set[Path]:
    paths = {job.script for job in jobs}
    for code in {job.code for job in jobs if job.code}:
        paths.update(code.paths.values())
    return paths


def _contents(paths: Iterable[Path]) -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if os.access(path, os.R_OK) else None for path in paths}
