"""The flags that all runs have, and their checks. Free of torch."""

import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from normlab.runs.tags import make_tag, spell
from normlab.support.cli import require
from normlab.support.fields import values_of

# How and where a run is computed and kept. They are in no tag.
NOT_RECORDED = ("log_dir", "force", "same_code", "resume_anyway")
_OF_ANY_RUN = frozenset({"device", "threads", *NOT_RECORDED})
MACHINE_FLAGS = _OF_ANY_RUN | {"engine", "save_every"}  # with those of our trainers

# No flag may have one of these names, since `read_runs` has columns of them.
_TAKEN = ["tag", "folder", "experiment", "script", "code", "status", "log", "config", "recipe"]
_TAKEN += ["T", "T_spacing", "censored", "last_step"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags that say how and where a run is computed, and what a run needs of the others."""

    experiment: ClassVar[str] = "own"
    recipe: ClassVar[int] = 1  # the version of the experiment's maths
    script: ClassVar[str] = ""  # our trainer's file name; see `belong_to`
    machine_flags: ClassVar[frozenset[str]] = _OF_ANY_RUN
    size_flags: ClassVar[str] = "the size of the model or of its batches"
    watched_losses: ClassVar[tuple[str, ...]] = ("loss", "train_loss")  # it diverges with any
    can_extend: ClassVar[bool] = False  # whether a larger `steps` goes on with the same run
    definition_files: ClassVar[tuple[str, ...]] = ()  # those that our fast engine copies
    replaced_flags: ClassVar[dict[str, list[str]]] = {}  # by the user's part that replaces them
    if TYPE_CHECKING:  # each kind of settings has these, as a flag or as a property

        @property
        def tag(self) -> str: ...
        @property
        def steps(self) -> int: ...
        @property
        def seed(self) -> int: ...

    device: str = "cpu"
    """A PyTorch device, such as cpu, cuda or cuda:1."""
    threads: int = 1
    """CPU threads. Their number moves the last digits."""
    log_dir: Path = Path("logs")
    """Where the run's files go."""
    force: bool = False
    """Start again, after moving an earlier run's files into old/."""
    same_code: bool = False
    """Your word that the code's latest edit changes no number, so that earlier runs still count."""
    resume_anyway: bool = False
    """Go on from a checkpoint even if that cannot be shown to give an unbroken run's log."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "log_dir", Path(self.log_dir))
        check_ranges(self, {"threads": (1, 1_024), "seed": (0, 2**32 - 1)})
        match = re.fullmatch(r"(\w+)(:(0|[1-9]\d?))?", self.device)
        kind = match[1] if match else ""
        # Another maker's back end adds itself to torch when it is imported.
        is_known = kind in ("cuda", "mps", "xpu") or hasattr(sys.modules.get("torch"), kind)
        require(
            self.device == "cpu" or (is_known and kind != "cpu"),
            f"--device {self.device} is unknown; use cpu, cuda, cuda:N or mps",
        )

    def belong_to(self, script: str) -> None:
        """Make a user's script part of the tag. It is the one change that settings ever undergo."""
        _check_declared_flags(self)
        object.__setattr__(self, "script", script)

    def fetch(self) -> None:
        """Download what the run needs, for a machine that cannot."""

    def config(self) -> dict[str, Any]:
        """The settings as the record holds them: without the folder, or flags that act once."""
        flags = {name: v for name, v in values_of(self).items() if name not in NOT_RECORDED}
        for name, value in flags.items():
            if type(value) not in (str, int, float, bool, type(None)):
                flags[name] = json.loads(json.dumps(value, default=_as_stored))
        return flags


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """The flags of any training loop. Add your own in a subclass."""

    seed: int = 0
    """Of the global generators of torch, NumPy and Python."""
    steps: int = 1_000
    """How many updates. Another number is another run, since a schedule may depend on it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ranges(self, {"steps": (0, 10**12)})

    @property
    def tag(self) -> str:
        return make_tag(f"seed{self.seed}", self, leave_out=["seed"])


def _check_declared_flags(settings: Settings) -> None:
    for kind in type(settings).__mro__:
        is_decorated = "__dataclass_fields__" in vars(kind)
        if not is_decorated:
            annotations = inspect.get_annotations(kind).values()
            has_fields = any("ClassVar" not in str(one) for one in annotations)
            decorator = "@dataclass(frozen=True, kw_only=True)"
            require(not has_fields, f"{kind.__name__} needs {decorator} for its fields to be flags")
    for name, value in values_of(settings).items():
        is_nested = dataclasses.is_dataclass(value) or isinstance(value, dict)
        require(not is_nested, f"--{name} holds other settings; give each a flag of its own")
        is_taken = name in _TAKEN or (hasattr(Settings, name) and name not in _OF_ANY_RUN)
        require(not is_taken, f"normlab uses the name `{name}`; call your flag something else")


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """Settings as a command line has them."""
    words = []
    for name, value in flags.items():
        several = value if isinstance(value, list | tuple) else [value]
        values = [one.name if isinstance(one, Enum) else spell(one) for one in several]
        if isinstance(value, bool):  # a flag whose default is true is turned off as --no_NAME
            words.append(f"--{name}" if value else f"--no_{name}")
        elif len(values) == 1 and values[0].startswith("-"):
            words.append(f"--{name}={values[0]}")
        else:
            words += [f"--{name}", *values]
    return words


def check_ranges(settings: object, limits: Mapping[str, tuple[float, float]]) -> None:
    for name, (low, high) in limits.items():
        value = getattr(settings, name)
        if isinstance(value, int | float):
            message = f"--{name} must be from {spell(low)} to {spell(high)}, not {spell(value)}"
            require(low <= value <= high, message)


def check_trainer_flags(settings: Any, limits: Mapping[str, tuple[float, float]]) -> None:
    """A call from Python gets the floats and the checks of choices that the command line gives."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.type in (float, float | None) and value is not None:
            object.__setattr__(settings, field.name, float(value))
        allowed = _alternatives(field.type)
        choices = [one for one in allowed if isinstance(one, str)]
        if choices:
            message = f"--{field.name} {value} is unknown; use {' or '.join(choices)}"
            require(value in choices or type(value) in (*allowed, tuple), message)
    check_ranges(settings, limits)
    message = f"--engine fast needs --device cpu; use --engine plain on {settings.device}"
    require(settings.engine != "fast" or settings.device == "cpu", message)


def _alternatives(annotation: Any) -> list[Any]:
    """For example, `Literal["a", "b"] | int` gives "a", "b" and `int`."""
    found: list[Any] = []
    for member in get_args(annotation):
        found += get_args(member) or [member]
    return found


def stored_defaults(settings: Settings) -> dict[str, Any]:
    """The defaults of the flags that a record holds. A user's subclass may change ours."""
    stored = settings.config()
    defaults = {}
    for field in dataclasses.fields(settings):
        if field.name in stored and field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return json.loads(json.dumps(defaults, default=_as_stored))


def _as_stored(value: Any) -> Any:
    """A user's flag as JSON can hold it: a NumPy number as a number, and a path as text."""
    if isinstance(value, Enum):
        return value.name
    if dataclasses.is_dataclass(value):
        return values_of(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
