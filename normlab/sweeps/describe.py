"""Ask a user's script which run some flags would make of it, without letting it train."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normlab.runs.code import Code
from normlab.runs.settings import DESCRIBE, Described
from normlab.support.cli import UserError, require
from normlab.sweeps.scheduler import job_environment


def describe(script: Path, argv: Sequence[str]) -> tuple[Described, Code]:
    """It runs in a process of its own, which `execute` ends with this answer."""
    require(script.is_file() and script.suffix == ".py", f"there is no Python script {script}")
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        done = subprocess.run(
            [sys.executable, os.fspath(script), *argv],
            env=job_environment() | {DESCRIBE: str(answer)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not answer.exists():
            raise UserError(f"with these flags, {script} starts no run\n{done.stderr}".strip())
        return pickle.loads(answer.read_bytes())


def stand_in(run: Described, base: Any) -> type:
    """Settings with the script's flags, defaults and tags, for planning more of its runs."""
    flags = [
        (name, base.__dataclass_fields__[name].type if hasattr(base, name) else Any, default)
        for name, default in run.defaults.items()
    ]

    def spelled(settings: Any, name: str) -> str:
        return base.spelled(settings, name) if hasattr(base, name) else run.spelled[name]

    def start(settings: Any) -> None:
        settings.belong_to(run.script)
        base.__post_init__(settings)

    methods = {"spelled": spelled, "__post_init__": start}
    return dataclasses.make_dataclass(
        "Own", flags, bases=(base,), namespace=methods, frozen=True, kw_only=True
    )
