"""Every arch as one form, which is all that the fast engine knows.

A sub-module takes h to `Norm(keep * h + gain * Norm(sub(Norm(h))))`, with only some of those Norms.
All other gains are folded into the matrices here, and autograd takes the gradients back out.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normlab.ngpt import archs
from normlab.ngpt.model import NGPT, Layer
from normlab.ngpt.settings import Arch

PER_LAYER = 7  # folded weights
ARCHS: dict[type, Arch] = {
    Layer: "simple",
    archs.OutputGainLayer: "output_gain",
    archs.LearnedAlphaLayer: "learned_alpha",
    archs.FullLayer: "full",
    archs.RawResidualLayer: "raw_residual",
    archs.GPTLayer: "gpt",
}


class Norms(NamedTuple):
    """Which there are."""

    input: bool = False  # of each sub-module, and of the output matrix
    qk: bool = True
    output: bool = True
    sum: bool = True


def norms(model: NGPT) -> Norms:
    if isinstance(model, archs.GPT):
        return Norms(input=True, qk=False, output=False, sum=False)
    return Norms(output=not isinstance(model.layers[0], archs.RawResidualLayer))


def weights(model: NGPT) -> list[Tensor]:
    """The embedding and the output matrix, then those of each layer."""
    vocab_size, width = model.embedding.shape
    folded = [model.embed(torch.arange(vocab_size)), model.logits(torch.eye(width)).T]
    for layer in model.layers:
        folded += layer_weights(layer, width)
    return folded


def layer_weights(layer: Any, width: int) -> list[Tensor]:
    """Attention's read, write and scales of q, its keep and gain, the MLP's read and write, and
    its keep and gain."""
    first, second = (
        torch.stack([share * torch.ones(width) for share in pair]) for pair in _shares(layer)
    )
    return [*_attention(layer.attention), first, *_mlp(layer.mlp), second]


def _shares(layer: Any) -> list[tuple[Any, Any]]:
    """Each sub-module's keep and gain."""
    match layer:
        case archs.GPTLayer():
            return [(1, 1)] * 2
        case archs.RawResidualLayer():
            return [(1, layer.alpha)] * 2
        case archs.OutputGainLayer():
            return [(1 - layer.alpha, layer.alpha * g()) for g in layer.g]
        case archs.LearnedAlphaLayer():
            return [(1 - alpha(), alpha()) for alpha in layer.alphas]
        case archs.FullLayer():
            return [(1 - alpha().abs(), alpha().abs()) for alpha in layer.alphas]
    return [(1 - layer.alpha, layer.alpha)] * 2


def _attention(sub: Any) -> list[Tensor]:
    read, scales = sub.read.weight, torch.ones(1, sub.heads * sub.head_dim)
    match sub:
        case archs.GPTAttention():
            read = read * (math.sqrt(read.shape[1]) * sub.rms_norm())
            scales = scales / math.sqrt(sub.head_dim)
        case archs.FullAttention():
            scales = scales * sub.s_qk() ** 2 * math.sqrt(sub.head_dim)
        case _:
            scales = scales * sub.s_qk()
    return [read, sub.write.weight.T, scales]


def _mlp(sub: Any) -> list[Tensor]:
    match sub:
        case archs.GPTMLP():
            gain = sub.rms_norm()
        case archs.SwiGLU():
            gain = torch.cat([sub.s_u(), sub.s_v()])[:, None]
        case _:
            gain = sub.s_u()
    return [sub.read.weight * (math.sqrt(sub.read.in_features) * gain), sub.write.weight.T]
