"""Write a run's record: its settings, its code, where it ran and how it ended."""

import json
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch
from llvmlite import binding

from normlab.runs import files, receipts
from normlab.runs.files import Record
from normlab.runs.provenance import versions
from normlab.runs.provenance.code import ROOT, SHIPPED, Code
from normlab.runs.provenance.inputs import Inputs
from normlab.runs.provenance.syntax import meaning_hash
from normlab.runs.settings import Settings, stored_defaults
from normlab.support.cli import require
from normlab.support.disk import write_atomically


class Recorder:
    def __init__(
        self, settings: Settings, code: Code, inputs: Inputs, engine: str | None, earlier: Record
    ) -> None:
        """`earlier` is the record of a run to go on with, or empty."""
        self.engine = engine
        self.earlier = earlier
        earlier_budget = earlier.get("config", {}).get("steps", settings.steps)
        self.budget = max(settings.steps, earlier_budget)
        self.has_another_budget = settings.steps != earlier_budget
        self.resumed_anyway: list[int] = []  # the steps at which it went on without a proof
        self._settings = settings
        self._code = code
        self._inputs = inputs
        self._began = time.monotonic()

        config = settings.config()
        for name, as_run in (("steps", self.budget), ("engine", engine)):
            if name in config:
                config[name] = as_run
        libraries = {name: version(name) for name in ("torch", "numpy", "numba")}
        self._about: Record = {
            "format": files.FORMAT,
            "experiment": settings.experiment,
            "recipe": settings.recipe,
            "script": code.script,
            "code": code.version,
            "config": config,
            "engine": engine,
            "device": settings.device,
            "versions": {"python": platform.python_version(), **libraries},
            "commit": _commit(),
        }
        is_users_script = code.script != type(settings).script
        if is_users_script:  # with these, a queue line can name the run again
            self._about["script_path"] = os.path.relpath(code.folder / code.script)
            self._about["defaults"] = stored_defaults(settings)
        line = receipts.tag_of_line()
        if line and line != settings.tag:
            self._about["line"] = line

        # While all this is the same, so is the rounding of every sum.
        processor = binding.get_host_cpu_name(), torch.backends.cpu.get_cpu_capability()
        self.arithmetic = [*processor, settings.threads, libraries, code.version]
        uses_our_training_files = code.files.keys() - code.own_files.keys()
        if uses_our_training_files:
            self.arithmetic.append(meaning_hash(SHIPPED.read_bytes()))

    def note_optimizers(self, parts: Mapping[str, Any]) -> None:
        self._about["optimizers"] = {
            name: _real_settings(part)
            for name, part in parts.items()
            if isinstance(part, torch.optim.Optimizer)
        }

    def go_on(self, seconds_so_far: float) -> None:
        """The run resumes, and does not start again."""
        self._began -= seconds_so_far
        self._inputs.go_on(self.earlier)
        self.resumed_anyway[:0] = self.earlier.get("resumed_anyway", [])
        if self.earlier["code"] == files.UNKNOWN:  # today's code did not make its earlier steps
            self._about["code"] = files.UNKNOWN

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def write(self, status: str, step: int, outcome: dict[str, Any], lines: list[str]) -> None:
        """Write the record as it stands. `lines` are the log's, with its header."""
        if self._about["code"] != files.UNKNOWN:
            self._code = self._code.as_loaded()
            self._about["code"] = self._code.version
            versions.keep(self._settings.log_dir, self._code)
        has_ended = status != "running"
        record = self._about | {
            "status": status,
            "last_step": step,
            "outcome": outcome if has_ended else {},
            "rows": len(lines[1:]),
            "last_row": lines[-1] if has_ended and lines else None,
            "wall_seconds": round(self.seconds, 1),
            **self._inputs.for_record(has_ended),
        }
        if self.resumed_anyway:
            record["resumed_anyway"] = sorted(set(self.resumed_anyway))
        text = json.dumps(record, indent=2, default=_as_json) + "\n"
        write_atomically(files.run_file(self._settings, ".json"), text.encode())


def _real_settings(optimizer: torch.optim.Optimizer) -> Record:
    """An optimiser's settings as the loop begins, with the rate that a scheduler starts from."""
    plain = int | float | str | tuple | None
    groups = []
    for group in optimizer.param_groups:
        settings = {name: value for name, value in group.items() if isinstance(value, plain)}
        if "initial_lr" in group:
            settings["lr"] = float(group["initial_lr"])
        groups.append(settings)
    groups = json.loads(json.dumps(groups, default=str))  # a tuple may hold tensors
    return {"class": type(optimizer).__name__, "groups": groups}


def _as_json(value: Any) -> Any:
    require(hasattr(value, "tolist"), f"a run's record cannot hold a {type(value).__name__}")
    return value.tolist()  # of torch or NumPy


def _commit() -> str | None:
    """The commit that this copy of normlab is at, with `-dirty` if its Python files differ."""
    git = ["git", "--no-optional-locks", "-C", str(ROOT)]
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    head = subprocess.run([*git, "rev-parse", "HEAD"], capture_output=True, text=True)
    if head.returncode:
        return None
    status = [*git, "status", "--porcelain", "--", "*.py", ":!logs"]
    edits = subprocess.run(status, capture_output=True, text=True)
    return head.stdout.strip() + ("-dirty" if edits.stdout else "")
