"""The step share, against the steps that torch really takes, and the alarm."""

import ast
import math
import warnings

import pandas as pd
import pytest
import torch
from conftest import ROOT, TINY
from torch import nn

import clamp_gen
from normlab import adam, read_logs, step_share, watch_eps
from normlab.studies.clamp import one_run_alarms


def last_step(kind, options, dtype, eps_scale):
    """Five steps on fixed gradients. Only the last has its eps scaled, and none has decay."""
    generator = torch.Generator().manual_seed(0)
    weights = [nn.Parameter(torch.zeros(size, dtype=dtype)) for size in (50, 7, 3)]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.3, "eps": 1e-3}]
    optimizer = kind(groups, lr=0.1, eps=1e-2, weight_decay=0, **options)
    for step in range(5):
        for weight in weights:
            noise = torch.randn(weight.shape, generator=generator, dtype=dtype)
            weight.grad = noise * torch.logspace(-3, -1, len(weight)).to(dtype) / (1 + 9 * step)
            weight.grad[0] = 0  # v is 0 here
            weight.data.zero_()
        if step == 4:
            weights[2].grad = None
            for group in optimizer.param_groups:
                group["eps"] *= eps_scale
        optimizer.step()
    return optimizer, torch.cat(weights).detach().nan_to_num().abs().double().norm().item()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"amsgrad": True, "betas": (0.5, 0.1)}, torch.float32),
        ({"fused": True}, torch.float32),
        ({"foreach": True, "maximize": True}, torch.float64),
        ({}, torch.bfloat16),
        ({}, torch.complex64),
    ],
)
def test_the_share_is_that_of_torchs_own_steps(kind, options, dtype):
    optimizer, taken = last_step(kind, options, dtype, eps_scale=1)
    _, wanted = last_step(kind, options, dtype, eps_scale=1e-20)
    tolerance = 0.02 if dtype == torch.bfloat16 else 1e-4
    assert step_share(optimizer) == pytest.approx(taken / wanted, rel=tolerance)
    assert 0.05 < taken / wanted < 0.95


def test_a_gradient_as_large_as_eps_leaves_half_the_step():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.AdamW([weight], weight_decay=5)
    assert math.isnan(step_share(optimizer))
    weight.grad = torch.tensor([1e-8, -1e-8, 0])
    optimizer.step()
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 0
    assert step_share(optimizer) == pytest.approx(0.5)
    with pytest.raises(TypeError, match="SGD"):
        watch_eps(torch.optim.SGD([weight]))


@pytest.mark.parametrize(
    ("gradients", "warns_at"),
    [([1e-9] * 60, 30), ([1.0] * 60, None), ([1e-9] * 25 + [1.0] * 35, None)],
    ids=["stalled", "healthy", "a dip"],
)
def test_the_alarm_warns_once_and_changes_no_update(gradients, warns_at):
    watched, alone = (nn.Parameter(torch.zeros(2)) for _ in range(2))
    optimizers = [torch.optim.Adam([weight]) for weight in (watched, alone)]
    watch_eps(optimizers[0], every=10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for gradient in gradients:
            for weight, optimizer in zip((watched, alone), optimizers, strict=True):
                weight.grad = torch.full((2,), gradient)
                optimizer.step()
    assert watched.equal(alone) and len(caught) == bool(warns_at)
    if warns_at:
        assert all(word in str(caught[0].message) for word in ("1e-08", "after 30 ", "0.091"))
        assert caught[0].filename == __file__


def test_each_optimiser_is_warned_of_once_however_often_it_is_watched():
    def stall(optimizer):
        for _ in range(9):
            handle = watch_eps(optimizer, every=1)
            optimizer.step()
        return handle

    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.full((2,), 1e-9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")  # Python's own, which shows each message once
        stall(torch.optim.Adam([weight]))
        handle = stall(second := torch.optim.Adam([weight]))
        assert len(caught) == 2
        handle.remove()
        stall(second)
    assert len(caught) == 3


def test_a_log_replays_the_alarm_at_the_step_where_it_warns(monkeypatch):
    make = clamp_gen._make_optimizer

    def watched(*args):
        watch_eps(optimizer := make(*args))
        return optimizer

    monkeypatch.setattr(clamp_gen, "_make_optimizer", watched)
    with pytest.warns(UserWarning) as caught:
        clamp_gen.main(f"{TINY} --clamp total --norm 40 --eps 10 --steps 400".split())
    rows = read_logs()
    assert f"after {one_run_alarms.alarm_step(rows):.0f} of them" in str(caught[0].message)
    assert (one_run_alarms.LOW_SHARE, one_run_alarms.LOW_CHECKS) == (
        adam.LOW_SHARE,
        adam.LOW_CHECKS,
    )
    assert math.isnan(rows["step_share"][0]) and list(rows).index("step_share") == 16


@pytest.mark.parametrize(
    ("losses", "accuracy", "expected"),
    [
        ([1, 1e-4, 0.02], 1, (True, False)),
        ([1, 0, 2], 0.5, (True, True)),
        ([1, 0, 1e-6], 1, (False, False)),
        ([0.01, 2, 2], 0.5, (False, False)),
    ],
)
def test_spikes_by_hand(losses, accuracy, expected):
    assert (
        one_run_alarms.spikes(pd.DataFrame({"train_loss": losses, "train_acc": accuracy}))
        == expected
    )


def test_the_file_can_be_copied():
    nodes = ast.walk(ast.parse((ROOT / "normlab/adam.py").read_text()))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {
        (getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports
    }
    assert names == {"inspect", "math", "warnings", "weakref", "typing", "torch"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.NAdam, {}),
        (torch.optim.NAdam, {"maximize": True, "momentum_decay": 0.5}),
        (torch.optim.RAdam, {}),
        (torch.optim.RMSprop, {}),
        (torch.optim.RMSprop, {"centered": True}),
        (torch.optim.RMSprop, {"momentum": 0.9}),
        (torch.optim.Adagrad, {"lr_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("steps", [3, 300])
def test_other_optimisers_have_the_share_of_their_own_moves(kind, options, steps):
    def last_move(eps):
        generator, weight = torch.Generator().manual_seed(0), nn.Parameter(torch.zeros(60))
        optimizer = kind([weight], lr=0.1, eps=eps, **options)
        for _ in range(steps):
            weight.data.zero_()
            weight.grad = torch.randn(60, generator=generator) * torch.logspace(-4, -1, 60)
            optimizer.step()
        return optimizer, weight.norm().item()

    (optimizer, taken), (_, wanted) = last_move(1e-2), last_move(1e-20)
    # Momentum holds earlier steps, whose share is taken to be today's: rough at first.
    tolerance = {3: 0.3, 300: 0.1}[steps] if "momentum" in options else 1e-4
    assert step_share(optimizer) == pytest.approx(taken / wanted, rel=tolerance)
    optimizer.zero_grad()
    assert step_share(optimizer) == pytest.approx(taken / wanted, rel=0.3)


def test_float16_entries_whose_v_has_rounded_to_0_count():
    weight = nn.Parameter(torch.zeros(100, dtype=torch.float16))
    optimizer = torch.optim.Adam([weight], eps=1e-4)
    weight.grad = torch.tensor([1e-5] * 99 + [2e-2], dtype=torch.float16)
    optimizer.step()
    assert step_share(optimizer) == pytest.approx(0.135, abs=0.01)


class Subclass(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    """As accelerate's is: it has no hooks or state of its own."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.step()


@pytest.mark.parametrize("form", ["subclass", "wrapped", "scheduled", "compiled"])
def test_the_alarm_counts_each_step_once_and_points_at_the_users_line(form):
    weight, graphs = nn.Parameter(torch.zeros(2)), []
    weight.grad = torch.full((2,), 1e-9)
    optimizer = torch.optim.Adam([weight])  # the first of its class gives that class its hooks
    optimizer = {"subclass": Subclass([weight]), "wrapped": Wrapper(optimizer)}.get(form, optimizer)
    if form == "scheduled":
        torch.optim.lr_scheduler.StepLR(optimizer, 100)
    watch_eps(optimizer, every=2)

    def step():
        optimizer.step()

    if form == "compiled":
        step = torch.compile(step, backend=lambda graph, _: graphs.append(graph.code) or graph)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            step()
        assert not [one for one in caught if "shrinking" in str(one.message)]
        step()
    (warning,) = [one for one in caught if "shrinking" in str(one.message)]
    assert warning.filename == __file__ and "slower or faster" in str(warning.message)
    assert not any("masked_fill" in code for code in graphs)
