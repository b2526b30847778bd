"""The task and the MLP in plain PyTorch. This file is the definition; `fast.py` only copies it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from normlab.clamp.settings import ClampSettings


class Split(NamedTuple):
    pairs: Tensor  # (n, 2): a and b
    labels: Tensor  # (n,)


def make_task(settings: ClampSettings) -> tuple[Split, Split]:
    """All p² pairs, shuffled by the seed and cut into a training and a test set."""
    p, cut = settings.p, settings.n_train
    order = torch.randperm(p * p, generator=torch.Generator().manual_seed(settings.seed))
    a, b = order // p, order % p
    labels = {"add": a + b, "sub": a - b, "mul": a * b}[settings.op] % p
    pairs, labels = torch.stack([a, b], dim=1).to(settings.device), labels.to(settings.device)
    return Split(pairs[:cut], labels[:cut]), Split(pairs[cut:], labels[cut:])


class MLP(nn.Module):
    def __init__(self, settings: ClampSettings) -> None:
        super().__init__()
        self.temp = settings.temp
        self.emb = nn.Embedding(settings.p, settings.d_emb)
        self.hidden = nn.Linear(2 * settings.d_emb, settings.d_hid)
        self.out = nn.Linear(settings.d_hid, settings.p)

    def forward(self, pairs: Tensor) -> Tensor:
        both = self.emb(pairs).flatten(1)
        return self.out(torch.relu(self.hidden(both))) / self.temp


def weight_norm(module: nn.Module) -> Tensor:
    """The L2 norm of all its parameters together, biases too."""
    return torch.stack([w.detach().square().sum() for w in module.parameters()]).sum().sqrt()


@torch.no_grad()
def clamp_norm(model: nn.Module, norm: float) -> None:
    factor = norm / weight_norm(model)
    for weight in model.parameters():
        weight.mul_(factor)


class PlainEngine:
    """Logits and the training gradient by autograd, on any device."""

    def __init__(self, model: MLP, train: Split) -> None:
        self.model, self.train = model, train

    @torch.no_grad()
    def logits(self, pairs: Tensor) -> Tensor:
        return self.model(pairs)

    def backward(self) -> None:
        """Set every parameter's `.grad`."""
        self.model.zero_grad()
        nn.functional.cross_entropy(self.model(self.train.pairs), self.train.labels).backward()
