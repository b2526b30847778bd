"""Hand a user's functions, such as an extra loss, to one of our trainers, and check their results.

Each function is a part of the trainer that the user replaces. These are not a checkpoint's parts.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normlab.adam import has_step_share, step_share
from normlab.runs.execute import execute_with
from normlab.runs.resume.randomness import random_state, set_random_state
from normlab.runs.run import Run
from normlab.runs.settings import Settings
from normlab.support.cli import UserError, require

Part = Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class Parts:
    """What a user's script has brought; see docs/own.md."""

    task: Part = None
    model: Part = None
    optimizer: Part = None
    extra_loss: Part = None
    measure: Part = None


def execute_with_parts(
    settings: Any,
    loop: Callable[[Any, Run, Parts], str],
    own: Parts,
    checks: Mapping[str, Callable[[Any, Any], None]],
) -> int:
    """Train `loop` with the user's functions, and return an exit status.

    Each of `checks` is given the settings, and what the function of its name has returned.
    """
    parts = {name: part for name, part in vars(own).items() if part is not None}
    for name, part in parts.items():
        is_function = callable(part) and not isinstance(part, nn.Module)
        require(is_function, f"`{name}` must be a function; see docs/own.md")
        for flag in settings.replaced_flags.get(name, []):
            refuse_ignored(settings, flag, name)

    def train(settings: Settings, run: Run) -> str:
        all_checks = {"extra_loss": _check_loss, **checks}
        ready = {}
        for name, part in parts.items():
            ready[name] = _ready(part, all_checks.get(name), settings, run)
        return loop(settings, run, Parts(**ready))

    return execute_with(settings, train, [loop, *parts.values()], parts.keys())


def _ready(part: Any, check: Part, settings: Settings, run: Run) -> Callable[..., Any]:
    """Wrap a part so that it gets the step, if it has a parameter `step`, and is checked."""
    try:
        parameters = dict(inspect.signature(part).parameters)
    except ValueError:  # one of torch's own, such as torch.sub
        parameters = {}

    place = list(parameters).index("step") if "step" in parameters else 0

    @functools.wraps(part)
    def call(*arguments: Any) -> Any:
        if "step" not in parameters:
            result = part(*arguments)
        elif parameters["step"].kind is inspect.Parameter.KEYWORD_ONLY or place > len(arguments):
            result = part(*arguments, step=run.step)
        else:
            result = part(*arguments[:place], run.step, *arguments[place:])
        if check:
            check(settings, result)
        return result

    return call


def _check_loss(_: Settings, loss: object) -> None:
    """A number that was taken out of its tensor would be logged, but never trained on."""
    if not (isinstance(loss, Tensor) and loss.ndim == 0 and (loss.requires_grad or loss == 0)):
        raise UserError("`extra_loss` must return a tensor of one number, with its gradient")


def refuse_ignored(settings: Settings, flag: str, part: str) -> None:
    """A flag that the user's part makes meaningless would put a false word in the tag."""
    is_default = getattr(settings, flag) == settings.__dataclass_fields__[flag].default
    require(is_default, f"--{flag} has no effect with your own {part}")


def adam_eps(optimizer: Any) -> set[float]:
    """The eps of each of the optimiser's groups that has one. Muon's eps is another thing."""
    require(
        isinstance(optimizer, torch.optim.Optimizer),
        "`optimizer` must return one torch optimiser; for several, write a loop of your own "
        "with normlab.execute, as docs/own.md shows",
    )
    groups = [group for group in optimizer.param_groups if "ns_steps" not in group]
    return {group["eps"] for group in groups if isinstance(group.get("eps"), float)}


def logged_step_share(optimizer: torch.optim.Optimizer) -> float | None:
    """The step share, or None before the first step and for an optimiser that has none."""
    share = step_share(optimizer) if has_step_share(optimizer) else math.nan
    return None if math.isnan(share) else share


def joined(row: Mapping[str, Any], own_values: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer's row, with what the user's `measure` has returned."""
    require(isinstance(own_values, Mapping), "`measure` must return a dict of numbers")
    for name in own_values:
        is_new = name not in row and name != "step"
        require(is_new, f"`measure` gives `{name}`, which the trainer logs already")
    return {**row, **own_values}


@contextlib.contextmanager
def scoring(model: nn.Module, device: str) -> Iterator[None]:
    """Score without gradients or dropout, and leave batch norms and random numbers alone."""
    modes = {part: part.training for part in model.modules()}
    before = random_state(device)
    model.eval()
    with torch.no_grad():
        yield
    set_random_state(device, before)
    for part, is_training in modes.items():
        part.training = is_training
