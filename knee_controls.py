"""What really sets the knee? Change one thing at a time, and find the knee and W_c again.

    python knee_controls.py --studies eps temp

Trains what the studies still need, in rounds, since each norm to try depends on the last. Each
study writes its logs to logs/knee_controls/STUDY, and its table and figure to the like in results.
"""

import normlab.startup

import contextlib
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from normlab import plot, tables, worker
from normlab.clamp.analysis import claims_page, reports
from normlab.clamp.analysis.conditions import Condition
from normlab.clamp.analysis.sweep import no_runs, read_sweep
from normlab.clamp.analysis.variants import NAMED_VARIANTS
from normlab.clamp.settings import ClampSettings
from normlab.cli import Argv, command, parse_flags, parse_flags_quickly, require
from normlab.disk import make_folder

_FOLDER = "knee_controls"
_SEEDS = range(3)


class _Arm(NamedTuple):
    """Runs at one setting, for their T alone."""

    name: str
    flags: str
    published: tuple[float | None, ...] = (None, None, None)  # T's median, least and largest


class _Study(NamedTuple):
    question: str
    conditions: tuple[Condition, ...] = ()
    arms: tuple[_Arm, ...] = ()


_STALLED = "--clamp total --norm 100"
_PROTOCOL = (
    "--d_emb 128 --train_frac 0.4 --activation gelu --init fan_in --beta2 0.999 --wd 1 "
    "--no_decay_biases --log_every 25 --stop_acc 0.9 --steps 16000"
)
# From the 16 seeds at p = 97 that the paper's authors released (ClevixLab/grokking-logit-scale).
_PUBLISHED = {
    55.60: (975, 850, 1_125),
    65.41: (1_700, 1_525, 1_900),
    75.22: (5_838, 5_250, 6_175),
    81.77: (11_250, 10_425, 11_625),
}


def _switch(eps: float, step: int, eps_after: float) -> _Arm:
    flags = f"{_STALLED} --eps {eps} --eps_switch_step {step} --eps_after {eps_after} --steps 9000"
    return _Arm(f"{eps:g}, then {eps_after:g} from step {step}", flags)


_STUDIES = {
    "eps": _Study(
        "Does the knee move with eps, while W_c stays?",
        # Above 120 even the baseline soon fails to grok.
        tuple(Condition(f"eps {e:g}", eps=e, highest=120) for e in (1e-6, 1e-7, 1e-8, 1e-9, 1e-10)),
    ),
    "wd": _Study(
        "Does W_c move with the free run's weight decay, while the knee cannot?",
        tuple(Condition(f"wd {wd:g}", free_wd=wd) for wd in (0.3, 1, 3)),
    ),
    "exact_grad": _Study(
        "Is the knee float32's doing, or eps's?",
        (
            Condition("ref"),
            Condition("exact_grad", "--exact_grad"),
            # Rounding keeps the gradient above this eps, which may be why it has no knee.
            Condition("exact_grad, eps 1e-10", "--exact_grad", eps=1e-10, highest=120),
        ),
    ),
    "temp": _Study(
        "Does the knee follow the logit scale at a fixed architecture?",
        tuple(Condition(f"temp {temp:g}", f"--temp {temp}") for temp in (0.5, 1, 2)),
    ),
    "modulus": _Study(
        "Does the knee follow W_c at other moduli?",
        tuple(Condition(f"p {p}", f"--p {p}") for p in (59, 97, 113)),
    ),
    "switch": _Study(
        "At N = 100, does lowering eps rescue a stalled run, and raising it stall a healthy one?",
        arms=(
            _Arm("1e-08 throughout", f"{_STALLED} --steps 16000"),
            *(_switch(1e-8, step, 1e-16) for step in (3000, 6000)),
            _Arm("1e-16 throughout", f"{_STALLED} --eps 1e-16"),
            *(_switch(1e-16, step, 1e-8) for step in (1500, 2500)),
        ),
    ),
    "protocol": _Study(
        "Do we get the grokking times of arXiv 2606.18465, under its protocol?",
        arms=tuple(
            _Arm(f"N = {n:.2f}", f"{_PROTOCOL} --clamp matrices --clamp_from 500 --norm {n}", times)
            for n, times in _PUBLISHED.items()
        ),
    ),
}


@dataclass(frozen=True)
class Flags:
    """Run the control studies on the knee, and report on them."""

    studies: tuple[str, ...] = tuple(_STUDIES)
    """Which ones."""
    dry_run: bool = False
    """Print the next round's queue lines, and do nothing else."""
    report_only: bool = False
    """Train nothing, and report on the logs that there are."""
    jobs: int | None = None
    """Runs at a time. Unless given: one per core, or per entry of --gpus."""
    gpus: str | None = None
    """A GPU for each run at a time, such as 0,1."""
    log_dir: Path = Path("logs")
    """The width sweep's logs, which the studies reuse. Their own go in folders under it."""
    out_dir: Path = Path("results")
    """The tables and figures go in folders under it."""
    format: plot.Format = "png"
    """The figures' file format."""
    table_format: str = "simple"
    """Of the printed tables: one of tabulate's, such as github or latex_booktabs."""

    def __post_init__(self) -> None:
        tables.check_format(self.table_format)
        known = self.studies and set(self.studies) <= set(_STUDIES)
        require(known, f"--studies takes one or more of {', '.join(_STUDIES)}")


def _read(log_dir: Path) -> tuple[pd.DataFrame, list[str]]:
    folders = [log_dir, *(log_dir / _FOLDER / name for name in _STUDIES)]
    folders = [folder for folder in folders if any(folder.glob("*.csv"))]
    return read_sweep(folders, eps=None) if folders else (no_runs(), [])


def _arm_runs(study: _Study, runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each arm and seed, with an empty T if it has not finished."""
    rows = []
    for arm in study.arms:
        for seed in _SEEDS:
            line = f"{arm.flags} --seed {seed}"
            tag = parse_flags_quickly(ClampSettings, line.split()).tag
            rows.append((arm.name, seed, *arm.published, tag, line))
    names = ["arm", "seed", "published", "published_low", "published_high", "tag", "line"]
    found = runs[["tag", "status", "T", "censored"]].drop_duplicates("tag")
    return pd.DataFrame(rows, columns=names).merge(found, "left", on="tag")


def _next_lines(runs: pd.DataFrame, flags: Flags) -> list[str]:
    homes: dict[str, str] = {}  # a run that several studies need goes to the first one's folder
    for name in flags.studies:
        study = _STUDIES[name]
        arms = _arm_runs(study, runs)
        lines = [line for one in study.conditions for line in one.next_lines(runs)]
        for line in [*lines, *arms["line"][~arms["status"].isin(["finished", "diverged"])]]:
            homes.setdefault(line, shlex.quote(str(flags.log_dir / _FOLDER / name)))
    return [f"{line} --log_dir {folder}" for line, folder in homes.items()]


def _report(name: str, runs: pd.DataFrame, flags: Flags) -> None:
    study, out_dir = _STUDIES[name], flags.out_dir / _FOLDER / name
    if study.conditions:
        table = pd.DataFrame(one.summary(runs) for one in study.conditions)
        rows = [reports.knee_row(summary) for summary in table.itertuples()]
        figure = reports.knee_figure(table, [one.pairs(runs) for one in study.conditions])
    else:
        table = _arm_runs(study, runs).drop(columns="line")
        rows = [reports.arm_row(arm, own) for arm, own in table.groupby("arm", sort=False)]
        figure = reports.arm_figure(table)
    due = len(_next_lines(runs, replace(flags, studies=(name,))))
    note = f"Incomplete: {due} runs are due next." if due else ""

    make_folder(out_dir, "--out_dir")
    tables.write_csv(out_dir / "table.csv", table)
    parts = [
        f"# {study.question}",
        f"Written by `knee_controls.py`. {note}".strip(),
        tables.render(rows),
    ]
    tables.write_page(out_dir / "table.md", parts)
    # Only tables go to stdout, so that it can be piped into a paper.
    print(f"\n{name}: {study.question} {note}".rstrip(), file=sys.stderr, flush=True)
    print(tables.render(rows, flags.table_format), flush=True)
    with contextlib.redirect_stdout(sys.stderr):
        plot.save(figure, out_dir, "figure", flags.format)


def _score_claims(runs: pd.DataFrame, flags: Flags) -> None:
    def others(*names: str) -> list[Condition]:
        ref = {"ref", "eps 1e-08", "wd 1", "temp 1", "p 97"}
        return [one for name in names for one in _STUDIES[name].conditions if one.name not in ref]

    groups = {
        "five architectures": [
            Condition(name, f"--d_hid {d_hid} --d_emb {d_emb}", seeds=5)
            for (d_hid, d_emb), name in NAMED_VARIANTS.items()
        ],
        "temperatures and moduli": others("temp", "modulus"),
        "other eps": others("eps"),
        "exact_grad": others("exact_grad"),
        "other wd": others("wd"),
    }
    path = flags.out_dir / _FOLDER / "claims.md"
    path.write_text(claims_page.markdown(runs, groups), encoding="utf-8")
    print(f"wrote {path}", file=sys.stderr)


@command
def main(argv: Argv = None) -> int:
    flags = parse_flags(Flags, argv)
    status, tried = 0, None
    runs, notes = _read(flags.log_dir)
    if flags.dry_run:
        print(*_next_lines(runs, flags), sep="\n")
        return 0
    # The same lines twice over are runs that fail.
    while not flags.report_only and (lines := _next_lines(runs, flags)) not in ([], tried):
        status, tried = max(status, worker.run_lines(lines, flags.jobs, flags.gpus)), lines
        if status > 1:  # a failed run is shown as such; an interrupt just stops
            return status
        runs, notes = _read(flags.log_dir)

    require(len(runs), f"no logs in {flags.log_dir}; train the studies, or name another --log_dir")
    for name in dict.fromkeys(flags.studies):
        _report(name, runs, flags)
    _score_claims(runs, flags)
    print(*notes, sep="\n", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
