import functools
import gc
import json
import runpy
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
import torch

from normlab.clamp.settings import ClampSettings
from normlab.runs import recorder
from normlab.runs.provenance import inputs, writers
from normlab.runs.provenance.observing import journal, opens
from normlab.runs.resume import proof
from normlab.runs.run import Run
from normlab.support import cli

ROOT = Path(__file__).parents[1]
WORKER = str(ROOT / "width_worker.sh")
TINY = "--p 7 --d_hid 16 --d_emb 4 --log_every 10"
SQUARES = ROOT / "tests/format_1/squares.txt"
TINY_NGPT = f"--width 8 --depth 1 --heads 2 --head_dim 4 --context 16 --text {SQUARES}"
OWN_SCRIPT = """
import os, sys
from dataclasses import dataclass, replace
import normlab

@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    steps: int = 3
    method: str = "plain"
    twice: bool = False
    decays: bool = True

    def __post_init__(self):
        super().__post_init__()
        assert self.method != "wrong", "no such method"

def train(settings, run):
    for step in run.steps():
        run.log(loss=step + 0)

@normlab.command
def main(argv=None):
    settings = normlab.parse_flags(Settings, argv)
    status = normlab.execute(settings, train)
    if settings.twice and os.path.exists("fail"):
        return 1
    if settings.twice:
        status = normlab.execute(replace(settings, seed=settings.seed + 1), train)
    return status

if __name__ == "__main__":
    sys.exit(main())
"""

torch.set_num_threads(1)
recorder._commit = functools.cache(recorder._commit)  # one call of git, and not one for each run
# Under `nohup`, or in a script's background, these come ignored, and so would every child's.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup():
    gc.collect()
    gc.freeze()  # or each run would search all the libraries' objects for its scheduler


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NORMLAB_CORPUS", raising=False)
    forget_what_was_opened()  # or one test's files would be inputs of the next one's runs
    cli.search_path.clear()
    monkeypatch.setattr("os.fsync", lambda _: None)  # slow, and only a power cut would show it


def forget_what_was_opened():
    """What follows in this process knows no more of earlier runs than a new process would."""
    opens.outside_runs.clear()
    journal.discard()
    inputs._of_earlier_runs.clear()
    writers._writers.clear()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def run_worker(*args, **options):
    return subprocess.run([WORKER, *args], capture_output=True, text=True, timeout=300, **options)


def train_until(step, action, main, flags):
    """Run a trainer that saves after each row that it logs, and call `action` at `step`."""
    steps = Run.steps

    def with_action(run, **parts):
        for each in steps(run, **parts):
            if each == step:
                action()
            yield each

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "steps", with_action)
        patch.setattr(proof, "STRETCH_SECONDS", 0)
        return main(flags.split())


def stop_at(step, main, flags, number=signal.SIGTERM):
    assert train_until(step, lambda: signal.raise_signal(number), main, flags) == 128 + number


def snapshot():
    return {path: path.read_bytes() for path in Path("logs").rglob("*") if path.is_file()}


def edited_main(script, *edits, name=None):
    """The `main` of a copy of a script, in which each edit's old text is replaced by its new."""
    source = (ROOT / script).read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    path = Path(name or Path(script).name)
    path.write_text(source)
    return runpy.run_path(str(path))["main"]


def made_up_log(grok_step, *, last=None, status="finished", folder="logs", record=True, **flags):
    """A log whose test accuracy jumps at `grok_step` (None: never), and its record."""
    flags.setdefault("clamp", "total" if "norm" in flags else "none")
    settings = ClampSettings(**flags)
    last = last or grok_step + 250
    rows = pd.DataFrame({"step": range(0, last + 1, 50)})
    rows["test_acc"] = [0.995 if grok_step and s >= grok_step else 0.25 for s in rows["step"]]
    rows["norm_total"] = settings.norm or 80 + rows["step"] / 1000
    rows["grad_rms"] = 10 ** (-4 - rows["step"] / 195)  # under 1e-9 from step 1000
    rows["logit_std"] = 0.5 + rows["step"] / 1000
    path = Path(folder, settings.tag + ".csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, index=False)
    if record:
        config = settings.config() | {"engine": settings.engine or "fast"}
        outcome = {"T": grok_step, "censored": grok_step is None}
        content = {"format": 1, "experiment": "clamp", "recipe": 1, "config": config}
        content |= {"status": status, "last_step": last, "outcome": outcome, "wall_seconds": 60}
        path.with_suffix(".json").write_text(json.dumps(content))
    return path


def edit_record(log, **changes):
    path = log.with_suffix(".json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
