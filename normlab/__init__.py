"""Two experiments on training under norm constraints.

The names in `__all__` are public, as are each script's flags and `main`. Every module under this
one is private, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from normlab.clamp.settings import ClampSettings
from normlab.ngpt.settings import NGPTSettings
from normlab.rows import read_logs

if TYPE_CHECKING:
    from normlab.clamp.model import MLP
    from normlab.ngpt.model import NGPT
    from normlab.ngpt.weights import load_weights

__all__ = ["MLP", "NGPT", "ClampSettings", "NGPTSettings", "load_weights", "read_logs"]

# Imported when first used, so that the worker and the reports start without torch.
_NEED_TORCH = {"MLP": "clamp.model", "NGPT": "ngpt.model", "load_weights": "ngpt.weights"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'normlab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"normlab.{_NEED_TORCH[name]}"), name)
