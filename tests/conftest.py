import json
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
import torch

from normlab.clamp.settings import ClampSettings

ROOT = Path(__file__).parents[1]
WORKER = str(ROOT / "width_worker.sh")
TINY = "--p 7 --d_hid 16 --d_emb 4 --log_every 10"

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NORMLAB_CORPUS", raising=False)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def run_worker(*args, **options):
    return subprocess.run([WORKER, *args], capture_output=True, text=True, timeout=300, **options)


def made_up_log(grok_step, *, last=None, status="finished", folder="logs", record=True, **flags):
    """A log whose test accuracy jumps at `grok_step` (None: never), and its record."""
    flags.setdefault("clamp", "total" if "norm" in flags else "none")
    settings = ClampSettings(**flags)
    last = last or grok_step + 250
    rows = pd.DataFrame({"step": range(0, last + 1, 50)})
    rows["test_acc"] = [0.995 if grok_step and s >= grok_step else 0.25 for s in rows["step"]]
    rows["norm_total"] = settings.norm or 80 + rows["step"] / 1000
    rows["grad_rms"] = 10 ** (-4 - rows["step"] / 195)  # under 1e-9 from step 1000
    rows["logit_std"] = 0.5 + rows["step"] / 1000
    path = Path(folder, settings.tag + ".csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, index=False)
    if record:
        config = {k: v for k, v in asdict(settings).items() if k not in ("log_dir", "force")}
        outcome = {"T": grok_step, "censored": grok_step is None}
        content = {"format": 1, "experiment": "clamp", "recipe": 1, "config": config}
        content |= {"status": status, "last_step": last, "outcome": outcome, "wall_seconds": 60}
        path.with_suffix(".json").write_text(json.dumps(content))
    return path


def edit_record(log, **changes):
    path = log.with_suffix(".json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
