"""How do time and memory grow with the work, and does the worker use more cores?

    python -m benchmarks.scaling

Every figure is of a whole command, as a user would run it.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from normlab import ClampSettings
from normlab.runs.provenance.code import ROOT
from normlab.support import tables
from normlab.support.disk import read_text
from normlab.sweeps.queue import parse_queue

_LOGS = 150


def _cost(script: str, *args: object) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    launcher = [sys.executable] if script.endswith(".py") else []
    began = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        [*launcher, str(ROOT / script), *map(str, args)], stdout=quiet, stderr=quiet
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.args
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, usage.ru_maxrss * unit / 1e6


def _clamp_step(steps: int, *flags: object) -> tuple[float, float]:
    """Milliseconds a step, apart from starting up, and peak megabytes."""
    line = ("--clamp=total", "--norm=88", "--stop_after=never", "--force", *flags)
    (idle, _), (busy, peak) = (_cost("clamp_gen.py", *line, "--steps", n) for n in (0, steps))
    return 1e3 * (busy - idle) / steps, peak


def _ngpt_run(characters: int) -> tuple[float, float]:
    Path("text").write_text("".join(random.choices([chr(48 + n) for n in range(75)], k=characters)))
    return _cost("ngpt_train.py", "--text=text", "--width=32", "--epochs=1")


def _finished_queue(count: int) -> tuple[str, ...]:
    """The flags for a queue of finished runs: committed ones, filed again under other seeds."""
    queue = ROOT / "width_queue.txt"
    folder = Path(f"sweep{count}")
    lines = []
    jobs, _ = parse_queue(read_text(queue), queue, None)
    jobs = [job for job in jobs if (ROOT / "logs" / f"{job.name}.json").exists()]
    folder.mkdir()
    for n in range(count):
        job = jobs[n % len(jobs)]
        settings = ClampSettings(**job.config)
        refiled = replace(settings, seed=settings.seed + n // len(jobs) * 100)
        lines.append(" ".join([*job.args, f"--seed {refiled.seed}"]))
        shutil.copy(ROOT / "logs" / f"{settings.tag}.csv", folder / f"{refiled.tag}.csv")
        record = (ROOT / "logs" / f"{settings.tag}.json").read_text()
        record = record.replace(f'"seed": {settings.seed},', f'"seed": {refiled.seed},')
        (folder / f"{refiled.tag}.json").write_text(record)
    (folder / "queue").write_text("\n".join(lines))
    return f"{folder}/queue", f"--log_dir={folder}"


def _row(job: str, work: float, unit: str, *costs: tuple[float, float]) -> dict[str, str]:
    (time_before, peak_before), (time_after, peak_after) = costs
    return {
        "job": job,
        "work": f"{work:.0f}x",
        "time": f"{time_after / time_before:.1f}x",
        "from, to": f"{time_before:.1f}, {time_after:.1f} {unit}",
        "peak (MB)": f"{peak_before:,.0f}, {peak_after:,.0f}",
    }


def _rows() -> list[dict[str, str]]:
    _clamp_step(1), _ngpt_run(5_000)  # which compile the kernels
    ref = _clamp_step(1_000)
    queues = [_finished_queue(n * _LOGS) for n in (1, 10)]
    rows = [
        _row("a clamp step, p 97 to 307", (307 / 97) ** 3, "ms", ref, _clamp_step(100, "--p=307")),
        _row("a clamp step, d_hid 256 to 2,560", 10, "ms", ref, _clamp_step(200, "--d_hid=2560")),
        _row("a 10-step nGPT run, 0.7 to 7 MB", 10, "s", _ngpt_run(700_000), _ngpt_run(7_000_000)),
    ]
    for job, costs in {
        "the summary": [_cost("width_summarize.py", log_dir) for _, log_dir in queues],
        "--status": [_cost("width_worker.sh", *queue, "--status") for queue in queues],
        "skipping finished runs": [_cost("width_worker.sh", *queue) for queue in queues],
    }.items():
        rows.append(_row(f"{job}, {_LOGS} to {10 * _LOGS:,} logs", 10, "s", *costs))
    return rows


def _start_up() -> str:
    tiny = "--p 7 --d_hid 16 --d_emb 4 --steps 50"
    Path("tiny").write_text(f"{tiny} --seed {{0..23}}")
    Path("long").write_text("--seed {0..9999}")
    alone = min(_cost("clamp_gen.py", *tiny.split(), "--force")[0] for _ in range(3))
    queued, _ = _cost("width_worker.sh", "tiny", "--jobs=1", "--log_dir=queued")
    dry_run, _ = _cost("width_worker.sh", "long", "--dry_run")
    return (
        f"24 tiny runs: {alone:.1f} s each alone, {queued:.0f} s in all from a queue "
        f"({24 * alone / queued:.1f}x)\n--dry_run of 10,000 seeds: {dry_run:.1f} s"
    )


def _on_busy_cores() -> str:
    spin = [sys.executable, "-c", "while True: pass"]
    rivals = [subprocess.Popen(spin) for _ in range(os.cpu_count() or 1)]
    try:
        one, two = (_clamp_step(500, "--threads", n)[0] for n in "12")
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    return f"a clamp step on busy cores: {one:.1f} ms on one thread, and {two:.1f} ms on two"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print(tables.render(_rows()))
        print(_start_up())
        print(_on_busy_cores())
        whole, _ = _cost("width_worker.sh", "--status", f"--log_dir={ROOT / 'logs'}")
        print(f"--status on the whole sweep: {whole:.1f} s")
        Path("queue").write_text("--clamp total --norm 88 --steps 1000 --seed {0..3}")
        one, two = (
            _cost("width_worker.sh", "queue", f"--log_dir={n}", "--jobs", n)[0] for n in "12"
        )
    print(f"four short runs: {one:.0f} s on one core, {two:.0f} s on two ({one / two:.2f}x)")


if __name__ == "__main__":
    main()
