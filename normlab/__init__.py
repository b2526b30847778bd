"""Two experiments on training under norm constraints.

The names in `__all__` are public, as are each script's flags and `main`. Every module under this
one is private, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from normlab.support import sources

sources.watch()  # so that a run records its code as it was loaded, and what it has read

if TYPE_CHECKING:
    from normlab.adam import step_share, watch_eps
    from normlab.clamp.model import MLP, make_task
    from normlab.clamp.settings import ClampSettings
    from normlab.clamp.transformer import Transformer
    from normlab.kernels.wrapper import fast
    from normlab.ngpt.model import NGPT
    from normlab.ngpt.settings import NGPTSettings
    from normlab.reports.paired import compare
    from normlab.reports.reader import read_logs, read_runs
    from normlab.runs.execute import execute
    from normlab.runs.run import Run
    from normlab.runs.settings import RunSettings
    from normlab.support.cli import command, parse_flags, require
    from normlab.weights import load_weights

# Imported when first used, so that the worker and the reports start without torch.
_MODULES = {
    "RunSettings": "runs.settings",
    "Run": "runs.run",
    "execute": "runs.execute",
    "MLP": "clamp.model",
    "Transformer": "clamp.transformer",
    "make_task": "clamp.model",
    "ClampSettings": "clamp.settings",
    "command": "support.cli",
    "parse_flags": "support.cli",
    "require": "support.cli",
    "step_share": "adam",
    "watch_eps": "adam",
    "fast": "kernels.wrapper",
    "NGPT": "ngpt.model",
    "NGPTSettings": "ngpt.settings",
    "load_weights": "weights",
    "read_logs": "reports.reader",
    "compare": "reports.paired",
    "read_runs": "reports.reader",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'normlab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"normlab.{_MODULES[name]}"), name)
