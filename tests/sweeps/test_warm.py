"""A run that is forked from a warm process behaves as one that is started afresh."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import wait_for
from filelock import FileLock

from normlab.sweeps.job import job_environment
from normlab.sweeps.warm import CAN_FORK, Fork, warm_processes

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="runs start afresh here")

SURROUNDINGS = """
import atexit, os, signal, sys, beside
atexit.register(lambda: print("the end", vars(sys.modules["__main__"]) is globals(), sys.argv))
print(__name__, __file__, sys.argv, sys.path, os.getcwd(), os.getpgrp(), repr(sys.stdin.read()))
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), [signal.getsignal(n) for n in (1, 2, 13, 15)])
print(beside.value, "normlab" in sys.modules, os.listdir("/proc/self/fd"), file=sys.stderr)
sys.exit(int(sys.argv[1]))
"""
SLEEPER = "import os, time; print(os.getpid()); time.sleep(100)"


@pytest.fixture(autouse=True)
def _end_the_warm_process():
    with warm_processes():
        yield


def start(source, *args):
    script, console = Path("script.py").resolve(), Path("console").resolve()
    script.write_text(source)
    console.write_text("")
    command = [sys.executable, str(script), *args]
    return Fork(command, console, job_environment()), command, console


def test_one_warm_process_through_many_kinds_of_run(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    servers = set()
    for status in (0, 3):  # each sees the code as it is then
        warning = "import warnings; warnings.warn('names its importer', stacklevel=2)"
        Path("beside.py").write_text(f"value = {status}\n{warning}")
        run, command, console = start(SURROUNDINGS, str(status), "two words")
        assert run.poll(120) == status
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        servers.add(run._server)
        assert (
            console.read_bytes() == subprocess.run(command, env=job_environment(), **pipes).stdout
        )

    run, *_ = start("import sys; assert 'torch' in sys.modules; 1 / 0")
    assert run.poll(120) == 1 and console.read_text().endswith("division by zero\n")

    for number in (signal.SIGTERM, signal.SIGKILL):
        run, *_ = start(SLEEPER, "--a_flag")
        pid = int(wait_for(console.read_text))
        assert b"script.py --a_flag" in Path(f"/proc/{pid}/cmdline").read_bytes()
        assert Path(f"/proc/{pid}/comm").read_text().startswith("python")
        assert run.poll() is None
        run.send_signal(number)
        assert run.poll(120) == -number

    setting = "import os, sys; os.environ[{0}] = 'b'; print('torch' in sys.modules, os.getenv({0}))"
    for name, is_fork in (("A", True), ("TORCH_HOME", False)):
        run, *_ = start(setting.format(repr(name)))
        assert run.poll(120) == 0 and console.read_text() == f"{is_fork} b\n"

    draws = []
    for _ in range(2):
        run, *_ = start("import numpy, torch; print(numpy.random.rand(), torch.rand(()).item())")
        assert run.poll(120) == 0
        draws += console.read_text().split()
    assert len(set(draws)) == 4

    run, *_ = start("import fcntl; fcntl.flock(1, fcntl.LOCK_EX);" + SLEEPER)
    wait_for(console.read_text)
    assert servers == {run._server}
    os.kill(run._server.pid, signal.SIGKILL)
    assert run.poll(120) == -signal.SIGKILL
    with FileLock(console, timeout=60):  # so the run has ended too
        pass


def test_a_stop_during_the_imports_starts_nothing():
    run, _, console = start(SLEEPER)
    run.send_signal(signal.SIGTERM)
    assert run.poll(120) < 0 and not console.read_text()
