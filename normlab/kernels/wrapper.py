"""`fast(model)`: the kernels for any loop and any loss."""

import functools
import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from normlab.clamp.model import MLP
from normlab.clamp.settings import ClampSettings
from normlab.clamp.transformer import Transformer
from normlab.kernels.blueprint import Blueprint
from normlab.kernels.clamp.passes import ClampKernels
from normlab.kernels.ngpt.layers import NGPTKernels
from normlab.ngpt.archs import GPT, FullNGPT
from normlab.ngpt.model import NGPT
from normlab.ngpt.settings import NGPTSettings
from normlab.runs.provenance import code
from normlab.runs.provenance.observing import sources
from normlab.support.cli import UserError

Model = TypeVar("Model", bound=nn.Module)


def fast(model: Model) -> Model:
    """The same model, with the same parameters and attributes, whose work CPU kernels do.

    It is for an `NGPT` of any arch, and for the clamp's MLP and transformer. Any loss works, and
    any `edit`. It uses `torch.get_num_threads()` threads. At each call where the kernels do not
    apply, as on a GPU or with a hook or a swapped part, the plain model runs, on the CPU with a
    warning.
    """
    new_kernels: type[ClampKernels | NGPTKernels]
    if type(model) in (MLP, Transformer):
        new_kernels, definition = ClampKernels, ClampSettings.definition_files
    elif type(model) in (NGPT, FullNGPT, GPT):
        new_kernels, definition = NGPTKernels, NGPTSettings.definition_files
    else:
        return _plain(model, "it is not one of normlab's own classes")
    if not all(map(_is_unedited, definition)):
        return _plain(model, "its definition has been edited")
    try:
        kernels = new_kernels(model)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            blueprint = Blueprint(kernels.stock_model())
    except (AttributeError, LookupError, TypeError, ValueError, UserError):  # a swapped part
        return _plain(model, "a part of it has been swapped")
    if blueprint.has_patched_method():
        return _plain(model, "a method of it has been replaced")

    kind: type = type(model)
    wrapper: Model = object.__new__(_fast_class(kind))
    object.__setattr__(wrapper, "__dict__", vars(model))  # shared, so neither can fall behind
    object.__setattr__(wrapper, "_fast", (model, blueprint, kernels))
    return wrapper


def _plain(model: Model, reason: str) -> Model:
    warnings.warn(f"normlab.fast leaves this model to plain PyTorch, since {reason}", stacklevel=3)
    return model


def _is_unedited(name: str) -> bool:
    source = sources.as_loaded(code.ROOT / name)
    return source is not None and code.is_shipped(name, source)


class _Fast(nn.Module):
    __slots__ = ("_fast",)  # the one attribute that is not the model's
    _fast: tuple[nn.Module, Blueprint, Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model, blueprint, kernels = self._fast
        if blueprint.applies_to(model):
            return kernels.logits(torch.get_num_threads(), *args, **kwargs)
        if not torch.compiler.is_compiling() and next(model.parameters()).is_cpu:
            _plain(model, "it has a hook or a swapped part, or another dtype or mode than usual")
        if _Fast not in type(self).__bases__:  # a parametrization has given it a subclass
            return super().forward(*args, **kwargs)
        return type(model).forward(model, *args, **kwargs)  # its hooks are ours, and run already

    def _replicate_for_data_parallel(self) -> nn.Module:
        return self._fast[0]._replicate_for_data_parallel()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle is of the model, and not of the kernels' arrays."""
        return fast, (self._fast[0],)


@functools.cache
def _fast_class(kind: type) -> type:
    return type(f"Fast{kind.__name__}", (_Fast, kind), {})
