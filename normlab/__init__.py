"""Two experiments on training under norm constraints.

The names in `__init__.pyi` are public, as are each script's flags and `main`. Every module under
this one is private, and may change in any release.
"""

import os

import lazy_loader

from normlab.runs.provenance.observing import hook
from normlab.support import exiting

# Each public name is imported when it is first used, so that the worker starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# An idle thread of PyTorch's spins before it sleeps, which on busy cores holds up the others. Only
# GNU's OpenMP reads this variable, once, as PyTorch is imported. Child processes inherit it.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

exiting.register()  # now, so that its handler runs after those that the script registers
hook.install()  # so that a run records its code as it was loaded, and the files that it has read
