"""A run's tag is the name of its files, such as `seed0_lr0.1_fit`. It is made from its settings.

Two runs with other settings must never share a tag, and no run may ever get another tag.
"""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from normlab.runs.script import users_script
from normlab.support.fields import values_of

_LONGEST_TAG = 210  # file names end at 255 bytes, and suffixes follow


def make_tag(prefix: str, settings: Any, leave_out: Collection[str]) -> str:
    """The prefix, then `_{flag}{value}` for each other setting that is not the default.

    A user's own script adds its name. A hash ends a tag that is too long, or could be misread.
    """
    script = settings.script or users_script().name
    is_ours = script == type(settings).script
    pieces = {}
    for field in sorted(dataclasses.fields(settings), key=lambda field: field.name):
        value = getattr(settings, field.name)
        if field.name not in {*settings.machine_flags, *leave_out} and value != field.default:
            pieces[field.name] = f"_{field.name}{spell(value) if is_ours else _safely(value)}"
    start = prefix + "".join(pieces.values())
    ending = "" if is_ours else f"_{_safely(Path(script).stem)}"

    tag = start + ending
    if len(tag) <= _LONGEST_TAG and (is_ours or _is_safe(tag, settings, pieces)):
        return tag
    digest = "_" + hashlib.sha256(repr([prefix, *pieces.items()]).encode()).hexdigest()[:10]
    room = _LONGEST_TAG - len(digest) - len(ending)
    return start[:room] + digest + ending


def spell(value: object) -> str:
    """A value as tags write it: `%g` where that loses nothing."""
    if isinstance(value, float):
        short = f"{value + 0.0:g}"  # -0.0 + 0.0 is 0.0
        return short if float(short) == value else repr(value)
    return str(value)


def _safely(value: object) -> str:
    """A value for a file's name. A hash stands for one that is long, or has other characters."""
    text = ",".join(map(spell, value)) if isinstance(value, list | tuple) else spell(value)
    if re.fullmatch(r"[\w.,+-]{1,40}", text, re.ASCII):
        return text
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def _is_safe(tag: str, settings: Any, pieces: dict[str, str]) -> bool:
    """Whether the tag can mean only these settings, or an earlier release has given it to them."""
    if not any(_reads_as_another(settings, name, piece) for name, piece in pieces.items()):
        return True
    config = json.dumps({name: settings.config()[name] for name in pieces})
    return _is_record_of(settings.log_dir.absolute() / f"{tag}.json", config)


def _reads_as_another(settings: Any, name: str, piece: str) -> bool:
    """Whether a piece may be another flag's, as `_n_embd232` is --n_embd 232 or --n_embd2 32."""
    for other, value in values_of(settings).items():
        if other == name or other in settings.machine_flags:
            continue
        # Text may be anything. So of `--act` and `--act_scale`, only the text's tag gets a hash.
        is_text = isinstance(value, str | Path) and not name.startswith(other)
        start_of_a_value = "[^_]" if is_text else r"(-?\d|True|False|None)"
        if re.search(f"_{other}{start_of_a_value}", piece):
            return True
    return False


@functools.cache  # so that a run keeps its tag when --force has moved its record
def _is_record_of(record: Path, config: str) -> bool:
    try:
        return json.loads(config).items() <= json.loads(record.read_bytes())["config"].items()
    except (OSError, ValueError, KeyError, TypeError):
        return False
