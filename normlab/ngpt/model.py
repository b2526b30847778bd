"""The simplified nGPT in plain PyTorch. This file is the definition; the kernels only copy it."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Sees the hidden state (batch, position, width) after `depth` layers, and may return a new one.
Edit = Callable[[int, Tensor], Tensor | None]

ROTARY_BASE = 10_000


def norm(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1, eps=1e-12)


def rotary_angles(length: int, head_dim: int) -> Tensor:
    """(position, head_dim / 2)"""
    frequencies = ROTARY_BASE ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    return torch.arange(length)[:, None] * frequencies


@functools.lru_cache(maxsize=4)  # every layer asks for the same
@torch.inference_mode(False)  # or training could not use what sampling had cached
def _rotary_tables(
    length: int, head_dim: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    angles = rotary_angles(length, head_dim)
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def rotate(x: Tensor) -> Tensor:
    """Rotary positions on (..., position, head_dim), pairing the two halves."""
    cos, sin = _rotary_tables(*x.shape[-2:], x.device, x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Gain(nn.Module):
    """A learned factor that starts at `init`. The smaller its `scale`, the faster Adam moves it."""

    def __init__(self, init: float, scale: float, *shape: int) -> None:
        super().__init__()
        self.stored, self.factor = nn.Parameter(torch.full(shape, scale)), init / scale

    def forward(self) -> Tensor:
        return self.stored * self.factor


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim
        self.read = nn.Linear(width, 3 * heads * head_dim, bias=False)
        self.write = nn.Linear(heads * head_dim, width, bias=False)
        self.s_qk = Gain(math.sqrt(head_dim), 1 / math.sqrt(width))

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = self.read(h).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = self.scaled(rotate(q), rotate(k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)
        return self.write(mixed.transpose(1, 2).flatten(2))

    def scaled(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return norm(q) * self.s_qk(), norm(k)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(width, 4 * width, bias=False)
        self.write = nn.Linear(4 * width, width, bias=False)
        self.s_u = Gain(1.0, 1.0)

    def forward(self, h: Tensor) -> Tensor:
        return self.write(F.gelu(self.read(h) * (math.sqrt(h.shape[-1]) * self.s_u())))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int, alpha: float) -> None:
        super().__init__()
        self.attention, self.mlp, self.alpha = Attention(width, heads, head_dim), MLP(width), alpha

    def forward(self, h: Tensor) -> Tensor:
        for sub in (self.attention, self.mlp):
            h = norm(h + self.alpha * (norm(sub(h)) - h))
        return h


class NGPT(nn.Module):
    weight_decay = 0.0  # of the matrices

    def __init__(
        self,
        vocab_size: int,
        width: int,
        depth: int,
        heads: int,
        head_dim: int,
        context: int,
        layer: Callable[[int, int, int, float], nn.Module] = Layer,
    ) -> None:
        super().__init__()
        self.context = context  # the longest text that it is trained on
        self.embedding = nn.Parameter(torch.empty(vocab_size, width).uniform_(-1, 1))
        self.layers = nn.ModuleList(layer(width, heads, head_dim, 1 / depth) for _ in range(depth))
        self.s_z = Gain(1.0, 1 / math.sqrt(width))
        self.normalize_weights()

    def forward(self, tokens: Tensor, edit: Edit | None = None) -> Tensor:
        """From (batch, position) to logits. `edit` is called at depths 0 (the embedding) to L."""
        h = tokens
        for depth, layer in enumerate([self.embed, *self.layers]):
            h = layer(h)
            if edit and (edited := edit(depth, h)) is not None:
                h = edited
        return self.logits(h)

    def embed(self, tokens: Tensor) -> Tensor:
        return norm(F.embedding(tokens, self.embedding))

    def logits(self, h: Tensor) -> Tensor:
        return h @ self.embedding.T * self.s_z()

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Put every matrix back on the sphere, along its width axis. Call it after each step."""
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                along_width = weight.T if name.endswith("write.weight") else weight
                along_width.copy_(norm(along_width))


def cross_entropy(logits: Tensor, windows: Tensor) -> Tensor:
    """A window's targets follow its inputs."""
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class PlainEngine:
    """Logits, losses and gradients by autograd, on any device."""

    def __init__(self, model: NGPT) -> None:
        self.model = model

    def logits(self, tokens: Tensor, edit: Edit) -> Tensor:
        return self.model(tokens, edit)

    def loss(self, windows: Tensor) -> Tensor:
        return cross_entropy(self.model(windows[:, :-1]), windows)

    def backward(self, windows: Tensor) -> Tensor:
        """Add the gradient of the loss to each parameter's `.grad`, and return the loss."""
        loss = self.loss(windows)
        loss.backward()
        return loss.detach()
