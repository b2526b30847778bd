"""Does the worker keep up with more runs, and use more cores?

python -m benchmarks.worker_scaling
"""

import shutil
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from normlab import tables
from normlab.cli import read_text
from normlab.runs.queue import parse_queue
from normlab.worker import _ROOT, _TRAINERS


def worker_seconds(*args: object) -> float:
    began = time.perf_counter()
    command = [_ROOT / "width_worker.sh", *map(str, args)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)  # type: ignore[arg-type]
    return time.perf_counter() - began


def repeat_sweep(times: int, folder: Path) -> tuple[Path, int]:
    """A queue of finished runs: copies of the committed sweep, filed under other seeds."""
    queue = _ROOT / "width_queue.txt"
    jobs, _ = parse_queue(read_text(queue), queue, _TRAINERS, None)
    lines = []
    folder.mkdir()
    for job in jobs:
        settings: Any = job.settings
        for seed in range(settings.seed, 100 * times, 100):
            lines.append(" ".join([*job.args, f"--seed {seed}"]))
            for suffix in (".csv", ".json"):
                copy = folder / (replace(settings, seed=seed).tag + suffix)
                shutil.copy(_ROOT / "logs" / (settings.tag + suffix), copy)
    (folder / "queue.txt").write_text("\n".join(lines))
    return folder / "queue.txt", len(lines)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for times in (1, 10):
            queue, runs = repeat_sweep(times, Path(scratch, f"x{times}"))
            for task, flags in (("--status on", ["--status"]), ("skipping", [])):
                took = sorted(
                    worker_seconds(queue, "--log_dir", queue.parent, *flags) for _ in range(3)
                )
                rows.append({"task": f"{task} {runs:,} finished runs", "seconds": f"{took[1]:.2f}"})

        queue = Path(scratch, "queue.txt")
        queue.write_text("--clamp total --norm 88 --steps 1000 --seed {0..3}")
        took = [worker_seconds(queue, "--log_dir", f"{scratch}/{n}", "--jobs", n) for n in (1, 2)]
        for jobs, total in enumerate(took, 1):
            rows.append(
                {"task": f"4 ref runs of 1,000 steps, --jobs {jobs}", "seconds": f"{total:.1f}"}
            )
    print(tables.render(rows))
    print(f"two jobs give {took[0] / took[1]:.2f}x the throughput of one")


if __name__ == "__main__":
    main()
