"""Ctrl-C, and a terminal that closes."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from conftest import ROOT, TINY, TINY_NGPT, WORKER, stop_at, train_until, wait_for

import clamp_gen
import ngpt_train
from normlab.kernels.compiling import compile_kernels
from normlab.ngpt.data import Data

FOR_EVER = f"{TINY} --engine plain --stop_after never --steps 999999999"
# A library whose import takes as long as the test needs.
SLOW_IMPORT = "import time; open('importing', 'w').close(); time.sleep(100)"


def in_terminal(shell_code):
    """A shell whose controlling terminal is a new one, and that terminal's far end."""
    far_end, near_end = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execvp('bash', ['bash', '-c', sys.argv[1]])"
    shell = subprocess.Popen([sys.executable, "-c", login, shell_code], stdin=near_end)
    os.close(near_end)
    return shell, far_end


def has_logged():
    return any(log.stat().st_size for log in Path().glob("logs/*.csv"))


@pytest.mark.parametrize("when", ["training", "importing"])
def test_ctrl_c_ends_a_shell_loop(when, monkeypatch):
    if when == "importing":
        Path("torch.py").write_text(SLOW_IMPORT)
        monkeypatch.setenv("PYTHONPATH", os.getcwd())
    run = f"{sys.executable} {ROOT}/clamp_gen.py {FOR_EVER} --seed $s 2> out | tee copy"
    shell, terminal = in_terminal(f"for s in 0 1; do touch seed$s; {run}; done")
    try:
        wait_for(has_logged if when == "training" else Path("importing").exists)
        os.write(terminal, b"\x03")
        wait_for(lambda: shell.poll() is not None or Path("seed1").exists())
    finally:
        subprocess.run(["pkill", "-KILL", "-s", str(shell.pid)])
        os.close(terminal)
    assert not Path("seed1").exists() and "Traceback" not in Path("out").read_text()
    assert len(list(Path().glob("logs/*.json"))) == (when == "training")


def test_ctrl_c_is_heard_in_the_last_held_out_pass(monkeypatch):
    flags, windows = f"{TINY_NGPT} --epochs 1".split(), Data.held_out_windows
    with monkeypatch.context() as patch:

        def interrupt_the_next_pass():
            patch.setattr(Data, "held_out_windows", lambda _: signal.raise_signal(signal.SIGINT))

        assert train_until(9, interrupt_the_next_pass, ngpt_train.main, " ".join(flags)) == 130
    assert Data.held_out_windows is windows and ngpt_train.main(flags) == 0


def test_ctrl_c_is_heard_while_waiting_for_the_compile_lock():
    waiting, release = threading.Event(), threading.Event()
    hold = threading.Thread(
        target=compile_kernels, args=[lambda: (waiting.set(), release.wait(60))]
    )
    hold.start()
    waiting.wait()
    threading.Thread(
        target=lambda: (wait_for(Path("logs").exists), os.kill(os.getpid(), signal.SIGINT))
    ).start()
    try:
        assert clamp_gen.main(TINY.split()) == 130 and hold.is_alive()
    finally:
        release.set()
        hold.join()


def test_sighup_stops_a_run_except_under_nohup():
    flags = f"{TINY} --steps 20"
    stop_at(5, clamp_gen.main, flags, signal.SIGHUP)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert (
            train_until(9, lambda: signal.raise_signal(signal.SIGHUP), clamp_gen.main, flags) == 0
        )
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_disowned_worker_outlives_its_terminal():
    Path("job.py").write_text(
        "import os, sys, time\n"
        "open(sys.argv[1], 'w').close()\n"
        "while not os.path.exists('closed'): time.sleep(0.05)\n"
    )
    Path("queue").write_text("job.py {a,b,c}")
    work = f"({WORKER} queue --jobs 1; echo $? > status.tmp; mv status.tmp status)"
    shell, terminal = in_terminal(f"set -m; {work} & disown; sleep 100")
    wait_for(Path("a").exists)
    os.close(terminal)
    shell.wait(60)
    Path("closed").touch()
    wait_for(Path("status").exists)
    assert json.loads(Path("status").read_text()) == 0 and Path("c").exists()
