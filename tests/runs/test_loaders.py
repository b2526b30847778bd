"""What a loader's workers read is an input, whenever and however they were started."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from normlab.sweeps.job import job_environment

pytestmark = pytest.mark.xdist_group("loaders")

SCRIPT = """
import normlab
import multiprocessing
from pathlib import Path
from torch.utils.data import DataLoader

class Numbers:
    '''Reads the file whose name is in `.next`, which is hidden and so no input.'''
    def __len__(self):
        return 1
    def __getitem__(self, _):
        return int(Path(Path(".next").read_text()).read_text())

def loader_of(method, **options):
    return DataLoader(Numbers(), num_workers=1, multiprocessing_context=method, **options)

def turn_to(name):
    Path(".next").write_text(f"{method}_{name}")

def train_on(name, seed, folder, batches):
    turn_to(name)
    def train(settings, run):
        run.log(loss=sum(batches()).item())
    normlab.execute(normlab.RunSettings(seed=seed, log_dir=folder), train)

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch"])
    for method in ("forkserver", "fork"):
        turn_to("early")
        persistent = loader_of(method, persistent_workers=True)
        list(persistent)
        train_on("first", 0, f"{method}/persistent", lambda: persistent)
        train_on("second", 1, f"{method}/persistent", lambda: persistent)
        train_on("third", 0, f"{method}/new", lambda: loader_of(method))
        train_on("fourth", 1, f"{method}/new", lambda: loader_of(method))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loaders")
    for name in ("early", "first", "second", "third", "fourth"):
        for method in ("forkserver", "fork"):
            (folder / f"{method}_{name}").write_text("1")
    (folder / "mine.py").write_text(SCRIPT)
    (folder / ".temporary").mkdir()
    env = job_environment() | {"TMPDIR": str(folder / ".temporary")}
    subprocess.run([sys.executable, "mine.py"], cwd=folder, env=env, check=True)
    return folder


def inputs_of(path):
    return set(json.loads(Path(path).read_text())["inputs"])


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_persistent_workers_that_began_before_the_run_report_to_it(method, folder):
    first, second = map(inputs_of, sorted(folder.glob(f"{method}/persistent/*.json")))
    assert {f"{method}_early", f"{method}_first"} <= first and f"{method}_second" in second - first


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_each_run_of_a_process_hears_from_its_own_workers(method, folder):
    first, second = map(inputs_of, sorted(folder.glob(f"{method}/new/*.json")))
    assert f"{method}_third" in first and f"{method}_fourth" in second - first


def test_no_journal_is_left_behind(folder):
    assert not list(folder.glob(".temporary/normlab*"))
