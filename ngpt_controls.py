"""Does the nGPT verdict mean something? Try rivals, a model that should fail, seeds and sizes.

    python ngpt_controls.py --studies alpha seeds

Trains what is missing, and writes ngpt_controls.csv. Each study has its logs in
logs/ngpt_controls/STUDY, and its tables and figures in the like in results. Any flag of
ngpt_train.py that no study sets, such as --text or --epochs, is passed on to every run.
"""

import normlab.startup

import contextlib
import itertools
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import pandas as pd

from normlab import plot, tables, worker
from normlab.cli import Argv, command, parse_flags, parse_own_flags, require
from normlab.disk import make_folder
from normlab.ngpt.analysis import reports, verdicts
from normlab.ngpt.analysis.outcomes import MEASURES, read_runs
from normlab.ngpt.settings import Arch, NGPTSettings
from normlab.runs.files import run_file

_FOLDER = "ngpt_controls"
_Run = dict[str, Any]  # a trainer's flags


def _run(width: int, depth: int, **flags: object) -> _Run:
    return {"width": width, "depth": depth, **flags}


class _Study(NamedTuple):
    question: str
    report: Callable[[pd.DataFrame, reports.Logs], reports.Report]
    runs: list[_Run]


_GRID = [_run(*size) for size in itertools.product((32, 64, 128), (4, 8, 12))]
_GPU_ONLY = _run(512, 24, batch_size=64, head_dim=64)
_SEARCH = [_run(32, 4, arch="gpt", lr=lr) for lr in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)]
_STUDIES = {
    "gpt_lr": _Study(
        "Which learning rate is fair to gpt?", reports.gpt_lr, [_run(32, 4), *_SEARCH]
    ),
    "archs": _Study(
        "What does the simplification cost, and do the verdicts single out the raw residual?",
        reports.archs,
        [_run(32, 4, arch=arch) for arch in get_args(Arch)]
        + [_run(128, 4, arch=arch) for arch in ("simple", "raw_residual")]
        + [_run(128, 12, arch=arch) for arch in get_args(Arch) if arch != "learned_alpha"]
        # The rate that suits gpt at 32 x 4 can be far too high here, so try the others' as well.
        + [_run(128, 12, arch="gpt", lr=NGPTSettings.lr)],
    ),
    "alpha": _Study(
        "Where does a learned alpha settle?",
        reports.alpha,
        [
            _run(32, depth, **flags)
            for depth in (4, 8, 12)
            for flags in [{}, *({"arch": "learned_alpha", "alpha_init": a} for a in (0.05, 0.3))]
        ],
    ),
    "seeds": _Study(
        "Do depths differ by more than seeds do?",
        reports.seeds,
        [*_GRID, *(_run(32, d, seed=s) for d in (4, 12) for s in (1, 2)), _run(128, 4, seed=1)],
    ),
    "scale": _Study(
        "Does alpha = 1 / L hold beyond the grid?",
        reports.scale,
        [_run(64, 12), _run(64, 24), _run(128, 8), _run(256, 8), _GPU_ONLY],
    ),
}


@dataclass(frozen=True)
class Flags:
    """Run the control studies on nGPT, and report on them. Other flags go to ngpt_train.py."""

    studies: tuple[str, ...] = tuple(_STUDIES)
    """Which ones."""
    dry_run: bool = False
    """Only print the queue lines, of finished runs too. Some of gpt's wait for its search."""
    report_only: bool = False
    """Train nothing, and report on the logs that there are."""
    jobs: int | None = None
    """Runs at a time. Unless given: one per core, or per entry of --gpus."""
    gpus: str | None = None
    """A GPU for each run at a time, such as 0,1. It adds 512 x 24 to the study `scale`."""
    log_dir: Path = Path("logs")
    """The grid's logs, which the studies reuse, are in ngpt under it. Their own go beside that."""
    out_dir: Path = Path("results")
    """The tables and figures go in it, and in folders under it."""
    format: plot.Format = "png"
    """The figures' file format."""
    table_format: str = "simple"
    """Of the printed tables: one of tabulate's, such as github or latex_booktabs."""

    def __post_init__(self) -> None:
        tables.check_format(self.table_format)
        known = self.studies and set(self.studies) <= set(_STUDIES)
        require(known, f"--studies takes one or more of {', '.join(_STUDIES)}")


def _filed(run: _Run, base: NGPTSettings, flags: Flags) -> NGPTSettings:
    """A run that several studies need has one home: the grid's folder, or the first study's."""
    homes = {"ngpt": _GRID} | {f"{_FOLDER}/{name}": one.runs for name, one in _STUDIES.items()}
    own = replace(base, **run)
    held = (home for home, runs in homes.items() if own in (replace(base, **r) for r in runs))
    return replace(own, log_dir=flags.log_dir / next(held, f"{_FOLDER}/archs"))


def _fair_lr(base: NGPTSettings, flags: Flags) -> float | None:
    """gpt's best learning rate, once its search has ended."""
    search, _ = read_runs([_filed(run, base, flags) for run in _SEARCH])
    losses = search.set_index("lr")["converged_loss"].dropna()
    ended = search["status"].isin(["finished", "diverged"]).all()
    return float(losses.idxmin()) if ended and len(losses) else None


def _plan(base: NGPTSettings, flags: Flags) -> dict[str, list[NGPTSettings]]:
    """Each study's runs. Those of `archs` with gpt are left out until the search has ended."""
    fair_lr = _fair_lr(base, flags)
    plan: dict[str, list[NGPTSettings]] = {}
    for name in ["gpt_lr"] * ("archs" in flags.studies) + list(flags.studies):
        plan[name] = []
        for run in _STUDIES[name].runs:
            if run.get("arch") == "gpt" and "lr" not in run:
                if fair_lr is None:
                    continue
                run = run | {"lr": fair_lr}
            settings = _filed(run, base, flags)
            if run != _GPU_ONLY or flags.gpus or run_file(settings, ".csv").exists():
                plan[name].append(settings)
    return plan


def _lines(plan: dict[str, list[NGPTSettings]], base: NGPTSettings, words: list[str]) -> list[str]:
    """gpt first, since its search holds others up; then the largest, so that no core idles."""
    lines = []
    for run in sorted(_distinct(plan), key=lambda r: (r.arch != "gpt", -(r.width**1.5) * r.depth)):
        changed = [f.name for f in fields(run) if getattr(run, f.name) != getattr(base, f.name)]
        own = [f"--{name}={getattr(run, name)}" for name in dict.fromkeys([*changed, "log_dir"])]
        lines.append(shlex.join(["ngpt_train.py", *words, *own]))
    return lines


def _distinct(plan: dict[str, list[NGPTSettings]]) -> list[NGPTSettings]:
    return list(dict.fromkeys(itertools.chain(*plan.values())))


def _report(base: NGPTSettings, flags: Flags) -> None:
    plan = _plan(base, flags)
    # The CSV serves every study, so it keeps the runs of those that were not asked for.
    every = _distinct(_plan(base, replace(flags, studies=tuple(_STUDIES))))
    asked = _distinct(plan)
    runs, logs = read_runs([r for r in every if r in asked or run_file(r, ".csv").exists()])
    require(
        any(run.tag in logs for run in asked),
        f"no logs of these studies in {flags.log_dir}; train them, or name another --log_dir",
    )
    runs = verdicts.beside_simple(runs).set_index("tag", drop=False)
    make_folder(flags.out_dir, "--out_dir")
    names = ["arch", "width", "depth", "seed", *MEASURES, "over_simple", "lr", "alpha_init", "tag"]
    tables.write_csv(flags.out_dir / f"{_FOLDER}.csv", runs[names])

    for name, own in plan.items():
        study, out_dir = _STUDIES[name], flags.out_dir / _FOLDER / name
        report = study.report(runs.loc[[run.tag for run in dict.fromkeys(own)]], logs)
        parts = [f"# {study.question}", "Written by `ngpt_controls.py`."]
        # Only tables go to stdout, so that it can be piped into a paper.
        print(f"\n{name}: {study.question}", file=sys.stderr, flush=True)
        for caption, rows in report.tables.items():
            parts += [caption, tables.render(rows)]
            print(tables.render(rows, flags.table_format), "\n", flush=True)
        make_folder(out_dir, "--out_dir")
        tables.write_page(out_dir / "table.md", parts)
        with contextlib.redirect_stdout(sys.stderr):
            for stem, figure in report.figures.items():
                plot.save(figure, out_dir, stem, flags.format)


@command
def main(argv: Argv = None) -> int:
    flags, passed_on = parse_own_flags(Flags, argv)
    named = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in passed_on}
    for name in ("arch", "alpha_init", "width", "depth", "seed", "lr", "force"):
        require(name not in named, f"the studies take no --{name}; it is for ngpt_train.py")
    base = parse_flags(NGPTSettings, passed_on)
    if flags.dry_run:
        print(*_lines(_plan(base, flags), base, passed_on), sep="\n")
        return 0
    status, done = 0, None
    while not flags.report_only and (lines := _lines(_plan(base, flags), base, passed_on)) != done:
        status, done = worker.run_lines(lines, flags.jobs, flags.gpus), lines
        if status > 1:  # a failed run is shown as such; an interrupt just stops
            return status
    _report(base, flags)
    return status


if __name__ == "__main__":
    sys.exit(main())
