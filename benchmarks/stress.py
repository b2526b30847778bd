"""Does a sweep survive SIGKILL? Two workers share a queue, and they and their runs are shot at.

    python -m benchmarks.stress --kills 50

Every log must equal its unbroken twin's, and no log may ever have two writers. Needs `pgrep`.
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
_RUN = "--p 13 --d_hid 32 --d_emb 8 --clamp total --norm 20 --log_every 7 --steps 1000"
_OWN_RUN = "--examples 300 --steps 1500"  # too few to grok, and so to stop early
_OWN_EVERY = 2
_ODDS = (45, 1, 1, 2, 1)  # of each kind of victim; all but the first cost seconds of imports
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Flags:
    """Kill workers and runs at random moments, then check every log."""

    kills: int = 50
    seed: int = 0
    """Sets the victims and the waits; the machine's timing still varies."""


def stress(kills: int, seed: int, folder: Path) -> dict[str, int]:
    rng = random.Random(seed)
    queue, journal, logs = folder / "queue.txt", folder / "journal", folder / "logs"
    (folder / "sitecustomize.py").write_text(_SPY)
    journal.touch()
    env = os.environ | {"PYTHONPATH": str(folder), "STRESS_JOURNAL": str(journal)}
    script = Path(clamp_gen.__file__).with_name("width_worker.sh")
    lines: list[str] = []

    def start_worker() -> subprocess.Popen[bytes]:
        words = [str(script), str(queue), "--jobs", "1", "--log_dir", str(logs)]
        return subprocess.Popen(
            words, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def keep_busy(workers: list[subprocess.Popen[bytes]]) -> None:
        finished = sum('"finished"' in record.read_text() for record in logs.glob("*.json"))
        while len(lines) < finished + 2:
            is_own = len(lines) % _OWN_EVERY == 1
            run = f"{shlex.quote(own_loop.__file__)} {_OWN_RUN}" if is_own else _RUN
            lines.append(f"{run} --seed {len(lines)}")
            with queue.open("a") as file:
                print(lines[-1], file=file)
        workers[:] = [worker for worker in workers if worker.poll() is None]
        workers += [start_worker() for _ in range(2 - len(workers))]

    def trainers() -> list[int]:
        return _pgrep("-f", f"(clamp_gen|own_loop).py.*{re.escape(str(logs))}")

    workers: list[subprocess.Popen[bytes]] = []
    runs_hit = own_hit = 0
    try:
        for _ in range(kills):
            size, deadline = journal.stat().st_size, time.monotonic() + _PATIENCE_SECONDS
            while journal.stat().st_size == size:  # else most kills would land in imports
                assert time.monotonic() < deadline, "no run is making progress"
                keep_busy(workers)
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.6))
            writer = int(journal.read_text().splitlines()[-1].split()[0])
            runs, bosses = trainers(), [worker.pid for worker in workers if worker.poll() is None]
            one_run = [writer] if writer in runs else runs[:1]
            warm = _pgrep("-P", str(bosses[0])) if bosses else []  # which fork the runs
            choices = [one_run, bosses[:1], warm, one_run + bosses[-1:], runs + bosses]
            victims = rng.choices(choices, _ODDS)[0] or runs + bosses
            own_hit += len(set(victims) & set(_pgrep("-f", "own_loop.py")))
            _kill(victims)
            runs_hit += len(set(victims) & set(runs))
        for worker in workers:
            worker.wait(_PATIENCE_SECONDS)
        workers = [start_worker(), start_worker()]
        statuses = [worker.wait(_PATIENCE_SECONDS) for worker in workers]
    finally:
        _kill([worker.pid for worker in workers if worker.poll() is None] + trainers())

    for line in lines:
        words = [*shlex.split(line), "--log_dir", str(folder / "twins")]
        if words[0] == own_loop.__file__:
            own_loop.main(words[1:])
        else:
            clamp_gen.main(words)
    twins = sorted((folder / "twins").glob("*.csv"))
    return {
        "runs": len(twins),
        "runs of a user's loop": sum("own_loop" in twin.name for twin in twins),
        "hits on runs": runs_hit,
        "hits on a user's loop": own_hit,
        "resumed": sum(out.read_text().count("going on") for out in logs.glob("*.out")),
        "failed workers": sum(status != 0 for status in statuses),
        "differing logs": sum(
            twin.read_bytes() != (logs / twin.name).read_bytes() for twin in twins
        ),
        "logs with two writers": count_shared_logs(journal.read_text()),
    }


def count_shared_logs(journal: str) -> int:
    """Logs to which a process wrote again after another one had."""
    writers: dict[str, list[str]] = {}
    for pid, log in map(str.split, journal.splitlines()):
        writers.setdefault(log, []).append(pid)
    return sum(len(list(itertools.groupby(pids))) > len(set(pids)) for pids in writers.values())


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
    faults = ("failed workers", "differing logs", "logs with two writers")
    return int(any(counts[name] for name in faults))


if __name__ == "__main__":
    sys.exit(main())
