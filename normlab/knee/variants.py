"""Which variant of the sweep a run's settings make it part of."""

import dataclasses
from pathlib import Path
from urllib.parse import quote

from normlab.clamp.outcomes import Config
from normlab.clamp.settings import ClampSettings
from normlab.runs.settings import MACHINE_FLAGS, spell

NAMED_VARIANTS = {(256, 64): "ref", (128, 64): "A", (512, 64): "B", (256, 32): "C", (256, 128): "D"}

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(ClampSettings)}
_REF = _DEFAULTS | {"clamp": "total", "wd": 0, "recipe": 1}
WITHIN_A_VARIANT = {"norm", "eps", "seed", "steps", "stop_after", *MACHINE_FLAGS}


def differences(config: Config) -> Config:
    """The settings that set this run's variant apart from ref."""
    if config["clamp"] == "none":
        config = config | {"clamp": "total", "wd": 0, "clamp_from": 0}
    names = sorted(config.keys() - WITHIN_A_VARIANT)
    return {name: config[name] for name in names if config[name] != _REF.get(name)}


def variant_name(config: Config, script: str = ClampSettings.script) -> str:
    d_hid, d_emb = config["d_hid"], config["d_emb"]
    name = NAMED_VARIANTS.get((d_hid, d_emb), f"h{d_hid}_e{d_emb}")
    for flag, value in differences(config).items():
        if flag not in ("d_hid", "d_emb"):
            name += f"_{flag}{spell(value)}"
    if script != ClampSettings.script:
        name += f"_{Path(script).stem}"
    return quote(name, safe="+")
