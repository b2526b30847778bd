"""Does a sweep survive SIGKILL? Two workers share a queue, and they and their runs are shot at.

    python -m benchmarks.stress --kills 50

The queue has runs of our trainer and of a user's loop, and a tuning goes on beside it. Every log,
and the tuning's table, must equal an unbroken twin's. No log may ever have two writers. This needs
`pgrep`.
"""

import contextlib
import itertools
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import clamp_gen
from examples import own_loop
from normlab.support.cli import Argv, command, parse_flags

# Loaded by every Python process. It notes each opening of a log for writing, which is evidence
# that does not rest on the locks under test. It also checkpoints often, for kills to land there.
_SPY = """
import os, sys

def note(event, args):
    if event == "open" and str(args[0]).endswith(".csv") and args[2] & (os.O_WRONLY | os.O_RDWR):
        os.write(journal, f"{os.getpid()} {os.path.basename(args[0])}\\n".encode())
        sys.modules["normlab.runs.resume.proof"].STRETCH_SECONDS = 0.05

journal = os.open(os.environ["STRESS_JOURNAL"], os.O_WRONLY | os.O_APPEND)
sys.addaudithook(note)
"""
_ROOT = Path(clamp_gen.__file__).parent
_OWN_LOOP = shlex.quote(own_loop.__file__)
_OUR_RUN = "--p 13 --d_hid 32 --d_emb 8 --clamp total --norm 20 --log_every 7 --steps 1000"
_OWN_RUN = f"{_OWN_LOOP} --examples 300 --steps 1500"  # too few to grok, and so to stop early
_TUNING = f"{_OWN_LOOP} --examples 300 --steps 300 --batch_size {{16,64}} --lr 1e-3:1e-1"
_TUNING_FLAGS = ["--y", "loss", "--searches", "2", "--trials", "10", "--seeds", "4", "--jobs", "1"]
_PATIENCE_SECONDS = 600
_FAULTS = ("failed commands", "differing files", "logs with two writers")

Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Flags:
    """Kill workers, a tuner and their runs at random moments, then check every log."""

    kills: int = 50
    seed: int = 0
    """Sets the victims and the waits; the machine's timing still varies."""


class Sweep:
    """Two workers on a queue that grows as they finish it, and perhaps a tuner beside them."""

    def __init__(self, folder: Path, with_tuning: bool) -> None:
        self.folder = folder
        self.logs = folder / "logs"
        self.journal = folder / "journal"
        self.lines: list[str] = []
        self.workers: list[Process] = []
        self.tuner: Process | None = None
        self.journal.touch()
        (folder / "sitecustomize.py").write_text(_SPY)
        if with_tuning:
            (folder / "tuning.txt").write_text(_TUNING)
            self.tuner = self._start(_tuning_command(folder, "tuned"))

    def keep_busy(self) -> None:
        """Keep two runs in the queue, and start again whatever has been killed."""
        finished = sum('"finished"' in record.read_text() for record in self.logs.glob("*.json"))
        while len(self.lines) < finished + 2:
            seed = len(self.lines)
            self.lines.append(f"{_OWN_RUN if seed % 2 else _OUR_RUN} --seed {seed}")
            with (self.folder / "queue.txt").open("a") as file:
                print(self.lines[-1], file=file)
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < 2:
            self.workers.append(self._start_worker())
        if self.tuner and self.tuner.poll():
            self.tuner = self._start(_tuning_command(self.folder, "tuned"))

    def wait_for_a_row(self) -> None:
        """Otherwise most kills would land in imports."""
        size = self.journal.stat().st_size
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.journal.stat().st_size == size:
            assert time.monotonic() < deadline, "no run is making progress"
            self.keep_busy()
            time.sleep(0.02)

    def choose_victims(self, rng: random.Random) -> list[int]:
        last_writer = int(self.journal.read_text().splitlines()[-1].split()[0])
        runs = self.runs()
        workers = _alive(self.workers)
        one_run = [last_writer] if last_writer in runs else runs[:1]
        warm_processes = _pgrep("-P", str(workers[0])) if workers else []
        # All but the first kind cost seconds of imports, so they are rare.
        odds_and_victims = [
            (45, one_run),
            (1, workers[:1]),
            (1, warm_processes),
            (2, one_run + workers[-1:]),
            (1, runs + workers),
        ]
        if self.tuner:
            odds_and_victims.append((2, _alive([self.tuner])))
        odds, victims = zip(*odds_and_victims, strict=True)
        return rng.choices(victims, odds)[0] or runs + workers

    def finish(self) -> list[int]:
        """Let all that is left end, and return the exit statuses of the last commands."""
        for process in self._commands():
            process.wait(_PATIENCE_SECONDS)
        self.workers = [self._start_worker(), self._start_worker()]
        if self.tuner:
            self.tuner = self._start(_tuning_command(self.folder, "tuned"))
        return [process.wait(_PATIENCE_SECONDS) for process in self._commands()]

    def kill_all(self) -> None:
        _kill(_alive(self._commands()) + self.runs())

    def runs(self, script: str = "(clamp_gen|own_loop)", log_dir: str = "") -> list[int]:
        """The process ids of the runs that are training."""
        return _pgrep("-f", f"{script}.py.*{re.escape(str(self.folder / log_dir))}")

    def _commands(self) -> list[Process]:
        return [*self.workers, self.tuner] if self.tuner else self.workers

    def _start_worker(self) -> Process:
        queue = self.folder / "queue.txt"
        return self._start(
            [_ROOT / "width_worker.sh", queue, "--jobs", "1", "--log_dir", self.logs]
        )

    def _start(self, words: list[str | Path]) -> Process:
        env = os.environ | {"PYTHONPATH": str(self.folder), "STRESS_JOURNAL": str(self.journal)}
        quiet = subprocess.DEVNULL
        return subprocess.Popen(words, env=env, stdout=quiet, stderr=quiet)


def stress(kills: int, seed: int, folder: Path, with_tuning: bool = True) -> dict[str, int]:
    rng = random.Random(seed)
    sweep = Sweep(folder, with_tuning)
    hits: Counter[str] = Counter()
    try:
        for _ in range(kills):
            sweep.wait_for_a_row()
            time.sleep(rng.uniform(0, 0.6))
            victims = set(sweep.choose_victims(rng))
            hits["hits on runs"] += len(victims.intersection(sweep.runs()))
            hits["hits on a user's loop"] += len(victims.intersection(sweep.runs("own_loop")))
            if sweep.tuner:
                trials = sweep.runs(log_dir="tuned")
                hits["hits on the tuning's runs"] += len(victims.intersection(trials))
                hits["hits on the tuner"] += sweep.tuner.pid in victims
            _kill(list(victims))
        statuses = sweep.finish()
    finally:
        sweep.kill_all()

    pairs = _train_twins(sweep)
    return {
        "runs": len(list(folder.glob("*twins/*.csv"))),
        "runs of a user's loop": len(list(folder.glob("*twins/*own_loop.csv"))),
        **hits,
        "resumed": sum(out.read_text().count("going on") for out in folder.glob("*/*.out")),
        "failed commands": sum(status != 0 for status in statuses),
        "differing files": sum(twin.read_bytes() != file.read_bytes() for twin, file in pairs),
        "logs with two writers": count_shared_logs(sweep.journal.read_text()),
    }


def _train_twins(sweep: Sweep) -> list[tuple[Path, Path]]:
    """Do it all again unbroken. Returns each twin, with the file that must equal it."""
    twins = sweep.folder / "twins"
    for line in sweep.lines:
        words = [*shlex.split(line), "--log_dir", str(twins)]
        if words[0] == own_loop.__file__:
            own_loop.main(words[1:])
        else:
            clamp_gen.main(words)
    pairs = [(twin, sweep.logs / twin.name) for twin in twins.glob("*.csv")]
    if sweep.tuner:
        subprocess.run(_tuning_command(sweep.folder, "tuned_twins"), check=True)
        twins = sweep.folder / "tuned_twins"
        for twin in twins.rglob("*.csv"):  # the logs, and the tables under reports/
            pairs.append((twin, sweep.folder / "tuned" / twin.relative_to(twins)))
    return pairs


def _tuning_command(folder: Path, log_dir: str) -> list[str | Path]:
    script = [sys.executable, str(_ROOT / "tune.py")]
    return [*script, folder / "tuning.txt", *_TUNING_FLAGS, "--log_dir", folder / log_dir]


def count_shared_logs(journal: str) -> int:
    """Logs to which a process wrote again after another one had."""
    writers: dict[str, list[str]] = {}
    for pid, log in map(str.split, journal.splitlines()):
        writers.setdefault(log, []).append(pid)
    return sum(len(list(itertools.groupby(pids))) > len(set(pids)) for pids in writers.values())


def _alive(processes: list[Process]) -> list[int]:
    return [process.pid for process in processes if process.poll() is None]


def _pgrep(*args: str) -> list[int]:
    return list(map(int, subprocess.run(["pgrep", *args], capture_output=True).stdout.split()))


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@command
def main(argv: Argv = None) -> int:
    flags = parse_flags(Flags, argv)
    with tempfile.TemporaryDirectory() as folder:
        counts = stress(flags.kills, flags.seed, Path(folder))
    print(f"{flags.kills} kills:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return int(any(counts[name] for name in _FAULTS))


if __name__ == "__main__":
    sys.exit(main())
