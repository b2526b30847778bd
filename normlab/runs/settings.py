"""What the run machinery needs from an experiment's settings, and how settings become a tag."""

import dataclasses
import hashlib
import json
import re
import sys
from collections.abc import Collection, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, get_args

from normlab.support.cli import require

# How and where a run is computed and kept. They are in no tag.
MACHINE_FLAGS = frozenset({"engine", "device", "threads", "log_dir", "force", "save_every"})
_LONGEST_TAG = 210  # file names end at 255 bytes, and suffixes follow


class Settings:
    """What a run needs of its frozen dataclass of flags."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    experiment: ClassVar[str]
    recipe: ClassVar[int]
    script: ClassVar[str]  # the file name of the trainer
    size_flags: ClassVar[str]  # those to lower when memory runs out
    tag: Any
    steps: Any
    work: Any  # roughly in proportion to the run's time, so that long runs can start first
    engine: str | None
    device: str
    threads: int
    log_dir: Path
    force: bool

    def fetch(self) -> None:
        """Download what the run needs, for a machine that cannot."""

    def config(self) -> dict[str, Any]:
        """The settings as the record holds them."""
        return stored_flags(self)

    def extends(self, record: dict[str, Any]) -> bool:
        """Whether these settings ask for more of a run that has finished."""
        return False


class Unchosen(str):
    """An engine that no one named. It is chosen afresh when `replace` changes the settings."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:  # copies and files get plain text
        return str, (str(self),)


class Planned(NamedTuple):
    """A run that is yet to be handed to the worker."""

    script: str
    settings: Settings
    flags: Mapping[str, Any]  # those that were chosen; the worker may still choose a device


def spell(value: object) -> str:
    """A value as tags write it: `%g` where that loses nothing."""
    if isinstance(value, float):
        short = f"{value + 0.0:g}"  # -0.0 + 0.0 is 0.0
        return short if float(short) == value else repr(value)
    return str(value)


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """Settings as a command line has them."""
    words = []
    for name, value in flags.items():
        values = [spell(one) for one in (value if isinstance(value, list | tuple) else [value])]
        if isinstance(value, bool):  # a flag whose default is true is turned off as --no_NAME
            words.append(f"--{name}" if value else f"--no_{name}")
        elif len(values) == 1 and values[0].startswith("-"):
            words.append(f"--{name}={values[0]}")
        else:
            words += [f"--{name}", *values]
    return words


def check_ranges(settings: Settings, limits: Mapping[str, tuple[float, float]]) -> None:
    for name, (low, high) in limits.items():
        if isinstance(value := getattr(settings, name), int | float):
            message = f"--{name} must be from {spell(low)} to {spell(high)}, not {spell(value)}"
            require(low <= value <= high, message)


def check_choices(settings: Settings) -> None:
    """The command line checks a `Literal` by itself, but a call from Python does not."""
    for field in dataclasses.fields(settings):
        # A Literal's values, and the types that it is in a union with.
        parts = [one for part in get_args(field.type) for one in get_args(part) or [part]]
        if choices := [part for part in parts if isinstance(part, str)]:
            value = getattr(settings, field.name)
            message = f"--{field.name} {value} is unknown; use {' or '.join(choices)}"
            require(value in choices or type(value) in (*parts, tuple), message)


def settle_machine_flags(settings: Settings, needing_autograd: str | None = None) -> None:
    """For `__post_init__`: choose the engine if none was named, and check the rest."""
    device = settings.device
    engine = settings.engine
    if engine is None or isinstance(engine, Unchosen):
        engine = Unchosen("fast" if device == "cpu" and not needing_autograd else "plain")
    object.__setattr__(settings, "engine", engine)
    object.__setattr__(settings, "log_dir", Path(settings.log_dir))
    check_ranges(settings, {"threads": (1, 1_024)})
    require(
        re.fullmatch(r"cpu|(cuda|mps|xpu)(:(0|[1-9]\d?))?", device),
        f"--device {device} is unknown; use cpu, cuda, cuda:N or mps",
    )
    require(
        engine == "plain" or device == "cpu",
        f"--engine fast needs --device cpu; use --engine plain on {device}",
    )
    require(
        engine == "plain" or not needing_autograd,
        f"--engine fast does not cover {needing_autograd}; use --engine plain",
    )


def stored_flags(settings: Settings) -> dict[str, Any]:
    """All but the folder, which would name a place on one machine, and --force."""
    flags = dataclasses.asdict(settings)
    del flags["log_dir"], flags["force"]
    for name, value in flags.items():
        if type(value) not in (str, int, float, bool, type(None)):
            flags[name] = json.loads(json.dumps(value, default=_as_stored))
    return flags


def stored_defaults(settings: Settings) -> dict[str, Any]:
    """Of the flags that a record holds. A user's subclass may have others than ours."""
    stored, defaults = settings.config(), {}
    for field in dataclasses.fields(settings):
        if field.name in stored and field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return json.loads(json.dumps(defaults, default=_as_stored))


def _as_stored(value: Any) -> Any:
    """Of a user's own flag: a NumPy number as a number, and a path or the like as text."""
    if isinstance(value, Enum):
        return value.name
    return value.tolist() if hasattr(value, "tolist") else str(value)


def calling_file(depth: int) -> Path:
    """Of the code that is `depth` calls above the function that asks."""
    return Path(sys._getframe(depth + 1).f_globals.get("__file__", "notebook"))


def script_suffix(script: str) -> str:
    return f"_{_safely(Path(script).stem)}"


def _safely(value: object) -> str:
    """Spelled for a file's name: a hash stands for what is long, or has other characters."""
    text = ",".join(map(spell, value)) if isinstance(value, list | tuple) else spell(value)
    if re.fullmatch(r"[\w.,+-]{1,40}", text, re.ASCII):
        return text
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def make_tag(prefix: str, settings: Settings, leave_out: Collection[str]) -> str:
    """The prefix, then `_{flag}{value}` for each other setting that is not the default.

    A user's own script adds its name.
    """
    tag, is_own = prefix, settings.script != type(settings).script
    for field in sorted(dataclasses.fields(settings), key=lambda field: field.name):
        value = getattr(settings, field.name)
        if field.name not in {*MACHINE_FLAGS, *leave_out} and value != field.default:
            tag += f"_{field.name}{_safely(value) if is_own else spell(value)}"
    if is_own:
        tag += script_suffix(settings.script)
    require(
        len(tag) <= _LONGEST_TAG, f"the run's name is too long for a file; use fewer digits: {tag}"
    )
    return tag
