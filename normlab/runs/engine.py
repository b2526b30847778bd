"""Choose a run's engine: `fast`, which is our CPU kernels, or `plain` PyTorch.

The kernels copy the maths of our models as we shipped them. So after an edit to a model, the
default is the plain engine, or the edit would be ignored in silence.
"""

from typing import Any

from normlab.runs.files import Record
from normlab.runs.provenance import versions
from normlab.runs.provenance.code import UNEDITED, Code
from normlab.runs.settings import Settings
from normlab.support.cli import require


def choose_engine(settings: Any, today: Code, earlier: Record, has_own_model: bool) -> str | None:
    """`earlier` is the record of a run to go on with, or empty. A user's loop has no engine."""
    if not settings.definition_files:
        return None
    if settings.engine == "fast":
        require(not has_own_model, "--engine fast does not cover your own model; leave it out")
    if settings.engine == "plain" or has_own_model or settings.device != "cpu":
        return "plain"
    if earlier.get("device") == "cpu" and not settings.engine:
        return earlier["engine"]
    if edited := _edited_definition(settings, today):
        if not settings.engine:
            print(f"note: {edited} is edited, so this takes the plain engine (see --same_code)")
            return "plain"
        print(f"note: {edited} is edited, and --engine fast may still train the unedited model")
    return "fast"


def _edited_definition(settings: Settings, today: Code) -> str | None:
    """An edited file that the kernels copy, unless --same_code has called the edit harmless."""
    definition = set(settings.definition_files)
    edited = definition & today.own_files.keys()
    if not edited:
        return None
    joins = versions.joins(settings.log_dir)
    for other in versions.same_as(today.script, today.version, joins) - {today.version}:
        own_files = versions.files_of(settings.log_dir, other)
        # A version whose source was not kept may have had any model.
        if other == UNEDITED or (own_files and definition.isdisjoint(own_files)):
            return None
    return min(edited)
