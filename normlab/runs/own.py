"""What both trainers need to take a user's own parts without logging a wrong number."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normlab.adam import is_adam, step_share
from normlab.runs.settings import Settings, Unchosen, calling_file
from normlab.support.cli import UserError, command_file, require, suggestion


def adopt(settings: Settings, **needing_autograd: object) -> None:
    """For a trainer's `train`: its caller becomes the settings' script, and so part of the tag.

    The keywords are the user's parts that the fast engine does not cover, or None.
    """
    kind = type(settings)
    own_names = vars(kind).get("__annotations__")
    require(
        "__dataclass_fields__" in vars(kind) or not own_names,
        f"{kind.__name__} needs @dataclass(frozen=True, kw_only=True) for its fields to be flags",
    )
    for field in fields(settings):
        is_nested = is_dataclass(value := getattr(settings, field.name)) or isinstance(value, dict)
        require(not is_nested, f"--{field.name} holds other settings; give each a flag of its own")
    # Several scripts may reach the trainer through one helper, so a running `main` comes first.
    path = Path(command_file.get() or calling_file(depth=2))
    require(path.name != kind.script, f"give your script another name than {kind.script}")
    vars(settings).update(script=path.name, script_path=path)
    for name, part in needing_autograd.items():
        if part is not None and settings.engine == "fast":
            require(
                isinstance(settings.engine, Unchosen),
                f"--engine fast does not cover {path.name}'s own {name}; leave the flag out",
            )
            vars(settings).update(engine=Unchosen("plain"))


def checked_parts(kind: Any, parts: Mapping[str, object]) -> Any:
    """As the named tuple `kind`."""
    for name, part in parts.items():
        require(name in kind._fields, f"`train` takes no `{name}`{suggestion(name, kind._fields)}")
        is_function = callable(part) and not isinstance(part, nn.Module)
        require(is_function or part is None, f"`{name}` must be a function; see docs/own.md")
    return kind(**parts)


def refuse_ignored(settings: Settings, flag: str, part: str) -> None:
    """A flag that the user's part makes meaningless would put a false word in the tag."""
    is_default = getattr(settings, flag) == settings.__dataclass_fields__[flag].default
    require(is_default, f"--{flag} has no effect with {settings.script}'s own {part}")


def logged_step_share(optimizer: torch.optim.Optimizer) -> float | None:
    """An empty cell before the first step, and for an optimiser that is not Adam."""
    return step_share(optimizer) if is_adam(optimizer) and any(optimizer.state.values()) else None


def joined(row: Mapping[str, Any], own_values: Mapping[str, Any]) -> dict[str, Any]:
    require(isinstance(own_values, Mapping), "`measure` must return a dict of numbers")
    for name in own_values:
        require(name not in row, f"`measure` gives `{name}`, which the trainer logs already")
    return {**row, **own_values}


@contextlib.contextmanager
def scoring(model: nn.Module) -> Iterator[None]:
    """Without gradients, dropout, or held-out data reaching a batch norm's statistics."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    with torch.no_grad():
        yield
    for part, is_training in modes.items():
        part.training = is_training


def checked_loss(loss: object) -> Tensor:
    """A number that was taken out of its tensor would be logged, but never trained on."""
    if isinstance(loss, Tensor) and loss.ndim == 0 and (loss.requires_grad or loss == 0):
        return loss
    raise UserError("`extra_loss` must return a tensor of one number, with its gradient")
