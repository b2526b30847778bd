"""Which objects a checkpoint would put back in place. The watch need not look inside those."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from normlab.runs.resume.objects import attributes_of
from normlab.runs.resume.state import is_saved_by_attributes, savable_attributes


class SavedObjects:
    """The saved objects at one moment, each with a name that is the same in every process."""

    def __init__(
        self, parts: dict[str, Any], modules: dict[str, nn.Module], unreplaced: dict[str, Any]
    ) -> None:
        """`modules` are those inside the models, and `state.py` explains `unreplaced`."""
        self.parts = parts | modules
        self.attributes: dict[str, set[str]] = {}  # by part, the names of those that are saved
        self._places: dict[Any, str] = {}  # by each object's `_identity`
        self._inside_parts: set[int] = set()
        self._iterators: set[int] = set()
        for name, part in self.parts.items():
            self._add(name, part)
            self._inside_parts.update(map(id, _held_beside_a_state_dict(part)))
            if isinstance(part, DataLoader):
                self._iterators.add(id(getattr(part, "_iterator", None)))
        for name, module in modules.items():
            self._add_module(name, module)
        for name, part in parts.items():
            if isinstance(part, Optimizer):
                self._add_optimizer(name, part)
            elif is_saved_by_attributes(part):
                self.attributes[name] = set(savable_attributes(part))
        for place, member in unreplaced.items():
            if not isinstance(member, tuple):  # which Python may share with unrelated variables
                self._add(place, member)

    def place_of(self, value: Any) -> str | None:
        """The name under which a checkpoint holds this very object, if it does."""
        return self._places.get(_identity(value))

    def may_hold(self, value: Any) -> bool:
        """Whether a part's `state_dict` may save the value. Only a resume can show if it does."""
        is_shared_by_python = type(value) in (bool, int, str, type(None))
        return id(value) in self._inside_parts and not is_shared_by_python

    def is_iterator_of_a_part(self, value: Any) -> bool:
        """A stateful loader saves the place of its iterator, and makes a new one from that."""
        return id(value) in self._iterators

    def _add(self, place: str, value: Any) -> None:
        self._places.setdefault(_identity(value), place)

    def _add_module(self, name: str, module: nn.Module) -> None:
        self.attributes[name] = {"training"}
        for place, weight in module.named_parameters(name, recurse=False):
            self._add(place, weight)
        for key, buffer in module.named_buffers(recurse=False):
            if key not in module._non_persistent_buffers_set:
                self._add(f"{name}.{key}", buffer)

    def _add_optimizer(self, name: str, optimizer: Optimizer) -> None:
        self._add(f"{name}.state", optimizer.state)
        for number, group in enumerate(optimizer.param_groups):
            self._add(f"{name}.param_groups[{number}]", group)


def _held_beside_a_state_dict(part: Any) -> Iterator[Any]:
    if hasattr(type(part), "state_dict"):
        for attribute in attributes_of(part).values():
            yield attribute
            if type(attribute) is list:
                yield from attribute


def _identity(value: Any) -> Any:
    """Like `id`, but the same for a tensor and its `detach()`, or a model and `fast(model)`."""
    if issubclass(type(value), nn.Module):
        return id(vars(value))
    if type(value) in (Tensor, nn.Parameter):
        with contextlib.suppress(RuntimeError):  # a sparse tensor has no one address
            if value.data_ptr():
                return value.device, value.data_ptr(), value.shape, value.stride()
    return id(value)
