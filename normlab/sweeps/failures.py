"""Keep the cause of each try at a run that failed by its own fault, in `TAG.failures`.

The tuner counts a run that has failed twice as a result. So a try that a signal, the disk or the
log folder has ended is not written down, since it says nothing about the run's settings.
"""

import contextlib
import errno
import os
import re
from pathlib import Path

from normlab.support.disk import read_text
from normlab.sweeps.job import Job

_RAISED, _REFUSED = 1, 2  # exit statuses
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESTALE)
_NOT_ITS_FAULT = [
    *map(os.strerror, _OF_THE_DISK),
    "PytorchStreamWriter failed|unexpected pos",  # as torch.save reports a full disk
    r"DataLoader worker .*(killed by signal|exited unexpectedly)",
    # normlab's own refusals, which concern the folder or the machine.
    r"^error: (cannot (read|write|make)|.*--(force|log_dir|device)\b)",
]


def path_of(job: Job) -> Path:
    return job.console.with_suffix(".failures")


def note(job: Job, status: int, output: str) -> None:
    """A try has ended with this exit status, after it printed `output`."""
    last_line = " ".join(output.strip().splitlines()[-1:])
    if status not in (_RAISED, _REFUSED) or not job.wanted or not last_line:
        return
    has_diverged = last_line.startswith(f"{job.name}: diverged")  # which its record says
    if has_diverged or re.search("|".join(_NOT_ITS_FAULT), output, re.MULTILINE):
        return
    with contextlib.suppress(OSError), path_of(job).open("a", encoding="utf-8") as file:
        print(last_line, file=file)


def causes(job: Job) -> list[str]:
    """The last line that each of a run's failed tries printed."""
    lines = read_text(path_of(job)).splitlines() if path_of(job).exists() else []
    return [line for line in lines if line.strip()]
