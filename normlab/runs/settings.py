"""What the run machinery needs from an experiment's settings, and how settings become a tag."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, Protocol

from normlab.cli import require

# How and where a run is computed. They are in no tag.
MACHINE_FLAGS = frozenset({"engine", "device", "threads", "log_dir", "force"})
_LONGEST_TAG = 230  # file names end at 255 bytes


class Settings(Protocol):
    """A frozen dataclass of flags, among them `MACHINE_FLAGS`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    experiment: ClassVar[str]
    recipe: ClassVar[int]

    @property
    def tag(self) -> str: ...
    @property
    def steps(self) -> int: ...
    @property
    def engine(self) -> str | None: ...
    @property
    def device(self) -> str: ...
    @property
    def threads(self) -> int: ...
    @property
    def log_dir(self) -> Path: ...
    @property
    def force(self) -> bool: ...

    def extends(self, record: dict[str, Any]) -> bool:
        """Whether these settings ask for more of a run that has finished."""


def spell(value: object) -> str:
    """A value as tags write it: `%g` where that loses nothing."""
    if isinstance(value, float):
        short = f"{value + 0.0:g}"  # -0.0 + 0.0 is 0.0
        return short if float(short) == value else repr(value)
    return str(value)


def make_tag(prefix: str, settings: Settings, leave_out: Collection[str]) -> str:
    """The prefix, then `_{flag}{value}` for each other setting that is not the default."""
    tag = prefix
    for field in sorted(dataclasses.fields(settings), key=lambda field: field.name):
        value = getattr(settings, field.name)
        if field.name not in {*MACHINE_FLAGS, *leave_out} and value != field.default:
            tag += f"_{field.name}{spell(value)}"
    require(
        len(tag) <= _LONGEST_TAG, f"the run's name is too long for a file; use fewer digits: {tag}"
    )
    return tag
