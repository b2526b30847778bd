"""Both models as one form, which is all that the kernels know.

Only 2p distinct vectors enter either. So a pair's hidden pre-activation is a sum of rows from small
tables, one for each of the MLP's operands or of the transformer's heads.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normlab.clamp.transformer import Transformer
from normlab.kernels.clamp.block_kernels import HEADS
from normlab.kernels.simd import LANES


class Folded(NamedTuple):
    """Table t is `inputs[t] @ first[:, t's share of the columns].T`."""

    inputs: Tensor  # (table, row, size); the MLP's two tables share one (row, size)
    first: Tensor
    first_bias: Tensor
    out: Tensor
    last: Tensor  # the MLP's bias of the logits, or the transformer's (head, row) scores


def weights(model: Any) -> Folded:
    if isinstance(model, Transformer):
        return _transformer(model)
    hidden, out = model.hidden, model.out
    return Folded(model.emb.weight, hidden.weight, hidden.bias, out.weight, out.bias)


def _transformer(model: Transformer) -> Folded:
    """A head's shares add up to 1, so scores and values can be relative to those of =."""
    emb, (first, second, last) = model.emb.weight, model.positions.weight
    numbers, equals = emb[:-1], emb[-1] + last
    inputs = torch.cat([numbers + (first - equals), numbers + (second - equals)])
    q, k = model.q(equals).view(HEADS, 1, -1), model.k.weight.unflatten(0, (HEADS, -1))
    scores = (q @ k).squeeze(1) / math.sqrt(q.shape[-1]) @ inputs.T
    values = model.v(inputs).unflatten(1, (HEADS, -1)).transpose(0, 1)

    # The residual stream is read by the hidden layer, and from the next whole vector on by `out`.
    gap = torch.zeros(-model.hidden.out_features % LANES, len(equals))
    readers = torch.cat([model.hidden.weight, gap, model.out.weight])
    bias = readers @ (equals + model.o(model.v(equals)))
    out = model.out.weight @ model.back.weight
    return Folded(values, readers @ model.o.weight, bias, out, scores)
