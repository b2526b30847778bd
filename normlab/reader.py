"""The logs of either experiment as one data frame, for a user's own analysis."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.clamp.settings import ClampSettings
from normlab.cli import require
from normlab.ngpt.settings import NGPTSettings
from normlab.runs.files import Record
from normlab.runs.logs import scan

_NOT_RECORDED = {"log_dir", "force", "text", "encoding"}
_DEFAULTS = {
    kind.experiment: {f.name: f.default for f in fields(kind) if f.name not in _NOT_RECORDED}
    for kind in (ClampSettings, NGPTSettings)
}


def _settings_of(record: Record) -> dict[str, Any]:
    """A record that is older than a flag lacks it, and means its default."""
    return _DEFAULTS.get(record["experiment"], {}) | record["config"] | {"recipe": record["recipe"]}


def read_logs(*folders: str | Path) -> pd.DataFrame:
    """Every logged row in these folders (`logs` if none), with its run's tag, status and settings.

    `attrs["left_out"]` says which CSV files could not be read, and why.
    """
    logs, unreadable = scan(Path(folder) for folder in folders or ["logs"])
    require(logs, "; ".join(["no readable logs", *unreadable.values()]))
    frames = []
    for log in logs:
        config = _settings_of(log.record) if log.record else {}
        about = {"tag": log.path.stem, "folder": str(log.path.parent), "status": log.state} | config
        # A logged value wins over a setting of the same name, such as a scheduled lr.
        frames.append(log.rows.assign(**{k: v for k, v in about.items() if k not in log.rows}))
    table = pd.concat(frames, ignore_index=True).astype({"step": int})
    table.attrs = {"left_out": list(unreadable.values())}
    return table
