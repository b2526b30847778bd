"""Does the nGPT verdict mean something? Try rivals, a model that should fail, seeds and sizes.

    python ngpt_controls.py --studies alpha seeds

Trains what is missing, and writes ngpt_controls.csv. Each study has its logs in
logs/ngpt_controls/STUDY, and its tables and figures in the like in results. Any flag of
ngpt_train.py that no study sets, such as --text or --epochs, is passed on to every run.
"""

import normlab.support.startup

import itertools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from normlab.ngpt.settings import Arch, NGPTSettings
from normlab.ngpt.text import datasets
from normlab.reports.output import Output, output_for
from normlab.studies.ngpt import against_gpt, best_rate, does_it_scale, reports, rival_archs
from normlab.studies.ngpt.well_behaved import MEASURES
from normlab.studies.runner import Changes, Runner, Runs, Study, StudyFlags
from normlab.support.cli import Argv, command, parse_own_flags, require
from normlab.support.flag_by_flag import parse_each_flag

_FOLDER = "ngpt_controls"


def _run(width: int, depth: int, **changes: object) -> Changes:
    return {"width": width, "depth": depth, **changes}


_GRID = [_run(*size) for size in itertools.product((32, 64, 128), (4, 8, 12))]
_SEARCH = [_run(32, 4, arch="gpt", lr=lr) for lr in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)]


def _rivals(so_far: Runs) -> list[Changes]:
    """gpt joins them at its best learning rate, once its search has ended."""
    others = [arch for arch in get_args(Arch) if arch != "gpt"]
    small = [_run(32, 4, arch=arch) for arch in others]
    wide = [_run(128, 4, arch=arch) for arch in ("simple", "raw_residual")]
    large = [_run(128, 12, arch=arch) for arch in others if arch != "learned_alpha"]
    if not math.isnan(lr := best_rate.best(so_far.of(_SEARCH))):
        small.append(_run(32, 4, arch="gpt", lr=lr))
        large.append(_run(128, 12, arch="gpt", lr=lr))
    # The rate that suits gpt at 32 x 4 can be far too high there, so try the others' as well.
    return [*small, *wide, *large, _run(128, 12, arch="gpt")]


def _larger_sizes(so_far: Runs) -> list[Changes]:
    runs = [_run(64, 12), _run(64, 24), _run(128, 8), _run(256, 8)]
    gpu_only = _run(512, 24, batch_size=64, head_dim=64)
    if so_far.has_gpu or so_far.find(so_far.settings(gpu_only))["folder"]:
        runs.append(gpu_only)
    return runs


_ALPHAS: list[dict[str, Any]] = [
    {},  # simple, whose alpha is fixed
    {"arch": "learned_alpha", "alpha_init": 0.05},
    {"arch": "learned_alpha", "alpha_init": 0.3},
]
_STUDIES = {
    "gpt_lr": reports.study(
        "Which learning rate is fair to gpt?", reports.table_only, [_run(32, 4), *_SEARCH]
    ),
    "archs": reports.study(
        "What does the simplification cost, and do the verdicts single out the raw residual?",
        rival_archs.archs,
        _rivals,
    ),
    "alpha": reports.study(
        "Where does a learned alpha settle?",
        rival_archs.learned_alpha,
        [_run(32, depth, **changes) for depth in (4, 8, 12) for changes in _ALPHAS],
    ),
    "seeds": reports.study(
        "Do depths differ by more than seeds do?",
        does_it_scale.depth_or_seeds,
        [*_GRID, *(_run(32, d, seed=s) for d in (4, 12) for s in (1, 2)), _run(128, 4, seed=1)],
    ),
    "scale": reports.study(
        "Does alpha = 1 / L hold beyond the grid?", does_it_scale.beyond_the_grid, _larger_sizes
    ),
    "lr": Study(
        "Is nGPT forgiving of the learning rate, and does its best transfer?",
        against_gpt.rates,
        against_gpt.rates_report,
    ),
}


def _on_other_texts(shakespeare: Path | None) -> dict[str, Study]:
    """The studies that run only when named, since not every machine can get their texts."""
    sizes = [_run(64, 4), _run(128, 4), _run(128, 12)]
    austen = {"dataset": "austen", "val_frac": datasets.AUSTEN_VAL_FRAC}
    return {
        "text": reports.study(
            "Is the limit of the loss the model's, or the novel's?",
            does_it_scale.more_text,
            [*sizes, *({**size, **austen} for size in sizes)],
        ),
        "yardstick": against_gpt.beside_nanogpt("How do we compare with nanoGPT?", shakespeare),
    }


def _has_usual_text(base: Changes) -> bool:
    if base.keys() & {"text", "val_text", "dataset", "val_frac", "keep_boilerplate"}:
        return False
    return NGPTSettings().text_sha256 == datasets.NOVEL[False].sha256


@dataclass(frozen=True)
class Flags(StudyFlags):
    """Run the control studies on nGPT, and report on them. Other flags go to ngpt_train.py."""

    studies: tuple[str, ...] | None = None
    """Unless given: all but `text` and `yardstick`, or with --report_only all."""
    shakespeare: Path | None = None
    """The file of tiny shakespeare, to train `yardstick` on."""
    log_dir: Path = Path("logs")
    """The grid's logs, which the studies reuse, are in ngpt under it. Their own go beside that."""


def _write_all_runs(
    so_far: Runs, studies: dict[str, Study], chosen: list[str], output: Output
) -> None:
    """The runs that any study has, and those that the chosen ones still miss."""
    parts = []
    for name, one in studies.items():
        runs = reports.judged(one.needs(so_far), so_far)
        parts.append(runs if name in chosen else runs[runs["status"] != "missing"])
    runs = pd.concat(parts).drop_duplicates("tag")
    names = ["arch", "width", "depth", "seed", *MEASURES, "over_simple", "lr", "alpha_init", "tag"]
    output.write_csv(f"{_FOLDER}.csv", runs[list(dict.fromkeys(names + reports.varying(runs)))])


@command
def main(argv: Argv = None) -> int:
    flags, passed_on = parse_own_flags(Flags, argv)
    base = parse_each_flag(NGPTSettings, passed_on)
    for name in ("arch", "alpha_init", "width", "depth", "seed", "lr", "force"):
        require(name not in base, f"the studies take no --{name}; it is for ngpt_train.py")
    chosen = list(_STUDIES if flags.studies is None else flags.studies)
    if "archs" in chosen:
        chosen.insert(0, "gpt_lr")
    studies = dict(_STUDIES)
    if _has_usual_text(base):
        studies |= _on_other_texts(flags.shakespeare)
        if flags.report_only and flags.studies is None:
            chosen = list(studies)
    else:
        require(
            "text" not in chosen and "yardstick" not in chosen,
            "`text` and `yardstick` choose their own texts, so leave out the text's flags and "
            "any NORMLAB_CORPUS but the novel; give tiny shakespeare as --shakespeare",
        )
    require(
        "yardstick" not in chosen or flags.shakespeare or flags.report_only,
        f"`yardstick` needs --shakespeare with the file {datasets.SHAKESPEARE_SOURCE}",
    )
    output = output_for(flags.out_dir, [flags.log_dir], Path("logs"), reports.choices(base))
    runner = Runner(
        script="ngpt_controls.py",
        studies=studies,
        flags=flags,
        kind=NGPTSettings,
        base=base,
        log_dir=flags.log_dir / _FOLDER,
        reuses=[flags.log_dir / "ngpt"],
        output=output.under(_FOLDER),
    )
    return runner.run(chosen, then=lambda so_far: _write_all_runs(so_far, studies, chosen, output))


if __name__ == "__main__":
    sys.exit(main())
