"""Do the kernels still compute what this model would? Asked at every call, so it must be quick."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

_METHODS = ("forward", "embed", "logits", "scaled", "of")  # those that the kernels copy
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(every_module, f"_global{name}") for name in _HOOKS]
_NO_PART_OF_THE_MATHS = ("training", "context")


def is_on_cpu(tensor: Any, dtype: torch.dtype) -> bool:
    """And of this dtype, and an ordinary tensor, whose memory the kernels can read."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.is_cpu and tensor.dtype is dtype and tensor.layout is torch.strided


def _is_torch_altered() -> bool:
    """By something that changes its operations, or has to see each one."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch.get_default_dtype() is not torch.float32
        or torch._C._is_torch_function_mode_enabled()  # as for another default device
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(_GLOBAL_HOOKS)
    )


class Blueprint:
    """How a module is built: its class, methods, options, shapes and parts."""

    def __init__(self, module: nn.Module) -> None:
        self.kind = kind = type(module)
        self.methods = {name: getattr(kind, name) for name in _METHODS if hasattr(kind, name)}
        attributes = {
            name: value
            for name, value in vars(module).items()
            if not name.startswith("_") and name not in _NO_PART_OF_THE_MATHS
        }
        # Numbers such as alpha and the temperature may change, since each call reads them.
        self.numbers = [name for name, value in attributes.items() if isinstance(value, float)]
        self.options = {
            name: value for name, value in attributes.items() if isinstance(value, int | None)
        }
        self.shapes = {name: getattr(w, "shape", None) for name, w in module._parameters.items()}
        self.parts = {
            name: Blueprint(part) for name, part in module._modules.items() if part is not None
        }

    def has_patched_method(self) -> bool:
        """One that was not written in its class."""
        for name, method in self.methods.items():
            owner = next(kind for kind in self.kind.__mro__ if name in vars(kind))
            home = getattr(method, "__globals__", {}).get("__name__")
            if home != owner.__module__:
                return True
            if owner is not nn.Module and method.__qualname__ != f"{owner.__qualname__}.{name}":
                return True
        return any(part.has_patched_method() for part in self.parts.values())

    def applies_to(self, model: nn.Module) -> bool:
        """It is built like this, has no hooks, and would now run in float32 on the CPU."""
        return not _is_torch_altered() and self._matches(model)

    def _matches(self, module: Any) -> bool:
        if type(module) is not self.kind:
            return False
        own = vars(module)
        if any(map(own.get, _HOOKS)) or not self.options.items() <= own.items():
            return False
        for name, method in self.methods.items():
            if name in own or getattr(self.kind, name) is not method:
                return False
        for name in self.numbers:
            if not isinstance(own.get(name), int | float):
                return False
        for name, shape in self.shapes.items():
            weight: Any = module._parameters.get(name, "removed")
            if shape is None:  # such as a bias that the layer lacks
                if weight is not None:
                    return False
            elif not is_on_cpu(weight, torch.float32) or weight.shape != shape:
                return False
        if self.kind is nn.ModuleList and list(module._modules) != list(self.parts):
            return False
        return all(part._matches(module._modules.get(name)) for name, part in self.parts.items())
