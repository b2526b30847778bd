"""Does any of the published ways to speed up grokking beat AdamW, when all are tuned alike?

    python examples/race.py --method muon --lr 0.01 --wd 2 --log_dir mine/race

The task, the transformer and the betas are the canonical run's. examples/race.txt has the rules and
the ranges, and docs/race.md the result.
"""

import itertools
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import normlab

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

GOAL, FLOOR, HOLD, LOG_EVERY = 0.99, 0.9, 100, 10
WARM_UP = 10  # steps
KNOBS = {"norm": "clamp", "scale": "sphere", "gain": "grokfast", "ratio": "muon"}
Method = Literal["adamw", "adamw_constant", "clamp", "sphere", "grokfast", "ortho", "muon"]


@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    """Train the canonical transformer by one method, until it has grokked and stayed so."""

    method: Method = "adamw"
    lr: float = 1e-3
    wd: float = 1.0
    eps: float = 1e-8
    decay: float | None = None
    """The step by which the rate has halved, after a warm-up. Unless given: a constant rate."""
    norm: float = 38.0
    """clamp: the L2 norm of all the weights. They start near 33.7."""
    scale: float = 10.0
    """sphere: the logits are this times a cosine."""
    gain: float = 2.0
    """grokfast: how much of the gradient's running mean is added to it."""
    ratio: float = 1.0
    """muon: Muon's rate over --lr, which is that of AdamW for the embeddings and the output."""
    op: Literal["add", "mul"] = "add"
    p: int = 113
    batch: int | None = None
    """How many training pairs a step draws. Unless given: all of them."""
    steps: int = 400
    """The budget, which includes the 100 steps that must follow T."""
    log_dir: Path = Path("logs/race")

    def __post_init__(self) -> None:
        super().__post_init__()
        for knob, method in KNOBS.items():
            is_unset = getattr(self, knob) == getattr(Settings, knob)
            normlab.require(is_unset or self.method == method, f"--{knob} is for --method {method}")
        normlab.require(self.method != "clamp" or self.wd == 0, "--method clamp needs --wd 0")
        normlab.require(self.batch is None or self.batch > 0, "--batch must be at least 1")
        if self.decay is not None:
            normlab.require(self.decay > 0, "--decay must be above 0")
            normlab.require(self.method != "adamw_constant", "adamw_constant takes no --decay")


class Sphere(normlab.Transformer):
    """The hidden state has length 1 throughout, and the logits are cosines (arXiv 2603.05228)."""

    def __init__(self, shape: normlab.ClampSettings, scale: float) -> None:
        super().__init__(shape)
        self.scale = scale

    def forward(self, pairs: Tensor) -> Tensor:
        # As in the plain model, attention reads a table: each number as a, each as b, and =.
        tokens, (first, second, last) = self.emb.weight, self.positions.weight
        table = torch.cat([tokens[:-1] + first, tokens[:-1] + second, tokens[-1:] + last])
        table = F.normalize(table)
        keys, values = (layer(table).unflatten(1, (4, -1)) for layer in (self.k, self.v))
        scores = (keys * self.q(table[-1]).view(4, -1)).sum(-1) / keys.shape[-1] ** 0.5
        a, b = pairs[:, 0], self.p + pairs[:, 1]
        seen = [scores.index_select(0, a), scores.index_select(0, b), scores[-1].expand(len(a), -1)]
        to_a, to_b, to_last = torch.stack(seen).softmax(0)[..., None]
        mixed = to_a * values.index_select(0, a) + to_b * values.index_select(0, b)
        h = unit(table[-1] + self.o((mixed + to_last * values[-1]).flatten(1)))
        h = unit(h + self.back(self.hidden(h).relu_()))
        return F.linear(h, self.scale * F.normalize(self.out.weight))


def unit(rows: Tensor) -> Tensor:
    """`F.normalize`, with a cheaper backward pass."""
    return rows * (rows * rows).sum(1, keepdim=True).clamp(min=1e-24).rsqrt()


@torch.no_grad()
def clamp(weights: list[Tensor], norm: float) -> None:
    factor = norm / torch.stack([weight.norm() for weight in weights]).norm()
    for weight in weights:
        weight.mul_(factor)


def amplify(gradient: Tensor, mean: Tensor, gain: float, is_first: bool) -> None:
    """Grokfast's EMA filter (arXiv 2405.20233). Its mean starts at the first gradient."""
    mean.lerp_(gradient, 1.0 if is_first else 0.02)
    gradient.add_(mean, alpha=gain)


def orthogonalize(gradient: Tensor, weight: Tensor) -> None:
    """Drop the part along the weight, and keep the length (arXiv 2501.04697)."""
    length = gradient.norm()
    gradient -= (gradient * weight).sum() / (weight.square().sum() + 1e-30) * weight
    gradient *= length / (gradient.norm() + 1e-30)


class SumsInFloat32(TorchFunctionMode):
    """Muon's bfloat16 products, rounded alike, but ten times quicker on a CPU that lacks them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.matmul, torch.addmm) and args[0].dtype == torch.bfloat16:
            return func(*(one.float() for one in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def make_optimizers(settings: Settings, model: nn.Module) -> dict[str, torch.optim.Optimizer]:
    weights = dict(model.named_parameters())
    optimizers: dict[str, torch.optim.Optimizer] = {}
    if settings.method == "muon":
        inner = [weights.pop(f"{name}.weight") for name in ("q", "k", "v", "o", "hidden", "back")]
        # With this adjustment, a ratio of 1 gives steps of about the size of AdamW's.
        optimizers["muon"] = torch.optim.Muon(
            inner, settings.ratio * settings.lr, settings.wd, adjust_lr_fn="match_rms_adamw"
        )
    optimizers["adamw"] = torch.optim.AdamW(
        weights.values(), settings.lr, (0.9, 0.98), settings.eps, settings.wd, fused=True
    )
    return optimizers


def share_of_rate(step: int, decay: float | None) -> float:
    """The schedule, which is the same for every method."""
    if decay is None:
        return 1.0
    return min(1, (step + 1) / WARM_UP) / (1 + (step / decay) ** 2)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """As with the canonical run's --exact_grad, the true class's gradient cannot round to 0."""
    margins = logits - logits.gather(1, labels[:, None])
    return F.cross_entropy(margins.scatter_(1, labels[:, None], 0.0), labels)


def judge(outcome: dict[str, Any], step: int, accuracy: float, budget: int) -> bool:
    """Take in one test accuracy, and say whether the run is over."""
    if accuracy >= GOAL and outcome["first_touch"] is None:
        outcome["first_touch"] = step
    if accuracy <= FLOOR:
        outcome.update(held_since=None, seconds_to_T=None)
    elif accuracy >= GOAL and outcome["held_since"] is None:
        outcome.update(held_since=step, seconds_to_T=outcome["cpu_seconds"])
    if outcome["held_since"] is None:
        return step + LOG_EVERY + HOLD > budget  # no later hold could end in time
    if step - outcome["held_since"] >= HOLD:
        outcome["T"] = outcome["held_since"]
    return outcome["T"] is not None


def train(settings: Settings, run: normlab.Run) -> None:
    torch.set_flush_denormal(True)  # large logits leave gradients so small that a CPU crawls
    canonical: dict[str, Any] = dict(model="transformer", d_emb=128, d_hid=512, init="width")
    canonical.update(train_frac=0.3, op=settings.op, p=settings.p)
    shape = normlab.ClampSettings(**canonical, seed=settings.seed, device=settings.device)
    train_set, test_set = normlab.make_task(shape)
    torch.manual_seed(settings.seed)
    if settings.method == "sphere":  # which has no kernels
        model: nn.Module = Sphere(shape, settings.scale).to(settings.device)
    else:
        model = normlab.fast(normlab.Transformer(shape).to(settings.device))
    weights: list[Any] = list(model.parameters())
    means = [torch.zeros_like(weight) for weight in weights]  # for grokfast
    optimizers = make_optimizers(settings, model)
    peak_rates = {name: one.defaults["lr"] for name, one in optimizers.items()}
    model(train_set.pairs).sum().backward()  # loads the kernels before the clock starts

    run.outcome.update(T=None, first_touch=None, held_since=None, seconds_to_T=None, cpu_seconds=0)
    steps = run.steps(model=model, means=means, **optimizers)
    for step in itertools.chain(steps, [settings.steps]):  # a last pass scores the last update
        started = time.process_time()
        if settings.method == "clamp":
            clamp(weights, settings.norm)
        pairs, labels = train_set.pairs, train_set.labels
        if settings.batch:
            drawn = torch.randperm(len(labels))[: settings.batch]
            pairs, labels = pairs[drawn], labels[drawn]
        loss = cross_entropy(model(pairs), labels)
        model.zero_grad()
        loss.backward()
        seconds = time.process_time() - started
        if step % LOG_EVERY == 0:
            with torch.no_grad():
                is_right = model(test_set.pairs).argmax(1) == test_set.labels
            accuracy = is_right.float().mean().item()
            run.log(train_loss=loss, test_acc=accuracy)
            if run.has_diverged or judge(run.outcome, step, accuracy, settings.steps):
                break

        started = time.process_time()  # scoring is not counted
        for weight, mean in zip(weights, means, strict=True):
            if settings.method == "grokfast":
                amplify(weight.grad, mean, settings.gain, is_first=step == 0)
            if settings.method == "ortho":
                orthogonalize(weight.grad, weight.detach())
        with SumsInFloat32():
            for name, optimizer in optimizers.items():
                rate = peak_rates[name] * share_of_rate(step, settings.decay)
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
        run.outcome["cpu_seconds"] += seconds + time.process_time() - started

    # Every run needs these for a mean, so one that never got there counts with all that it had.
    touch, seconds_to_T = run.outcome["first_touch"], run.outcome["seconds_to_T"]
    run.outcome["steps_to_touch"] = settings.steps if touch is None else touch
    run.outcome["seconds"] = run.outcome["cpu_seconds"] if seconds_to_T is None else seconds_to_T


@normlab.command
def main(argv: list[str] | None = None) -> int:
    return normlab.execute(normlab.parse_flags(Settings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
