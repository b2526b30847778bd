"""The clamp runs that a study has so far, sorted into variants."""

import functools

import pandas as pd

from normlab.clamp.settings import ClampSettings
from normlab.knee.sweep import by_variant
from normlab.studies.runner import Runs


@functools.lru_cache(maxsize=2)
def sweep_of(so_far: Runs, script: str = ClampSettings.script) -> pd.DataFrame:
    """One trainer's runs by variant, which is what a condition's methods take."""
    ours = so_far.table[so_far.table["script"] == script]
    runs, notes = by_variant(ours, eps=None)
    so_far.notes += notes
    return runs
