"""Copy the state of all a loop's parts for a checkpoint, and put it back.

A part is what the user gives to `run.steps`: a model, an optimiser, a list, an object of theirs.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normlab.runs.resume.belongings import with_belongings
from normlab.runs.resume.randomness import random_state, set_random_state
from normlab.runs.resume.saved import SavedObjects
from normlab.runs.resume.state import (
    State,
    is_saved_by_attributes,
    load,
    members_of,
    savable_attributes,
    state_of,
)
from normlab.runs.tensors import packed, unpacked
from normlab.support.cli import UserError

OUTCOME = "run.outcome"


class LoopParts:
    """The parts that `Run.steps` is given, what belongs to them, and the run's outcome."""

    def __init__(
        self, named: Mapping[str, Any], outcome: Callable[[], dict[str, Any]], device: str
    ) -> None:
        """`outcome` gives `run.outcome`, which the loop may replace with another dict."""
        self._given = with_belongings(named)
        self._outcome = outcome
        self._device = device
        self._members_at_first = dict(self._members())
        self.states()  # so that a part that cannot be saved is refused before any work

    @property
    def _parts(self) -> dict[str, Any]:
        return self._given | {OUTCOME: self._outcome()}

    def states(self, each_tensor: Callable[[Tensor], Tensor] = lambda same: same) -> State:
        """Each part's state by its name, in a form that a checkpoint can hold."""
        states = {}
        for name, part in self._parts.items():
            try:
                states[name] = packed(state_of(part), each_tensor)
            except TypeError as error:
                raise UserError(
                    f"a checkpoint cannot hold {error}, as in `{name}`; a part is a tensor, list, "
                    "dict or deque of numbers, text and tensors, a random generator, an object of "
                    "your own class, or anything with a `state_dict`. Give each object by itself, "
                    "and not in a list or dict"
                ) from None
        return states

    def capture(self) -> State:
        """A copy of all that is saved, on the CPU, which later steps leave alone."""
        on_device: list[bool] = []  # for each tensor, in the order in which `restore` meets them

        def copied(tensor: Tensor) -> Tensor:
            on_device.append(tensor.device.type != "cpu")
            return tensor.detach().to("cpu", copy=True)

        states = self.states(copied)
        gradients = {name: (w.requires_grad, w.grad) for name, w in self._weights().items()}
        return {
            "memo": states.pop(OUTCOME),  # as the format names the outcome
            "parts": states,
            "gradients": packed(gradients, copied),
            "on_device": on_device,
            "training": {name: module.training for name, module in self._modules().items()},
            "kept": list(self._unreplaced_members()),
            "random": packed(random_state(self._device), Tensor.cpu),
        }

    def restore(self, state: State) -> None:
        """Put back what `capture` returned."""
        on_device = iter(state["on_device"])

        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(self._device if next(on_device, False) else "cpu", copy=True)

        saved = unpacked(state["parts"] | {OUTCOME: state["memo"]}, placed)
        unreplaced = set(state["kept"])
        # Random generators go last, since a loader draws from them as it takes up its state.
        names = sorted(self._parts, key=lambda name: isinstance(self._parts[name], torch.Generator))
        for name in names:
            is_a_belonging = not name.isidentifier()
            if is_a_belonging and name not in saved:  # an earlier release did not save it
                continue
            load(self._parts[name], saved[name], f"/{name}", unreplaced)
            state_of(self._parts[name])  # a loader takes up its state only when it is next asked

        weights = self._weights()
        for name, (is_trained, gradient) in unpacked(state["gradients"], placed).items():
            weights[name].requires_grad_(is_trained)
            weights[name].grad = gradient
        modules = self._modules()
        for name, is_training in state["training"].items():
            modules[name].training = is_training
        if "random" in state:
            set_random_state(self._device, unpacked(state["random"], Tensor.cpu))

    def saved_objects(self) -> SavedObjects:
        return SavedObjects(self._parts, self._modules(), self._unreplaced_members())

    def _members(self) -> Iterator[tuple[str, Any]]:
        for name, part in self._parts.items():
            content = savable_attributes(part) if is_saved_by_attributes(part) else part
            yield from members_of(content, f"/{name}")

    def _unreplaced_members(self) -> dict[str, Any]:
        """The members that the loop has not replaced. A resume fills these in place."""
        at_first = self._members_at_first
        return {place: one for place, one in self._members() if at_first.get(place) is one}

    def _modules(self) -> dict[str, nn.Module]:
        modules: dict[str, nn.Module] = {}
        for name, part in self._parts.items():
            if isinstance(part, nn.Module):
                modules.update(part.named_modules(prefix=name))
        return modules

    def _weights(self) -> dict[str, Tensor]:
        """Every tensor that may have a gradient, which a `state_dict` leaves out."""
        weights = {}
        for place, member in self._members():
            if isinstance(member, Tensor) and not place.startswith(f"/{OUTCOME}/"):
                weights[place] = member
        for name, module in self._modules().items():
            weights.update(module.named_parameters(name, recurse=False))
        return {name: weight for name, weight in weights.items() if weight.is_leaf}
