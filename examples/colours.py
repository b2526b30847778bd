"""Can "red" be anchored to one axis of nGPT's hidden state, and then be taken out along it?

    python examples/colours.py --anchor both --log_dir mine/colours

The language and the anchor are those of z0u/sca2, experiments 2.1.3 to 2.1.11. A line is
`a + b = c`, where c is the mix of two colours. Lines with a red operand are labelled now and then,
a pull draws them toward the first axis, and a push keeps everything else off it.
"""

import math
import sys
from dataclasses import dataclass
from typing import Literal

import normlab

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

LEVELS = torch.arange(0, 16, 3)
RGB = torch.cartesian_prod(LEVELS, LEVELS, LEVELS)  # token n is the colour RGB[n]
PLUS, EQUALS, LINE_END = 216, 217, 218
REDNESS = RGB[:, 0] / 15 * (1 - RGB[:, 1] / 30 - RGB[:, 2] / 30)
LABEL_CHANCE = 0.04 * REDNESS**8  # that an operand labels its line, on each visit
CONTEXT, LINES = 64, 11  # a window holds ten lines, and the prompt of one more
SOFTNESS = 0.1  # of the pull's minimum


@dataclass(frozen=True, kw_only=True)
class Settings(normlab.RunSettings):
    """Train nGPT to mix colours, with red anchored to its first axis."""

    anchor: Literal["none", "pull", "both"] = "both"
    """No anchor, the pull alone, or the pull and the push."""
    weight: float = 0.1
    """Of the pull, at its peak."""
    width: int = 64
    depth: int = 4
    batch_size: int = 64
    lr: float = 0.01
    steps: int = 3_300


def make_lines() -> tuple[Tensor, Tensor]:
    """To train on, and held out: a fifth of the pairs, each in both orders."""
    a, b = torch.combinations(torch.arange(216), with_replacement=True).T
    mix = (RGB[a] + RGB[b] + 1) // 2
    is_colour = (mix % 3 == 0).all(dim=1)
    a, b, c = a[is_colour], b[is_colour], mix[is_colour] // 3 @ torch.tensor([36, 6, 1])
    is_held_out = torch.randperm(len(a)) < len(a) // 5
    plus, equals, end = (torch.full_like(a, token) for token in (PLUS, EQUALS, LINE_END))
    lines = torch.stack([a, plus, b, equals, c, end], dim=1)
    swapped = torch.stack([b, plus, a, equals, c, end], dim=1)
    train, held_out = (
        torch.cat([lines[part], swapped[part & (a != b)]]) for part in (~is_held_out, is_held_out)
    )
    return train, held_out


def with_cosines(model: normlab.NGPT, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the cosine to the first axis by depth, window and position."""
    states: dict[int, Tensor] = {}
    logits = model(tokens, edit=states.__setitem__)
    return logits, torch.stack([h[..., 0] for h in states.values()])  # each has a norm of 1


def pull(cosines: Tensor, is_labelled: Tensor) -> Tensor:
    """The label does not say which token is red, so a soft minimum lets the model choose."""
    by_line = F.pad(cosines, (0, 2)).unflatten(-1, (LINES, 6))
    distances = 1 - by_line[:, is_labelled, :4]
    soft_minimum = -SOFTNESS * ((-distances / SOFTNESS).logsumexp(dim=-1) - math.log(4))
    return soft_minimum.sum() / max(1, soft_minimum.numel())


def schedules(settings: Settings, step: int) -> tuple[float, float, float]:
    """The learning rate, and the weights of the pull and of the push."""
    done = step / settings.steps
    share = min(done / 0.1, (1 + math.cos(math.pi * max(0, done - 0.1) / 0.9)) / 2)
    lr = settings.lr * (0.01 + 0.99 * share)
    of_pull = np.interp(done, [0, 0.1, 0.9, 1], [0, 1, 1, 0.1]) * (settings.anchor != "none")
    of_push = np.interp(done, [0, 0.9, 1], [2.5, 0.3, 0.03]) * (settings.anchor == "both")
    return lr, settings.weight * float(of_pull), settings.weight * float(of_push)


def without_the_axis(depth: int, h: Tensor) -> Tensor:
    return F.normalize(F.pad(h[..., 1:], (1, 0)), dim=-1)


@torch.no_grad()
def measure(model: normlab.NGPT, held_out: Tensor) -> dict[str, Tensor]:
    lines = held_out.cpu()
    is_red = (REDNESS[lines[:, [0, 2]]] > 0.75).any(dim=1)
    is_right, is_right_without = (
        (model(held_out[:, :4], edit)[:, -1].argmax(dim=-1).cpu() == lines[:, 4]).float()
        for edit in (None, without_the_axis)
    )
    # A line's first token sees nothing but itself.
    _, cosines = with_cosines(model, torch.arange(216, device=held_out.device)[:, None])
    by_colour = cosines.mean(dim=0).flatten().cpu()
    return {
        "match": is_right.mean(),
        "drift": by_colour.mean(),
        "margin": by_colour @ LABEL_CHANCE / LABEL_CHANCE.sum() - by_colour.mean(),
        "red_match_removed": is_right_without[is_red].mean(),
        "other_match_removed": is_right_without[~is_red].mean(),
    }


def train(settings: Settings, run: normlab.Run) -> None:
    lines, held_out = make_lines()
    plain = normlab.NGPT(LINE_END + 1, settings.width, settings.depth, 8, 8, CONTEXT)
    model = normlab.fast(plain.to(settings.device))
    optimizer = torch.optim.Adam(model.parameters(), settings.lr, betas=(0.9, 0.95), fused=True)

    for step in run.steps(model=model, optimizer=optimizer):
        batch = lines[torch.randint(len(lines), (settings.batch_size, LINES))]
        is_labelled = LABEL_CHANCE[batch[..., [0, 2]]].bernoulli().any(dim=-1)
        windows = batch.flatten(1)[:, : CONTEXT + 1].to(settings.device)
        logits, cosines = with_cosines(model, windows[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        lr, of_pull, of_push = schedules(settings, step)
        anchor = of_pull * pull(cosines, is_labelled) + of_push * cosines.square().mean()

        optimizer.zero_grad()
        (loss + anchor).backward()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        model.normalize_weights()
        if (step + 1) % 100 == 0 or step + 1 == settings.steps:
            run.log(step=step + 1, loss=loss, **measure(model, held_out.to(settings.device)))


@normlab.command
def main(argv: list[str] | None = None) -> int:
    return normlab.execute(normlab.parse_flags(Settings, argv), train)


if __name__ == "__main__":
    sys.exit(main())
