"""Declare today's training files to be normlab's own, once they reproduce the release's numbers.

    make ship

Runs that these files make then count as `unedited`, and are pooled with the committed ones.
"""

import contextlib
import hashlib
import io
import json
import tempfile
from pathlib import Path

import pandas as pd

import clamp_gen
import ngpt_train
from normlab import ClampSettings, NGPTSettings
from normlab.runs.provenance import code
from normlab.runs.provenance.syntax import meaning_hash

RELEASED = Path(__file__).parent / "format_1/0.1/numbers"
TEXT = Path(__file__).parent / "format_1/squares.txt"


def hashes():
    files = {name: code.ROOT / name for name in ("clamp_gen.py", "ngpt_train.py")}
    files |= code.training_files("clamp") | code.training_files("ngpt")
    sources = {name: path.read_bytes() for name, path in sorted(files.items())}
    return {
        name: {"meaning": meaning_hash(source), "bytes": hashlib.sha256(source).hexdigest()}
        for name, source in sources.items()
    }


def reproduce(record_path, folder):
    """Train that run again with both engines, and compare the logs."""
    config = json.loads(record_path.read_text())["config"]
    if config.pop("text_sha256", None):
        train, kind, config = ngpt_train.train, NGPTSettings, config | {"text": TEXT}
    else:
        train, kind = clamp_gen.train, ClampSettings
    released = pd.read_csv(record_path.with_suffix(".csv"))
    for engine in ("plain", "fast"):
        settings = kind(**config | {"engine": engine, "log_dir": Path(folder, engine)})
        with contextlib.redirect_stdout(io.StringIO()):
            assert train(settings) == 0
        now = pd.read_csv(settings.log_dir / f"{settings.tag}.csv")[released.columns]
        # These count the entries on one side of a line, which rounding can move one across.
        counts = released.filter(regex="^frac_|_acc$").columns
        name = f"{record_path.stem}, on the {engine} engine,"
        for columns, tolerance in ((counts, 0.03), (released.columns.difference(counts), 1e-7)):
            pd.testing.assert_frame_equal(
                now[columns], released[columns], False, rtol=2e-4, atol=tolerance, obj=name
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(RELEASED.glob("*.json")):
            reproduce(path, scratch)
    code.SHIPPED.write_text(json.dumps(hashes(), indent=2) + "\n")
    print(f"the release's numbers are reproduced; wrote {code.SHIPPED}")
