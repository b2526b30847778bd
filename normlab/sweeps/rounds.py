"""The loop of every script that plans its next runs from the results of its earlier ones."""

import contextlib
from collections.abc import Callable

from normlab.sweeps import worker
from normlab.sweeps.job import Job
from normlab.sweeps.progress import Progress
from normlab.sweeps.warm import warm_processes


def train_in_rounds(
    plan: Callable[[Progress], list[str]],
    jobs: int | None,
    gpus: str | None,
    *,
    tries: int = 1,
    after_each_run: Callable[[Job], None] | None = None,
) -> int:
    """Train the queue lines that `plan` gives, and ask again, until it gives none.

    The loop also ends at a signal, and once the same lines have been tried `tries` times in a row.
    Returns the worst of the rounds' exit statuses.
    """
    status = 0
    rounds: list[list[str]] = []
    with warm_processes(), contextlib.closing(Progress()) as progress:
        while status <= 1:  # 1 is for failed runs, which do not stop the others
            lines = plan(progress)
            if not lines or rounds[-tries:] == [lines] * tries:
                break
            rounds.append(lines)
            status = max(status, worker.train(lines, jobs, gpus, progress, after_each_run))
    return status
