"""What does it cost to anchor a concept to a direction in nGPT's residual stream?

    python examples/anchor.py --weight 1 --log_dir mine/anchor

An extra loss pulls the hidden state at vowels toward the first axis, at one depth. The run is
then set beside one with no anchor, both as it is and with that axis removed.
"""

import sys
from dataclasses import dataclass, replace

import ngpt_train
from normlab import NGPT, NGPTSettings, command, parse_flags, read_runs, require

import torch
from torch import Tensor
from torch.nn import functional as F

SHOWN = ["alignment", "alignment_elsewhere", "val_loss", "val_loss_removed"]
SHOWN += ["loss_after_concept", "loss_after_concept_removed"]


@dataclass(frozen=True, kw_only=True)
class Settings(NGPTSettings):
    """Train a small nGPT with a concept anchored to its first axis, and one without."""

    weight: float = 1.0
    """Of the anchor's loss, the mean of 1 - cosine at the concept's characters."""
    concept: str = "aeiouAEIOU"
    """The characters at which the hidden state is pulled."""
    at_depth: int = 1
    """Where it is pulled: from 0, the embedding, to --depth."""
    width: int = 32
    depth: int = 2
    context: int = 64
    epochs: int = 60


def train(settings: Settings) -> int:
    is_concept = torch.tensor([one in settings.concept for one in settings.characters])
    is_concept = is_concept.to(settings.device)

    def anchor_loss(model: NGPT, windows: Tensor, states: list[Tensor]) -> Tensor:
        cosines = F.normalize(states[settings.at_depth], dim=-1)[..., 0]
        here = is_concept[windows[:, :-1]]
        return settings.weight * (1 - cosines[here]).sum() / here.sum().clamp(min=1)

    def without_the_axis(depth: int, h: Tensor) -> Tensor | None:
        if depth != settings.at_depth:
            return None
        rest = F.pad(h[..., 1:], (1, 0))
        return F.normalize(rest, dim=-1) * h.norm(dim=-1, keepdim=True)

    def measure(model: NGPT, windows: Tensor) -> dict[str, Tensor]:
        tokens, targets, states = windows[:, :-1], windows[:, 1:], dict[int, Tensor]()
        losses = F.cross_entropy(model(tokens, states.__setitem__).mT, targets, reduction="none")
        removed = F.cross_entropy(model(tokens, without_the_axis).mT, targets, reduction="none")
        cosines, here = F.normalize(states[settings.at_depth], dim=-1)[..., 0], is_concept[tokens]
        return {
            "alignment": cosines[here].mean(),
            "alignment_elsewhere": cosines[~here].mean(),
            "val_loss_removed": removed.mean(),
            "loss_after_concept": losses[here].mean(),
            "loss_after_concept_removed": removed[here].mean(),
        }

    return ngpt_train.train(settings, extra_loss=anchor_loss, measure=measure)


@command
def main(argv: list[str] | None = None) -> int:
    anchored = parse_flags(Settings, argv)
    require(0 <= anchored.at_depth <= anchored.depth, "--at_depth must be from 0 to --depth")
    is_in_text = set(anchored.concept) & set(anchored.characters)
    require(is_in_text, "the text has none of the characters of --concept")
    plain = replace(anchored, weight=0.0, force=False)
    if status := train(anchored) or train(plain):  # 75, if another process has one of them
        return status

    runs = read_runs(anchored.log_dir).set_index("tag").loc[[plain.tag, anchored.tag]]
    table = runs[[f"final_{name}" for name in SHOWN]].set_axis(SHOWN, axis="columns").T
    table.columns = ["no anchor", f"weight {anchored.weight:g}"]
    table["change"] = table.iloc[:, 1] - table.iloc[:, 0]
    print(table.to_string(float_format="{:.3f}".format))
    return 0


if __name__ == "__main__":
    sys.exit(main())
