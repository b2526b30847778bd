"""Drain a queue on this machine: a process per run, and no state but the logs."""

import contextlib
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from normlab.runs import files, versions
from normlab.support.cli import UserError
from normlab.support.disk import make_folder, read_text
from normlab.support.terminal import on_stop_signal
from normlab.sweeps.job import Job, job_environment
from normlab.sweeps.warm import CAN_FORK, WarmProcess, start

_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.03, 0.5
_NOTE = re.compile(r"(?:^note|UserWarning): (.*)", re.MULTILINE)
_GRACE_SECONDS = 5.0  # for runs to clean up

Reader = Callable[[str, WarmProcess | None], tuple[list[Job], list[str]]]  # as `parse_queue` is


def progress(done: int, running: int, left: int, seconds: Sequence[float], slots: int) -> str:
    """With the time remaining, if the runs to come take as long as the mean one so far."""
    text = f"{done} done, {running} running, {left} left"
    if seconds and (running or left):
        remaining = statistics.fmean(seconds) * (left + running / 2) / min(slots, left + running)
        text += f", about {tqdm.format_interval(remaining)} remaining"
    return text


@dataclass(frozen=True)
class _Child:
    job: Job
    process: subprocess.Popen[bytes] | WarmProcess
    began: float
    console_start: int  # in bytes; what comes before is from earlier tries


class Scheduler:
    def __init__(
        self, queue: Path, read: Reader, gpus: Sequence[str | None], warm: dict[int, WarmProcess]
    ) -> None:
        """`gpus` has an entry for each run at a time: its GPU, or None. So may `warm`."""
        self._queue, self._read, self._gpus = queue, read, gpus
        self._text: str | None = None
        self._sources: dict[Path, float] = {}  # of the queue's scripts, with their times of change
        self._problems: list[str] = []  # with the queue as it stands
        self._pending: dict[Path, Job] = {}  # by console file; includes those that are running
        self._settled: dict[Path, int] = {}  # the budget up to which a run needs nothing more
        self._children: dict[int, _Child] = {}  # by slot
        self._warm = warm
        self._elsewhere = 0  # pending runs that other processes have
        self._done, self._failed = 0, 0
        self._seconds: list[float] = []
        self._stop_signal = 0
        self._said: set[str] = set()  # refusals and notes, which many runs may share
        self._started: set[tuple[Path, str]] = set()  # by folder and script

    def drain(self) -> int:
        """Return an exit status once no run is left, here or in another process."""
        self._read_queue()
        self._bar = tqdm(bar_format="{bar:20} {desc}", disable=None, leave=False)
        with on_stop_signal(lambda number: setattr(self, "_stop_signal", number)):
            try:
                with contextlib.suppress(KeyboardInterrupt):  # while a script was being asked
                    self._work()
            finally:
                self._stop_children()
                self._bar.close()
        self._warn_of_edits()
        if self._stop_signal:
            print("stopped; the same command, without any --force, goes on from here")
            return 128 + self._stop_signal
        print(f"{self._done} done, {self._failed} failed, {len(self._problems)} queue errors")
        return 1 if self._failed else 2 if self._problems else 0

    def _work(self) -> None:
        for job in list(self._pending.values()):
            self._look_at(job)
        if self._done:
            self._say(f"skipped {self._done} runs that have ended")
        else:
            self._say("starting" if self._pending else f"nothing to run in {self._queue}")
        while not self._stop_signal:
            self._collect()
            if self._free_slots():
                self._read_queue_again()
                self._start_runs()
            if not self._pending and not self._children:
                break
            self._bar.n, self._bar.total = self._done, self._done + len(self._pending)
            self._bar.set_description_str(self._progress())
            time.sleep(_POLL_SECONDS if self._children else _IDLE_POLL_SECONDS)

    def _read_queue(self) -> None:
        before, self._text = self._text, None  # so a queue that comes back is parsed again
        self._text = read_text(self._queue)
        now = _changed_at(self._sources)
        if self._text != before or now != self._sources:
            jobs, problems = self._read(self._text, self._warm.get(self._free_slots()[0]))
            paths = [
                path for code in {job.code for job in jobs} if code for path in code.paths.values()
            ]
            self._sources = _changed_at([*paths, *{job.script for job in jobs}]) | now
            self._take(jobs, problems)

    def _free_slots(self) -> list[int]:
        return [slot for slot in range(len(self._gpus)) if slot not in self._children]

    def _read_queue_again(self) -> None:
        before = set(self._pending)
        try:
            self._read_queue()
        except (UserError, OSError) as error:
            self._take([], [f"cannot read the queue, so no more runs start: {error}"])
        if dropped := len(before - set(self._pending)):
            self._say(f"{dropped} runs are no longer in the queue; any that have started go on")

    def _take(self, jobs: list[Job], problems: list[str]) -> None:
        for problem in problems:
            if problem not in self._problems:
                tqdm.write(f"error: {problem}", file=sys.stderr)
        self._problems = problems
        self._pending = {
            job.console: job for job in jobs if job.steps > self._settled.get(job.console, -1)
        }

    def _look_at(self, job: Job) -> str:
        """Settle a run that needs no training, and return its state."""
        try:
            state, seconds = job.state()
        except (UserError, OSError) as error:
            self._refuse(job, str(error))
            return "refused"
        if state in ("finished", "diverged"):
            self._seconds.append(seconds)
            self._settle(
                job, f"{job.name}: skipped, since it diverged" if state == "diverged" else ""
            )
        return state

    def _start_runs(self) -> None:
        ours = {child.job.console for child in self._children.values()}
        free = self._free_slots()
        elsewhere = 0
        for job in list(self._pending.values()):
            if not free or self._stop_signal:
                break
            state = "ours" if job.console in ours else self._look_at(job)
            elsewhere += state == "running"
            if state in ("new", "unfinished"):
                try:
                    self._children[free[0]] = self._spawn(job, free[0])
                    free.pop(0)
                except (UserError, OSError) as error:
                    self._settle(job, f"failed: {job.name}: {error}", failed=True)
        changed, self._elsewhere = elsewhere != self._elsewhere, elsewhere
        if changed and elsewhere and not self._children:
            self._say(f"waiting for {elsewhere} runs that other processes are training")

    def _spawn(self, job: Job, slot: int) -> _Child:
        env, gpu, server = job_environment(), self._gpus[slot], None
        if gpu and not job.names_a_card:
            env["CUDA_VISIBLE_DEVICES"] = gpu
        if CAN_FORK and job.config.get("device") == "cpu" and not gpu:  # CUDA does not survive one
            if slot not in self._warm or not self._warm[slot].is_alive:
                self._warm[slot] = WarmProcess(env)
            server = self._warm[slot]
        make_folder(job.log_dir, "--log_dir")
        self._started.add((job.log_dir, job.script.name))
        env |= job.receipt.open() if job.receipt else {}
        console_start = job.console.stat().st_size if job.console.exists() else 0
        process = start(job.command(gpu=bool(gpu)), job.console, env, server)
        return _Child(job, process, time.monotonic(), console_start)

    def _collect(self) -> None:
        for slot, child in list(self._children.items()):
            job, status = child.job, child.process.poll()
            if status is None or self._stop_signal:
                continue
            del self._children[slot]
            self._pass_on_notes(child)
            if status == 0 and job.receipt:
                status = job.receipt.close()
            if status == 0:
                self._seconds.append(time.monotonic() - child.began)
                self._settle(job, _last_line(job.console) or f"finished {job.name}")
            elif status == 2 and versions.EDITED in _last_line(job.console):
                self._refuse(job, _last_line(job.console).removeprefix("error: "))
            elif status != files.TRY_AGAIN:
                cause = f"killed by signal {-status}" if status < 0 else _last_line(job.console)
                if status == -signal.SIGKILL:
                    cause += ", perhaps for lack of memory"
                cause = (
                    cause.removeprefix(f"{job.name}: ")
                    or f"exit status {status}; is the disk full?"
                )
                self._settle(job, f"failed: {job.name}: {cause} (see {job.console})", failed=True)
            elif not job.wanted:  # its lock cannot be watched, unlike a trainer's
                self._settle(job, f"{job.name}: left to the process that is training it")

    def _pass_on_notes(self, child: _Child) -> None:
        """In its console file, nobody would see a warning such as that of `watch_eps`."""
        for note in _NOTE.findall(_output(child.job.console, child.console_start)):
            if note not in self._said:
                self._said.add(note)
                self._say(f"note from {child.job.name}: {note}")

    def _refuse(self, job: Job, cause: str) -> None:
        """One edit is the cause for many runs, and is said once."""
        self._settle(job, "" if cause in self._said else f"refused: {cause}", failed=True)
        self._said.add(cause)

    def _warn_of_edits(self) -> None:
        """An edit in mid-sweep refuses no run, since those before it had ended."""
        for folder, script in sorted(self._started):
            joined = versions.joins(folder)
            runs = [(script, record, joined) for record in versions.records_of(folder, script)]
            if (count := len(set(versions.labels(runs)))) > 1:
                print(
                    f"note: {count} versions of the code made the runs of {script} in "
                    f"{os.path.relpath(folder)}, and reports keep them apart. Train the queue in "
                    "another --log_dir or, if the edit changes no number, give --same_code",
                    file=sys.stderr,
                )

    def _settle(self, job: Job, message: str, *, failed: bool = False) -> None:
        self._settled[job.console] = job.steps
        if self._pending.get(job.console, job).steps <= job.steps:  # else its budget has grown
            self._pending.pop(job.console, None)
        self._failed += failed
        self._done += not failed
        if message:
            self._say(message, failed=failed)

    def _progress(self) -> str:
        running = len(self._children) + self._elsewhere
        left = max(0, len(self._pending) - running)
        return progress(self._done, running, left, self._seconds, max(running, len(self._gpus)))

    def _say(self, message: str, *, failed: bool = False) -> None:
        stream = sys.stderr if failed else sys.stdout
        tqdm.write(f"[{self._progress()}] {message}" if self._bar.disable else message, file=stream)
        stream.flush()

    def _stop_children(self) -> None:
        processes = [child.process for child in self._children.values()]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _changed_at(paths: Iterable[Path]) -> dict[Path, float]:
    return {path: path.stat().st_mtime if path.exists() else 0 for path in paths}


def _output(console: Path, start: int = 0) -> str:
    return console.read_bytes()[start:].decode(errors="replace") if console.exists() else ""


def _last_line(console: Path) -> str:
    return re.split("[\r\n]", _output(console).strip())[-1]
