"""Notebooks, little memory, a damaged cache and a file system without locks."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, TINY_NGPT, made_up_log

import clamp_gen
import ngpt_train
from normlab.clamp import model as clamp_model
from normlab.ngpt import model as ngpt_model
from normlab.runs.files import read_log
from normlab.support.cli import UserError

KERNEL = """
from normlab.kernels import compiling

@compiling.kernel
def double(x):
    return 2 * x

compiling.compile_kernels(lambda: print(double(21)))
"""


def python(*args, **env):
    return subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, env=os.environ | env
    )


def test_a_notebooks_backend_need_not_be_installed():
    log = made_up_log(1000)
    done = python(
        ROOT / "fig_curves.py", log, MPLBACKEND="module://matplotlib_inline.backend_inline"
    )
    assert done.returncode == 0 and Path("logs/reports/fig_curves.png").exists(), done.stderr


def test_main_takes_numbers_and_paths():
    assert clamp_gen.main([*TINY.split(), "--steps", 7, "--log_dir", Path("mine")]) == 0
    assert next(Path("mine").glob("*.csv")).read_text().splitlines()[-1].startswith("7,")


@pytest.mark.parametrize("engine", ["fast", "plain"])
@pytest.mark.parametrize(
    ("main", "flags", "lower"),
    [(clamp_gen.main, TINY, "--d_hid"), (ngpt_train.main, TINY_NGPT, "--batch_size")],
)
def test_out_of_memory_is_one_line(main, flags, lower, engine, monkeypatch, capsys):
    for part in (clamp_model.MLP, ngpt_model.MLP):
        monkeypatch.setattr(part, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert main([*flags.split(), "--engine", engine]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "memory" in line and lower in line and "edit" not in line


def test_the_kernel_cache_mends_itself_and_keeps_processors_apart():
    Path("kernel.py").write_text(KERNEL)
    cache = {"NUMBA_CACHE_DIR": "cache"}
    assert python("kernel.py", **cache).stdout == "42\n"
    (index,) = Path("cache").rglob("kernel.*.nbi")
    index.write_bytes(b"")
    assert python("kernel.py", **cache).stdout == "42\n" and index.stat().st_size
    assert python("kernel.py", NUMBA_CPU_NAME="generic", **cache).stdout == "42\n"
    assert len(list(Path("cache").rglob("kernel.*.nbi"))) == 2


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_flock_is_named(number, monkeypatch, capsys):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert clamp_gen.main(TINY.split()) == 2
    error = capsys.readouterr().err
    assert "flock" in error and "--log_dir" in error and not list(Path("logs").iterdir())


@pytest.mark.parametrize(
    "words", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling", "Invalid buffer size: 9 GB"]
)
def test_a_gpus_other_words_for_out_of_memory(words, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError(words)

    monkeypatch.setattr(clamp_model.MLP, "forward", fail)
    assert clamp_gen.main(TINY.split()) == 2 and "out of memory" in capsys.readouterr().err


def test_no_part_of_torch_uses_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert clamp_gen.main(f"{TINY} --steps 1".split()) == 0
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("text", ["step,a,b\n0,1,2,\n50,3,4,\n", "step,a,b,,\n0,1,2,,\n50,3,4,,\n"])
def test_empty_cells_at_the_end_of_a_row_change_nothing(text):
    Path("log.csv").write_text(text)
    assert read_log(Path("log.csv")).to_dict("list") == {"step": [0, 50], "a": [1, 3], "b": [2, 4]}
    Path("log.csv").write_text("step,a,b\n0,1,2,7\n50,3,4,8\n")
    with pytest.raises(UserError, match="more cells"):
        read_log(Path("log.csv"))
