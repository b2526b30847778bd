"""Whatever a loop keeps, and however it is stopped, it ends with the log of an unbroken run."""

import json
import os
import random
import runpy
import signal
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from conftest import stop_at, train_until

from normlab.runs import files

SCRIPT = """
import copy, time, collections, numpy as np, torch, normlab
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

def endless(loader):
    while True:
        yield from loader

def train(settings, run):
    net = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.1), nn.Tanh(), nn.Linear(6, 1))
    adam = torch.optim.Adam(net.parameters(), 0.02)
    parts, period = dict(net=net, adam=adam), 1
{setup}
    for step in run.steps(**parts):
        x = torch.randn(8, 4)
{before}
        error = (net(x) - x.prod(1, keepdim=True)).square().mean()
        error.backward()
        if step % period == period - 1:
            adam.step()
            adam.zero_grad()
{after}
        run.log(loss=error)

@normlab.command
def main(argv=None):
    return normlab.execute(normlab.parse_flags(normlab.RunSettings, argv), train)
"""


class Habit(NamedTuple):
    is_named: bool  # all of its state
    setup: str = ""
    before: str = ""
    after: str = ""


HABITS = {
    "plain": Habit(True),
    "accumulates": Habit(True, "period = 7"),
    "holds a group": Habit(
        True, "group = adam.param_groups[0]", "group['eps'] = 1e-8 if step < 25 else 0.1"
    ),
    "averages in a list": Habit(
        True,
        "twin = copy.deepcopy(net).requires_grad_(False)\nparts['means'] = [*twin.parameters()]",
        after="for mean, w in zip(parts['means'], net.parameters()): mean.lerp_(w.data, 0.2)\n"
        "run.log(twin=twin(x).sum())",
    ),
    "has NumPy milestones": Habit(
        True,
        "parts['drops'] = lr_scheduler.MultiStepLR(adam, np.array([12, 26]))",
        after="parts['drops'].step()",
    ),
    "unfreezes": Habit(
        True, "net[0].requires_grad_(False)", "if step == 3: net[0].requires_grad_(True)"
    ),
    "ends its dropout": Habit(True, before="if step == 3: net.eval()"),
    "keeps the best weights": Habit(
        True,
        "parts['best'] = best = {'loss': 9.0, 'weights': net.state_dict()}",
        after="if error < best['loss']:\n"
        "    best.update(loss=error.item(), weights=copy.deepcopy(net.state_dict()))\n"
        "run.log(best=best['weights']['0.bias'].sum())",
    ),
    "looks ahead in its data": Habit(
        True,
        "data = torch.randn(40, 4)\nparts['ahead'] = ahead = {'x': data[:8]}",
        "x, ahead['x'] = x + ahead['x'], data[step % 5 * 8 :][:8]",
    ),
    "holds what is nested": Habit(
        True,
        "counts, seen = np.zeros(3), collections.Counter()\nparts['held'] = {'in': [counts, seen]}",
        after="counts[step % 3] += 1\nseen[np.int64(step % 2)] += 1\n"
        "run.log(count=counts[0] + seen[1])",
    ),
    "has a wider state": Habit(
        True,
        "wide = lambda: adam.state[net[3].bias]",
        after="if wide():\n"
        "    wide()['sum'] = wide().get('sum', 0) + error.detach().double() / 3\n"
        "    run.log(rest=wide()['sum'] - wide()['sum'].float())",
    ),
    "adds in place": Habit(
        True, "parts['total'] = total = torch.zeros(())", after="total += step\nrun.log(sum=total)"
    ),
    "hands a part through a filter": Habit(
        True,
        "parts['slow'] = slow = {}\nfiltered = lambda kept, loss: kept.update(last=loss) or kept",
        after="run.log(last=slow.get('last'))\nslow = filtered(slow, error.item())",
    ),
    "times itself": Habit(
        True,
        "t0 = time.time()",
        after="t1 = time.time()\ndt, t0 = t1 - t0, t1\nrun.outcome['seconds'] = dt",
    ),
    "has a stateful loader": Habit(
        True,
        "from torchdata.stateful_dataloader import StatefulDataLoader\n"
        "parts['loader'] = StatefulDataLoader(torch.randn(72, 4), 8, shuffle=True,\n"
        "    generator=torch.Generator().manual_seed(settings.seed))\n"
        "stream = endless(parts['loader'])",
        "x = x + next(stream)",
    ),
    "has one that draws from the global generator": Habit(
        True,
        "from torchdata.stateful_dataloader import StatefulDataLoader\n"
        "parts['other'] = other = StatefulDataLoader(torch.randn(72, 4), 8, shuffle=True)\n"
        "batches_of = iter(())",
        "if (drawn := next(batches_of, None)) is None:\n"
        "    batches_of = iter(other)\n"
        "    drawn = next(batches_of)\n"
        "x = x + drawn",
    ),
    "names nothing": Habit(False, "del parts['net'], parts['adam']"),
    "stops early": Habit(
        False,
        "least, waited = 9.0, 0",
        after="least, waited = min(least, error.item()), waited + (error >= least)\n"
        "if waited == 27 and step > 25: break",
    ),
    "rebinds a part": Habit(
        False,
        "parts['smooth'] = smooth = torch.zeros(())",
        after="smooth = 0.9 * smooth + error.detach()\nrun.log(smooth=smooth)",
    ),
    "averages unnamed": Habit(
        False,
        "average = swa_utils.AveragedModel(net)",
        after="average.update_parameters(net)\nrun.log(average=average(x).sum())",
    ),
    "schedules late": Habit(
        False,
        "late = None",
        after="if late: late.step()\nif step == 2: late = lr_scheduler.StepLR(adam, 24)",
    ),
    "adds a group": Habit(
        False, before="if step == 2: adam.add_param_group({'params': [torch.ones(1)]})"
    ),
    "shuffles": Habit(
        False,
        "batches = endless(DataLoader(torch.randn(72, 4), 8, shuffle=True))",
        "x = x + next(batches)",
    ),
    "scores an unnamed average at the end": Habit(
        False,
        "mean = swa_utils.AveragedModel(net)",
        after="mean.update_parameters(net)\nif step == 31: run.log(mean=mean(x).sum())",
    ),
    "has an object that stops it": Habit(
        False,
        "stopper = type('Stopper', (), {})()\nstopper.waited = 0",
        after="stopper.waited += 1\nif stopper.waited == 29: break",
    ),
    "counts unnamed": Habit(
        False, "calls = []", after="calls.append(step)\nrun.outcome['calls'] = len(calls)"
    ),
    "looks back": Habit(
        False, "past = {}", after="past[step] = error.item()\nrun.log(past=past[step // 2])"
    ),
}


pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|lr_scheduler.step)")


def main_with(names):
    habits = [HABITS[name] for name in names]
    pieces = {
        field: textwrap.indent("\n".join(getattr(habit, field) for habit in habits), " " * depth)
        for field, depth in (("setup", 4), ("before", 8), ("after", 8))
    }
    Path("loop.py").write_text(SCRIPT.format(**pieces))
    return runpy.run_path("loop.py")["main"]


def kill_at(step, main, flags):
    if not (pid := os.fork()):
        try:
            train_until(step, lambda: signal.raise_signal(signal.SIGKILL), main, flags)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def ending(folder):
    (log,) = Path(folder).glob("*.csv")
    outcome = json.loads(log.with_suffix(".json").read_text())["outcome"]
    return log.read_text(), outcome | {"seconds": None}


def assert_ends_unbroken(names, stops, capsys):
    main = main_with(names)
    assert main(["--steps", "32", "--log_dir", "unbroken"]) == 0
    for stop, step in stops:
        folder = f"{stop.__name__}_{step}"
        flags = f"--steps 32 --log_dir {folder}"
        stop(step, main, flags)
        said_before = capsys.readouterr().out
        if (status := main(flags.split())) == files.TRY_AGAIN:
            status = main(flags.split())
        assert status == 0 and ending(folder) == ending("unbroken")
        said = capsys.readouterr().out
        if all(HABITS[name].is_named for name in names):
            assert f"going on from step {step - 1}" in said and "note" not in said_before + said
        else:
            assert "starting again" in said and len(list(Path(folder, "old").glob("*.csv"))) == 1


@pytest.mark.parametrize("name", HABITS)
def test_each_habit(name, capsys):
    stops = [(stop_at, 6), (stop_at, 14), (kill_at, 5), (kill_at, 9)]
    assert_ends_unbroken([name], stops, capsys)


@pytest.mark.parametrize("seed", range(12))
def test_habits_drawn_at_random(seed, capsys):
    rng = random.Random(seed)
    named = [name for name, habit in HABITS.items() if habit.is_named]
    names = rng.sample(named, 4) + rng.sample(sorted(HABITS.keys() - set(named)), seed % 2)
    # A loader that is stopped at the very end of an epoch would go on by luck.
    step = rng.choice([step for step in range(5, 25) if step % 9 != 1])
    assert_ends_unbroken(names, [(rng.choice([stop_at, kill_at]), step)], capsys)
