"""Does the simplified nGPT stay well-behaved as its width and depth grow?

    python ngpt_grid.py --widths 32 64 128 --depths 4 8 12

Trains what is missing of the grid, then writes ngpt_grid.csv, ngpt_tables.md, fig_ngpt_depth and
fig_ngpt_curves. Any flag of ngpt_train.py, such as --text or --epochs, is passed on to every run.
"""

import normlab.support.startup

import itertools
import sys
from dataclasses import dataclass

from normlab.ngpt.settings import NGPTSettings
from normlab.reports import curve_figure
from normlab.reports.output import Page, changed, output_for
from normlab.reports.sweep_report import Axes, curves
from normlab.studies.ngpt import reports, well_behaved
from normlab.studies.runner import Changes, Report, Runner, Runs, Study, StudyFlags
from normlab.support import tables
from normlab.support.cli import Argv, command, parse_own_flags, require
from normlab.support.flag_by_flag import parse_each_flag

# The original study's converged losses, on a Gutenberg file with its boilerplate.
_ORIGINAL = {(32, 4): 1.55, (128, 12): 1.34}


@dataclass(frozen=True)
class Flags(StudyFlags):
    """Run the width x depth grid and judge it. Other flags go to ngpt_train.py."""

    widths: tuple[int, ...] = (32, 64, 128)
    """Sizes of the hidden state."""
    depths: tuple[int, ...] = (4, 8, 12)
    """Numbers of layers."""
    seeds: tuple[int, ...] = (0,)
    """Each size is run with each of these."""

    def __post_init__(self) -> None:
        super().__post_init__()
        has_runs = self.widths and self.depths and self.seeds
        require(has_runs, "--widths, --depths and --seeds each need a value")


def _beside_the_original(so_far: Runs) -> list[str]:
    """Our losses beside the original study's, if the text and schedule are the usual ones."""
    if not reports.is_usual(so_far.settings({})):
        return []
    runs = so_far.of({"width": w, "depth": d, "keep_boilerplate": True} for w, d in _ORIGINAL)
    rows = reports.run_table(well_behaved.with_verdicts(runs))
    for row, loss in zip(rows, _ORIGINAL.values(), strict=True):
        row["original study"] = loss
    return [
        "## With Project Gutenberg's boilerplate",
        "The original study left the licence in its text, where it falls in the held-out fifth. "
        "These runs do too (`ngpt_train.py --keep_boilerplate`), and are no part of the verdicts.",
        tables.render(rows),
    ]


def _report(wanted: list[Changes], so_far: Runs) -> Report:
    base = so_far.settings({})
    runs = well_behaved.with_verdicts(so_far.of(wanted))
    names = ["arch", "heads", "head_dim", "context", "batch_size", "lr"]
    names += ["epochs", "steps_per_epoch"]
    shared = ", ".join(f"{name} {getattr(base, name)}" for name in names)
    judged = [
        f"- **{check}: {result}.** Evidence: {evidence}."
        for check, result, evidence in well_behaved.judge(runs)
    ]
    so_far.notes += [line.replace("**", "").removeprefix("- ") for line in judged]
    page: Page = [
        f"The runs have {shared}, on the text with SHA-256 "
        f"{base.text_sha256[:12]}. Losses are in nats per character. Converged loss is the mean "
        "`val_loss` over the last tenth of the steps, and held-out loss is "
        "over the whole held-out text at the end.",
        reports.run_table(runs),
        "## Verdicts",
        "\n".join(judged),
        *_beside_the_original(so_far),
    ]
    depths = runs["depth"].map("depth {}".format)
    widths = runs["width"].map("width {}".format)
    drawn = {
        "fig_ngpt_depth": curves(runs, Axes("depth", "converged_loss", by="width")),
        "fig_ngpt_curves": curve_figure.draw(runs, reports.VAL_LOSS, names=depths, titles=widths),
    }
    table = runs[["width", "depth", "seed", *well_behaved.MEASURES, "tag"]]
    return Report(runs, page, drawn, {"ngpt_grid": table}, page_name="ngpt_tables")


@command
def main(argv: Argv = None) -> int:
    flags, passed_on = parse_own_flags(Flags, argv)
    base = parse_each_flag(NGPTSettings, passed_on)
    for name in ("width", "depth", "seed"):
        require(name not in base, f"the grid sets --{name} itself; use --{name}s")
    require("force" not in base, "--force is for one run at a time; use another --log_dir")

    axes = (sorted(set(axis)) for axis in (flags.widths, flags.depths, flags.seeds))
    wanted: list[Changes] = [
        {"width": width, "depth": depth, "seed": seed}
        for width, depth, seed in itertools.product(*axes)
    ]
    grid = Study("The nGPT grid", lambda _: wanted, lambda so_far: _report(wanted, so_far))
    log_dir = base.get("log_dir", NGPTSettings.log_dir)
    choices = changed(flags, ["widths", "depths", "seeds"]) | reports.choices(base)
    runner = Runner(
        script="ngpt_grid.py",
        studies={"": grid},  # with no name, its report gets no folder of its own
        flags=flags,
        kind=NGPTSettings,
        base=base,
        log_dir=log_dir,
        output=output_for(flags.out_dir, [log_dir], NGPTSettings.log_dir, choices),
    )
    return runner.run([""])


if __name__ == "__main__":
    sys.exit(main())
