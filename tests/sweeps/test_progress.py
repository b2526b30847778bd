"""The bar, the estimate of --status, and which failures are written down."""

import errno
import os
import pty
import subprocess
import termios
import time
from pathlib import Path

import pytest
from conftest import WORKER, made_up_log
from filelock import FileLock

from normlab.sweeps import failures, worker
from normlab.sweeps.queue import parse_queue


def test_a_terminal_has_a_bar_and_failures_but_no_line_for_each_run():
    Path("job.py").write_text(
        "import sys, time\ntime.sleep(0.6)\nassert sys.argv[1] != 'c', 'it broke'"
    )
    Path("queue").write_text("job.py {a,b,c}")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run([WORKER, "queue", "--jobs", "1"], stdout=theirs, stderr=theirs)
    os.set_blocking(ours, False)
    shown = os.read(ours, 100_000).decode()
    os.close(ours), os.close(theirs)
    assert "1/3 runs, about " in shown and "longest without a row: 0 s, job.py b" in shown
    assert "it broke" in shown and "finished" not in shown


def test_status_estimates_the_time_left_and_names_the_most_silent_run(capsys):
    made_up_log(1000, seed=0)  # which took a minute
    busy, hung = (made_up_log(None, last=500, seed=seed, status="running") for seed in (1, 2))
    os.utime(hung, (0, time.time() - 600))
    Path("queue").write_text("--seed {0..8}")
    with FileLock(busy.with_suffix(".lock")), FileLock(hung.with_suffix(".lock")):
        assert worker.main(["queue", "--status", "--jobs", "2"]) == 0
    *_, silent, summary = capsys.readouterr().out.splitlines()
    assert silent == f"longest without a row: 10 min, {hung.stem}"
    assert summary.endswith("6 left; about 4 min more, with 2 at a time")


@pytest.mark.parametrize(
    ("status", "output", "is_noted"),
    [
        (1, "Traceback\nValueError: it broke", True),
        (2, "error: --lr is too high for this width", True),
        (1, f"OSError: {os.strerror(errno.ENOSPC)}\nRuntimeError: could not save", False),
        (2, "error: cannot write logs/a.ckpt (Permission denied)", False),
        (2, "error: a cannot be shown to resume exactly. --force discards it", False),
        (1, "", False),
        (143, "a: stopped at step 3", False),
        (-9, "ValueError", False),
    ],
)
def test_only_a_runs_own_failure_is_written_down(status, output, is_noted):
    (job,), _ = parse_queue("--seed 0 --log_dir .", Path("queue"), None)
    failures.note(job, status, output)
    assert failures.causes(job) == ([output.splitlines()[-1]] if is_noted else [])
