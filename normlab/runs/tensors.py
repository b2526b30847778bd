"""Files of tensors and plain values: checkpoints and weights."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from normlab.runs.files import FORMAT
from normlab.support.disk import write_atomically


def save(path: Path, content: dict[str, Any]) -> None:
    torch.save({"format": FORMAT, **content}, buffer := io.BytesIO())
    write_atomically(path, buffer.getvalue())


def load(path: Path) -> dict[str, Any] | None:
    """On the CPU; None if the file is missing, damaged or not one of ours."""
    try:
        # torch.load skips the archive's checksums, and would read flipped bits as weights.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None
        content = torch.load(path, map_location="cpu", weights_only=True)
        return content if isinstance(content["format"], int) else None
    except Exception:  # a damaged archive can raise nearly anything
        return None


def rms(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt())
