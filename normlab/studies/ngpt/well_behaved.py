"""Is nGPT well-behaved? Pure functions over a table with a row per run."""

import itertools
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from normlab.support.tables import cell

Result = Literal["pass", "fail", "inconclusive", "incomplete", "not tested"]

DEPTH_PENALTY = 0.04  # the spread between depths that the original study saw
VAL_RISE = 0.15
TRAIN_JUMP = 0.5
BEHIND = 0.15
MEASURES = ["nparam", "converged_loss", "heldout_loss", "verdict", "status"]
MEASURES += ["least_val_loss", "val_rise", "train_jump", "bigram_loss", "converged_train_loss"]


class Verdict(NamedTuple):
    check: str
    result: Result
    evidence: str


def spikes(runs: pd.DataFrame) -> pd.Series:
    jumps = (runs["val_rise"] > VAL_RISE) | (runs["train_jump"] > TRAIN_JUMP)
    return jumps | (runs["status"] == "diverged")


def stalls(runs: pd.DataFrame) -> pd.Series:
    return runs["converged_loss"] >= runs["bigram_loss"]


def with_verdicts(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs with their `size`, and a `verdict`: `ok`, its flags, or why it has no result."""
    runs = runs.reindex(columns=runs.columns.union(MEASURES, sort=False))
    runs["size"] = list(map("{} x {}".format, runs["width"], runs["depth"]))
    is_finished = runs["status"] == "finished"
    numbers = [name for name in MEASURES if name not in ("verdict", "status")]
    runs[numbers] = runs[numbers].astype(float).where(is_finished)
    verdict = pd.Series("ok", runs.index).mask(spikes(runs), "spike")
    verdict = _flagged(verdict, stalls(runs), "stall")
    return runs.assign(verdict=verdict.where(is_finished, runs["status"]))


def beside_simple(runs: pd.DataFrame, simple_losses: list[float]) -> pd.DataFrame:
    """The runs with `over_simple`, against each one's baseline, and with the flag `behind`."""
    gaps = runs["converged_loss"] - np.array(simple_losses, float)
    verdict = _flagged(runs["verdict"], gaps > BEHIND, "behind")
    unjudged = (verdict == "ok") & gaps.isna() & (runs["arch"] != "simple")
    return runs.assign(over_simple=gaps, verdict=verdict.mask(unjudged, "no baseline"))


def _flagged(verdict: pd.Series, where: pd.Series, flag: str) -> pd.Series:
    return verdict.mask(where, verdict + f" {flag}").str.removeprefix("ok ")


def _size_losses(runs: pd.DataFrame) -> pd.DataFrame:
    """Mean converged loss, by width down and depth across. NaN unless every seed finished."""
    by_size = runs.groupby(["width", "depth"])["converged_loss"]
    return by_size.agg(lambda losses: losses.mean(skipna=False)).unstack()


def judge(runs: pd.DataFrame) -> list[Verdict]:
    """A run without a result can hide a failure, so it leaves no check a pass."""
    verdicts = [_depth(runs), _width(runs), _spike(runs), _stall(runs)]
    if lacking := (runs["status"] != "finished").sum():
        note = f"{lacking} of {len(runs)} runs have no result"
        return [
            verdict
            if verdict.result == "fail"
            else Verdict(verdict.check, "incomplete", f"{note}; so far: {verdict.evidence}")
            for verdict in verdicts
        ]
    return verdicts


def _depth(runs: pd.DataFrame) -> Verdict:
    by_size = runs.groupby(["width", "depth"])["converged_loss"]
    seed_spread = by_size.max() - by_size.min()
    found = []
    for width, losses in _size_losses(runs).iterrows():
        for (shallow, base), (deep, loss) in itertools.combinations(losses.dropna().items(), 2):
            gap = loss - base
            spread = max(seed_spread[width, shallow], seed_spread[width, deep])
            evidence = f"at width {width}, depth {deep} is {gap:+.3f} from depth {shallow}"
            evidence += f", and seeds differ by {spread:.3f}" if spread else ""
            blurred = spread >= max(gap, DEPTH_PENALTY) and gap + spread > DEPTH_PENALTY
            found.append((gap > DEPTH_PENALTY and not blurred, blurred, gap, evidence))
    if not found:
        return Verdict("no depth penalty", "not tested", "no width has two depths")
    penalty, blurred, _, evidence = max(found)
    result: Result = "pass"
    if penalty:
        result = "fail"
    elif blurred:
        result = "inconclusive"
    return Verdict("no depth penalty", result, f"at worst, {evidence} (limit +{DEPTH_PENALTY})")


def _width(runs: pd.DataFrame) -> Verdict:
    found = [
        (loss - base, f"at depth {depth}, width {wide} is {loss - base:+.3f} from width {narrow}")
        for depth, losses in _size_losses(runs).items()
        for (narrow, base), (wide, loss) in itertools.pairwise(losses.dropna().items())
    ]
    if not found:
        return Verdict("width helps", "not tested", "no depth has two widths")
    change, evidence = max(found)
    return Verdict("width helps", "pass" if change < 0 else "fail", f"at worst, {evidence}")


def _spike(runs: pd.DataFrame) -> Verdict:
    rise, jump = (
        cell(runs[name].clip(lower=0).max(), ".3f") for name in ("val_rise", "train_jump")
    )
    evidence = (
        f"the largest rise of val_loss is {rise} (limit {VAL_RISE}), "
        f"and of a step's loss {jump} (limit {TRAIN_JUMP})"
    )
    verdict = _unless_any("no spike", runs[spikes(runs)], evidence)
    if verdict.result == "pass" and runs.filter(["could_miss_a_spike"]).eq(True).any(axis=None):
        return Verdict("no spike", "inconclusive", f"the logs have too few rows; {evidence}")
    return verdict


def _stall(runs: pd.DataFrame) -> Verdict:
    evidence = (
        f"the worst converged loss is {cell(runs['converged_loss'].max(), '.3f')}, "
        f"and a bigram model's {cell(runs['bigram_loss'].max(), '.3f')}"
    )
    return _unless_any("no stall", runs[stalls(runs)], evidence)


def _unless_any(check: str, culprits: pd.DataFrame, evidence: str) -> Verdict:
    if culprits.empty:
        return Verdict(check, "pass", evidence)
    names = ", ".join(
        f"{run.width} x {run.depth} seed {run.seed}"
        + (" (diverged)" if run.status == "diverged" else "")
        for run in culprits.itertuples()
    )
    return Verdict(check, "fail", f"{names}; {evidence}")
