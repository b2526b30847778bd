"""How long PyTorch's threads spin, as OpenMP itself reports it."""

import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyTorch has another OpenMP")
def test_any_scripts_threads_spin_only_briefly():
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env["OMP_DISPLAY_ENV"] = "verbose"
    command = [sys.executable, "-c", "import normlab, torch"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    if "KMP_" in done.stderr:
        pytest.skip("this PyTorch has LLVM's OpenMP, which does not read GOMP_SPINCOUNT")
    assert "GOMP_SPINCOUNT = '2000'" in done.stderr
