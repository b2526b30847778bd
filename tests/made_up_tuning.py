"""A made-up script for tune.py, whose best settings are known, and a quick way to tune it."""

import contextlib
import io
import runpy
import shlex
import sys
import traceback
from pathlib import Path

import pandas as pd
import pytest

import tune
from normlab.reports import plot
from normlab.sweeps import failures, trainers, worker
from normlab.sweeps.queue import parse_queue

SCRIPT = """
import errno, math, os, random, sys
from dataclasses import dataclass
from typing import Literal
import normlab

@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    method: str = "old"
    lr: float = 0.003
    beta: float = 0.9997
    drop: float = 0.0
    act: Literal["relu", "silu", "tanh"] = "silu"
    layers: int = 1
    split: str = ""
    width: int = 1

    def __post_init__(self):
        super().__post_init__()
        normlab.require(self.layers != 3, "three layers do not fit")
        normlab.require(self.drop <= 0.9, "--drop is at most 0.9")

def train(settings, run):
    if settings.layers == 5 or os.path.exists("broken"):
        raise ValueError("it broke")
    if settings.layers == 7 and os.path.exists("full"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    best, least = {"old": (0.003, 400), "new": (0.01, 200)}[settings.method]
    excess = math.log(settings.lr / best) ** 2 + math.log((1 - settings.beta) / 3e-4) ** 2 / 4
    excess += abs(settings.drop) + 0.5 * (settings.act != "silu") + random.gauss(0, 0.02)
    T = round(least * settings.width * math.exp(excess))
    for step in run.steps():
        run.log(loss=math.nan if settings.lr > 0.03 else T / (1 + step))
        if step == 1:
            break
    run.outcome.update(T=T if T < settings.steps else None, acc=100 / T, lr=5 - 100 * settings.lr)
    if settings.method == "new":
        run.outcome["bonus"] = 1

@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(Settings, argv), train)

if __name__ == "__main__":
    sys.exit(main())
"""


class Tuner:
    """Runs tune.py on a queue, and lists the lines that it has trained."""

    def __init__(self):
        self.trained = []
        self.figures = {}

    def __call__(self, text, flags=""):
        Path("race.txt").write_text(text)
        self.trained.clear()
        return tune.main(shlex.split(f"race.txt --log_dir logs --seeds 2 {flags}"))

    @property
    def table(self):
        table = pd.read_csv("logs/reports/tune.csv")
        return table.assign(note=table["note"].astype(object).fillna(""))

    def train(self, lines, _jobs, _gpus, _progress, after_each_run):
        worst = 0
        for job in parse_queue("\n".join(lines), Path("queue"), None)[0]:
            self.trained.append(job)
            output = io.StringIO()
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                try:
                    status = runpy.run_path(str(job.script))["main"](job.args)
                except Exception:
                    status = 1
                    traceback.print_exc()
            failures.note(job, status, output.getvalue())
            after_each_run(job)
            worst = max(worst, min(status, 1))
        return worst


@pytest.fixture
def tuner(monkeypatch):
    """Scripts are asked and trained in this process, and figures are not rendered, to save time."""
    for name in ("mine.py", "other.py"):
        Path(name).write_text(SCRIPT)

    def ask(script, lines):
        kind, today = trainers.settings_class(script, lines[0])
        return [trainers._job(script, kind, today, args) for args in lines]

    def save(figure, path):
        tuner.figures[path.stem] = figure
        path.touch()

    tuner = Tuner()
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(trainers, "_ask", ask)
    monkeypatch.setattr(worker, "train", tuner.train)
    monkeypatch.setattr(plot, "save", save)
    return tuner
