"""What a log's settings were, and which variant of the sweep they make it part of."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from normlab.clamp.settings import SHORT_NAMES, ClampSettings
from normlab.cli import UserError, parse_flags_quickly, require
from normlab.runs.files import Record
from normlab.runs.logs import Log
from normlab.runs.settings import MACHINE_FLAGS, spell

Config = dict[str, Any]  # not ClampSettings: an edited trainer may have more flags or choices

NAMED_VARIANTS = {(256, 64): "ref", (128, 64): "A", (512, 64): "B", (256, 32): "C", (256, 128): "D"}

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(ClampSettings)}
_WITHIN_A_VARIANT = {"norm", "eps", "seed", "steps", "stop_after", *MACHINE_FLAGS}


def config_of(log: Log) -> Config:
    """Every setting, and the recipe."""
    return _from_record(log.record) if log.record else _from_tag(log.path.stem)


def config_from_flags(argv: Sequence[str]) -> Config:
    settings = parse_flags_quickly(ClampSettings, argv)
    return dataclasses.asdict(settings) | {"recipe": settings.recipe}


def _from_record(record: Record) -> Config:
    experiment = record["experiment"]
    require(experiment == ClampSettings.experiment, f"is a log of another experiment, {experiment}")
    config = _DEFAULTS | record["config"] | {"recipe": record["recipe"]}
    free = config["clamp"] == "none"
    norm = [] if free else ["norm"]
    if config["wd"] is None:
        config["wd"] = float(free)
    for name in ["p", "d_hid", "d_emb", "seed", "eps", "wd", "log_every", "stop_acc", *norm]:
        require(isinstance(config[name], int | float), f"has a damaged record (bad `{name}`)")
    return config


def _from_tag(tag: str) -> Config:
    """For older logs, which have no record."""
    problem = "has no record, and its name is not a run's tag"
    names = {short: name for name, short in SHORT_NAMES.items()} | {"T": "temp"}
    setting = f"_({'|'.join(sorted([*_DEFAULTS, *names], key=len, reverse=True))})([^_]+)"
    match = re.fullmatch(rf"(none|total)([^_]+)(_lr[^_]+_T[^_]+_seed\d+(?:{setting})+)", tag)
    if match is None:
        raise UserError(problem)
    argv = ["--clamp", match[1]] + (["--norm", match[2]] if match[1] != "none" else [])
    argv += [f"--{names.get(name, name)}={value}" for name, value in re.findall(setting, match[3])]
    try:
        return config_from_flags(argv) | {"recipe": 1}
    except UserError as error:
        raise UserError(f"{problem} ({error})") from None


def _differences(config: Config) -> Config:
    """The settings that set this run's variant apart from ref."""
    if config["clamp"] == "none":
        config = config | {"clamp": "total", "wd": 0, "clamp_from": 0}
    ref = _DEFAULTS | {"clamp": "total", "wd": 0, "recipe": 1}
    names = sorted(config.keys() - _WITHIN_A_VARIANT)
    return {name: config[name] for name in names if config[name] != ref.get(name)}


def variant_name(config: Config) -> str:
    d_hid, d_emb = config["d_hid"], config["d_emb"]
    name = NAMED_VARIANTS.get((d_hid, d_emb), f"h{d_hid}_e{d_emb}")
    for flag, value in _differences(config).items():
        if flag not in ("d_hid", "d_emb"):
            name += f"_{flag}{spell(value)}"
    return quote(name, safe="+")


def queue_flags(config: Config, *, free_wd: float | None = None) -> str:
    """What a queue line needs, beside N, eps and seed, to add a clamped or a free run."""
    if free_wd is None:
        flags = {"clamp": "total"} | _differences(config)
    else:
        flags = {"clamp": "none", "wd": free_wd} | _differences(config | {"clamp": "none"})
    words = []
    for name, value in flags.items():
        if name != "recipe":
            words += [f"--{name}"] if value is True else [f"--{name}", spell(value)]
    return shlex.join(words)
