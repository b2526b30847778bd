"""--force and --same_code, for all of a queue's jobs at once and before any of them starts."""

from collections.abc import Sequence
from pathlib import Path

from normlab.runs import files
from normlab.runs.provenance import same_code
from normlab.support.cli import require
from normlab.sweeps import failures, slurm
from normlab.sweeps.job import Job


def set_aside(jobs: Sequence[Job]) -> int:
    """Move the jobs' runs to old/, and return how many there were.

    All are moved now, so that a worker which is stopped later leaves no old run among the new.
    """
    for job in jobs:
        require(job.wanted, f"--force cannot tell the runs of {job.name}; use --where to skip it")
    for folder in {job.log_dir for job in jobs}:
        require(not slurm.live_array(folder), f"--force: squeue still lists an array for {folder}")
    logs: set[Path] = set()
    for job in jobs:
        logs.update(log for log in job.logs if log.exists())
    for log in logs:
        require(not files.is_running(log), f"--force: another process is training {log.stem}")
    for log in logs:
        with files.run_lock(log):
            files.set_aside(log)
    for job in jobs:
        failures.path_of(job).unlink(missing_ok=True)
    return len(logs)


def join_latest(jobs: Sequence[Job]) -> None:
    """Declare the latest edit harmless, once for each script and log folder."""
    one_of_each = {(job.script, job.log_dir): job for job in jobs}
    for job in one_of_each.values():
        if job.code:
            same_code.join_latest(job.log_dir, job.code)
        else:
            print(f"--same_code: left out {job.script.name}; give it to that script by hand")
