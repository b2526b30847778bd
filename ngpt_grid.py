"""Does the simplified nGPT stay well-behaved as its width and depth grow?

    python ngpt_grid.py --widths 32 64 128 --depths 4 8 12

Trains what is missing of the grid, then writes ngpt_grid.csv, ngpt_tables.md, fig_ngpt_depth and
fig_ngpt_curves. Any flag of ngpt_train.py, such as --text or --epochs, is passed on to every cell.
"""

import normlab.startup

import contextlib
import itertools
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from normlab import plot, tables, worker
from normlab.cli import Argv, command, parse_flags, parse_own_flags, require
from normlab.disk import make_folder
from normlab.ngpt.analysis import figures, verdicts
from normlab.ngpt.analysis.outcomes import MEASURES, read_runs
from normlab.ngpt.settings import NGPTSettings
from normlab.tables import Row, cell

# The original study's converged losses, on a Gutenberg file with its boilerplate.
_ORIGINAL = {(32, 4): 1.55, (128, 12): 1.34}
_MOST_RUNS = 10_000


@dataclass(frozen=True)
class Flags:
    """Run the width x depth grid and judge it. Other flags go to ngpt_train.py."""

    widths: tuple[int, ...] = (32, 64, 128)
    """Sizes of the hidden state."""
    depths: tuple[int, ...] = (4, 8, 12)
    """Numbers of layers."""
    seeds: tuple[int, ...] = (0,)
    """Each cell is run with each of these."""
    dry_run: bool = False
    """Print the grid's queue lines, and do nothing else."""
    report_only: bool = False
    """Train nothing, and report on the logs that there are."""
    jobs: int | None = None
    """Runs at a time. Unless given: one per core, or per entry of --gpus."""
    gpus: str | None = None
    """A GPU for each run at a time, such as 0,1."""
    out_dir: Path = Path("results")
    """Where the tables and figures go."""
    format: plot.Format = "png"
    """The figures' file format."""
    table_format: str = "simple"
    """Of the printed table: one of tabulate's, such as github or latex_booktabs."""

    def __post_init__(self) -> None:
        tables.check_format(self.table_format)
        runs = len(self.widths) * len(self.depths) * len(self.seeds)
        require(
            0 < runs <= _MOST_RUNS,
            f"--widths, --depths and --seeds must make 1 to {_MOST_RUNS:,} runs",
        )


def _run_row(run: Any) -> Row:
    return {
        "width x depth": f"{run.width} x {run.depth}",
        "seed": run.seed,
        "nparam": cell(run.nparam, ",.0f"),
        "converged loss": cell(run.converged_loss, ".3f"),
        "held-out loss": cell(run.heldout_loss, ".3f"),
        "verdict": run.verdict,
    }


def _beside_the_original(base: NGPTSettings) -> list[str]:
    """Only for the default text and schedule, which are the ones like the original's."""
    if base.tag != f"ngpt_w{base.width}_d{base.depth}_seed{base.seed}":
        return []
    cells = [replace(base, width=w, depth=d, keep_boilerplate=True) for w, d in _ORIGINAL]
    rows = [
        _run_row(run) | {"original study": _ORIGINAL[run.width, run.depth]}
        for run in read_runs(cells)[0].itertuples()
    ]
    return [
        "## With Project Gutenberg's boilerplate",
        "The original study left the licence in its text, where it falls in the held-out fifth. "
        "These runs do too (`ngpt_train.py --keep_boilerplate`), and are no part of the verdicts.",
        tables.render(rows),
    ]


def _report(base: NGPTSettings, cells: list[NGPTSettings], flags: Flags) -> None:
    runs, logs = read_runs(cells)
    require(logs, f"no logs of this grid in {base.log_dir}; train it, or name another --log_dir")
    judged = verdicts.judge(runs)
    names = ["arch", "heads", "head_dim", "context", "batch_size", "lr"]
    names += ["epochs", "steps_per_epoch"]
    shared = ", ".join(f"{name} {getattr(base, name)}" for name in names)
    parts = [
        "# The nGPT grid",
        f"Written by `ngpt_grid.py`, for {shared} on the text with SHA-256 "
        f"{base.text_sha256[:12]}. Losses are in nats per character. Converged loss is the mean "
        f"`val_loss` of the last {verdicts.CONVERGED_EPOCHS} epochs, and held-out loss is over the "
        "whole held-out text at the end.",
        tables.render(map(_run_row, runs.itertuples())),
        "## Verdicts",
        "\n".join(
            f"- **{check}: {result}.** Evidence: {evidence}." for check, result, evidence in judged
        ),
        *_beside_the_original(base),
    ]
    make_folder(flags.out_dir, "--out_dir")
    table = runs[["width", "depth", "seed", *MEASURES, "tag"]]
    tables.write_csv(flags.out_dir / "ngpt_grid.csv", table)
    tables.write_page(flags.out_dir / "ngpt_tables.md", parts)

    # Only the table goes to stdout, so that it can be piped into a paper.
    print(tables.render(map(_run_row, runs.itertuples()), flags.table_format), flush=True)
    with contextlib.redirect_stdout(sys.stderr):
        print(
            "", *(f"{check}: {result} ({evidence})" for check, result, evidence in judged), sep="\n"
        )
        plot.save(figures.depth_figure(runs), flags.out_dir, "fig_ngpt_depth", flags.format)
        curves = figures.curves_figure(runs, logs, base.warmup_steps)
        plot.save(curves, flags.out_dir, "fig_ngpt_curves", flags.format)


@command
def main(argv: Argv = None) -> int:
    flags, passed_on = parse_own_flags(Flags, argv)
    named = {word.partition("=")[0] for word in passed_on}
    for name in ("width", "depth", "seed"):
        require(f"--{name}" not in named, f"the grid sets --{name} itself; use --{name}s")
    base = parse_flags(NGPTSettings, passed_on)
    require(not base.force, "--force is for one run at a time; use another --log_dir")

    grid = itertools.product(
        *(sorted(set(axis)) for axis in (flags.widths, flags.depths, flags.seeds))
    )
    cells = [replace(base, width=width, depth=depth, seed=seed) for width, depth, seed in grid]
    lines = [
        f"ngpt_train.py --width {one.width} --depth {one.depth} --seed {one.seed}"
        + "".join(f" {shlex.quote(word)}" for word in passed_on)
        for one in cells
    ]
    if flags.dry_run:
        print(*lines, sep="\n")
        return 0
    # The largest first, so that no core idles through one long run at the end.
    status = 0 if flags.report_only else worker.run_lines(lines[::-1], flags.jobs, flags.gpus)
    if status in (0, 1):  # a failed run is shown as such; an interrupt just stops
        _report(base, cells, flags)
    return status


if __name__ == "__main__":
    sys.exit(main())
