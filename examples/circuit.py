"""When does a grokking run form the circuit that it ends with?

    python examples/circuit.py mine/circuit/TAG.csv

From a run's snapshots, this draws the embedding's spectrum and the two measures of progress of
Nanda et al. (arXiv 2301.05217). The model ends up adding by a few key frequencies. The restricted
loss keeps only their part of the logits, and the excluded loss keeps all but their part.
docs/clamp.md has the command for their transformer.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import normlab

import pandas as pd
import torch
import tyro
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

KEY_SHARE = 0.1  # of the strongest frequency's power in the last snapshot
MOST_KEYS = 0.25  # of all frequencies; with more, a memorised table would pass for the circuit


@dataclass(frozen=True)
class Flags:
    """Draw a run's circuit over its training, to reports/ beside its log."""

    log: tyro.conf.Positional[Path]
    """Of a run of clamp_gen.py on a + b, with --save_every."""
    format: Literal["png", "pdf", "svg"] = "png"


def spectrum(model: nn.Module, p: int) -> Tensor:
    """Each frequency's share of the embedding's power, from 1 up."""
    power = torch.fft.rfft(model.get_parameter("emb.weight")[:p], dim=0).abs().square().sum(1)[1:]
    return power / power.sum()


def losses(model: nn.Module, settings: normlab.ClampSettings, key: Tensor) -> dict[str, float]:
    p, (train, test) = settings.p, normlab.make_task(settings)
    logits = model(torch.cartesian_prod(torch.arange(p), torch.arange(p))).double().view(p, p, p)
    # The waves cos and sin of w (a + b) have the same frequency along a and along b.
    is_key = torch.zeros(p, p, 1)
    is_key[key, key] = is_key[-key, -key] = 1
    of_key = torch.fft.ifft2(torch.fft.fft2(logits, dim=(0, 1)) * is_key, dim=(0, 1)).real
    parts = {"training": (logits, train), "test": (logits, test)}
    parts["restricted, on the test set"] = of_key + logits.mean(dim=(0, 1)), test
    parts["excluded, on the training set"] = logits - of_key, train
    return {
        name: F.cross_entropy(table[pairs[:, 0], pairs[:, 1]], labels).item()
        for name, (table, (pairs, labels)) in parts.items()
    }


@normlab.command
@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    flags = normlab.parse_flags(Flags, argv)
    normlab.require(flags.log.suffix == ".csv" and flags.log.is_file(), f"{flags.log} is no log")
    folder, tag = flags.log.parent, flags.log.stem
    runs = normlab.read_runs(folder).query("tag == @tag and script == 'clamp_gen.py'")
    normlab.require(len(runs) and runs["op"].item() == "add", f"{flags.log} is no run on a + b")
    run = runs.iloc[0]
    settings = normlab.ClampSettings(p=int(run.p), train_frac=run.train_frac, seed=int(run.seed))
    snapshots = folder.glob(f"{tag}.step*.weights.pt")
    paths = {int(path.suffixes[-3].removeprefix(".step")): path for path in snapshots}
    normlab.require(paths, "that run has no snapshots; train it with --save_every and --force")
    if (final := folder / f"{tag}.weights.pt").exists():
        paths[int(run.last_step)] = final
    models = {step: normlab.load_weights(paths[step])[0] for step in sorted(paths)}

    spectra = torch.stack([spectrum(model, settings.p) for model in models.values()])
    key = 1 + torch.nonzero(spectra[-1] > KEY_SHARE * spectra[-1].max()).flatten()
    table = pd.DataFrame({step: losses(one, settings, key) for step, one in models.items()}).T
    print(f"{len(key)} key frequencies of {spectra.shape[1]}: {key.tolist()}")
    if len(key) > MOST_KEYS * spectra.shape[1]:
        print("those are too many for the restricted and excluded loss to show a circuit")
        table = table[["training", "test"]]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    image = left.pcolormesh(list(models), range(1, spectra.shape[1] + 1), spectra.T)
    figure.colorbar(image, label="share of the embedding's power")
    left.set(xlabel="step", ylabel="frequency (cycles per p)")
    right.set_prop_cycle(color=["#0072B2", "#E66100", "#009E73", "#CC79A7"])
    right.semilogy(table, label=table.columns)
    right.set(xlabel="step", ylabel="loss (nats)")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    (folder / "reports").mkdir(exist_ok=True)
    figure.savefig(path := folder / f"reports/{tag}.circuit.{flags.format}", dpi=160)
    print(f"wrote {path}")


if __name__ == "__main__":
    sys.exit(main())
