"""Two experiments on training under norm constraints.

The names in `__all__` are public, as are each script's flags and `main`. Every module under this
one is private, and may change in any release.
"""

import ast
import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normlab.support import exiting, sources  # the first registers what must run last at exit

if TYPE_CHECKING:  # each is imported when first used, so that the worker starts without torch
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
    from normlab.runs.flags import parse_flags
    from normlab.runs.run import Run
    from normlab.runs.settings import RunSettings
    from normlab.support.cli import command, require
    from normlab.weights import load_weights

# The block above is the one list of the public names.
_statements = ast.parse(Path(__file__).read_bytes()).body
_block: Any = next(one for one in _statements if isinstance(one, ast.If))
_MODULES = {alias.name: line.module for line in _block.body for alias in line.names}
__all__ = list(_MODULES)

# PyTorch's threads wait for each other by spinning, for milliseconds unless told otherwise. On busy
# cores that keeps the awaited one from running. OpenMP reads this once, as PyTorch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

sources.watch()  # so that a run records its code as it was loaded, and what it has read


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'normlab' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
