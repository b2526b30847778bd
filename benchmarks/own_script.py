"""What do the worker, and watching what a run reads, cost a script of one's own?

python -m benchmarks.own_script
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from normlab.runs.provenance.code import ROOT

_OURS = "--p 7 --d_hid 16 --d_emb 4 --steps 50"
_OWN = "--examples 100 --steps 50"
_READER = """
import sys, time, types
if sys.argv[1] == "watched":
    import normlab
import numpy, torch

def train(settings, run):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    began = time.process_time()
    for step in run.steps(model=model, optimizer=optimizer):
        batch = [numpy.load(f"data/{(50 * step + n) % 10_000}.npy") for n in range(50)]
        optimizer.zero_grad()
        model(torch.from_numpy(numpy.stack(batch))).square().mean().backward()
        optimizer.step()
        if step % 200 == 199:
            print(time.process_time() - began, file=sys.stderr)
            began = time.process_time()

torch.set_num_threads(1)
if sys.argv[1] == "watched":
    normlab.execute(normlab.RunSettings(steps=4_000, force=True), train)
else:
    train(None, types.SimpleNamespace(steps=lambda **_: range(4_000)))
"""


def _worker_seconds(line: str, *flags: str) -> float:
    Path("queue").write_text(line)
    began = time.perf_counter()
    command = [str(ROOT / "width_worker.sh"), "queue", *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def _sweep(name: str, line: str) -> None:
    training = _worker_seconds(f"{line} --seed {{0..19}}", f"--log_dir={name}")
    (log,) = Path(name).glob("*seed0_*.csv")
    record = json.loads(log.with_suffix(".json").read_text())
    for seed in range(20, 2_000):  # the first run, filed again under other seeds
        copy = log.with_name(log.name.replace("seed0_", f"seed{seed}_"))
        copy.write_bytes(log.read_bytes())
        record["config"]["seed"] = seed
        copy.with_suffix(".json").write_text(json.dumps(record))
    skipping = _worker_seconds(f"{line} --seed {{0..1999}}", f"--log_dir={name}")
    print(f"{name}: 20 tiny runs take {training:.1f} s, and 2,000 are skipped in {skipping:.1f} s")


def _watching() -> None:
    os.mkdir("data")
    for number in range(10_000):
        np.save(f"data/{number}.npy", np.ones(256, np.float32))
    Path("reader.py").write_text(_READER)
    # They share one core, so that whatever else the machine does slows both alike.
    both = {
        kind: subprocess.Popen(
            ["taskset", "-c", "0", sys.executable, "reader.py", kind], stderr=subprocess.PIPE
        )
        for kind in ("plain", "watched")
    }
    for kind, process in both.items():
        first, *later = map(float, process.communicate()[1].split())
        usual = statistics.median(later)
        print(f"{kind}: 10,000 files take {first:.3f} s in the first epoch, and then {usual:.3f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _sweep("ours", _OURS)
        _sweep("own", f"'{ROOT}/examples/own_loop.py' {_OWN}")
        _watching()


if __name__ == "__main__":
    main()
