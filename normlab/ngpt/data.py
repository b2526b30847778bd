"""A text as tokens: its vocabulary, its split, and the windows that a run trains and is scored on.

A window holds `context + 1` tokens: the inputs, and one more, since each target is the next token.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from normlab.support.cli import require

_VALIDATION_WINDOWS = 64


@dataclass(frozen=True)
class Vocabulary:
    characters: str  # sorted

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> Tensor:
        unknown = "".join(sorted(set(text) - set(self.characters)))
        require(not unknown, f"the model's vocabulary lacks the characters {unknown!r}")
        known, wanted = (
            np.frombuffer(s.encode("utf-32-le"), "<u4") for s in (self.characters, text)
        )
        return torch.from_numpy(np.searchsorted(known, wanted))

    def decode(self, tokens: Tensor) -> str:
        return "".join(self.characters[token] for token in tokens.tolist())


class Data:
    def __init__(self, train: str, held_out: str, context: int) -> None:
        self.vocabulary = Vocabulary("".join(sorted({*train, *held_out})))
        self.train, self.held_out = map(self.vocabulary.encode, (train, held_out))
        self.context = context

    def batch(self, size: int, seed: int, step: int) -> Tensor:
        """Random windows, set by the seed and the step alone, so that resuming needs no state."""
        windows = self.train.unfold(0, self.context + 1, 1)
        return windows[np.random.default_rng([seed, step]).integers(len(windows), size=size)]

    def held_out_windows(self) -> list[Tensor]:
        """Every held-out target once: the whole windows, then a shorter one for what is left."""
        context = min(self.context, len(self.held_out) - 1)
        whole = self.held_out.unfold(0, context + 1, context)
        rest = self.held_out[len(whole) * context :]
        return [whole, rest[None]] if len(rest) > 1 else [whole]

    def validation_windows(self) -> Tensor:
        whole = self.held_out_windows()[0]
        count = min(len(whole), _VALIDATION_WINDOWS)
        return whole[np.linspace(0, len(whole) - 1, count).round().astype(int)]

    def bigram_loss(self) -> float:
        """On the held-out text, of the training text's pair counts with one added to each."""
        size, train, held_out = len(self.vocabulary), self.train.numpy(), self.held_out.numpy()
        seen, asked = np.sort(train[:-1] * size + train[1:]), held_out[:-1] * size + held_out[1:]
        pair_counts = np.searchsorted(seen, asked, "right") - np.searchsorted(seen, asked, "left")
        first_counts = np.bincount(train[:-1], minlength=size)[held_out[:-1]]
        return float(-np.log((pair_counts + 1) / (first_counts + size)).mean())
