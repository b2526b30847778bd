"""Either model as one operation of autograd's, so that any loss can follow."""

from typing import Any

import torch
from torch import Tensor, nn

from normlab.clamp import settings
from normlab.clamp.transformer import Transformer
from normlab.kernels.blueprint import is_on_cpu
from normlab.kernels.clamp import fold
from normlab.kernels.clamp.block_kernels import HEADS
from normlab.kernels.clamp.passes import Passes
from normlab.kernels.compiling import compile_kernels
from normlab.kernels.function import through_kernels


def least_pairs(model: nn.Module) -> int:
    """With fewer, the transformer's tables would cost more than they save."""
    return 4 * model.p if isinstance(model, Transformer) else 1


class ClampKernels:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._passes: Passes | None = None

    def stock_model(self) -> nn.Module:
        """What the settings make at this model's size."""
        model = self.model
        if settings.HEADS != HEADS:
            raise ValueError("the transformer's heads have been edited")
        sizes = {"d_hid": model.hidden.out_features, "d_emb": model.emb.embedding_dim}
        return type(model)(settings.ClampSettings(p=model.out.out_features, **sizes))

    def can_take(self, pairs: Tensor) -> bool:
        if not is_on_cpu(pairs, torch.long) or pairs.ndim != 2:
            return False
        count, operands = pairs.shape
        return operands == 2 and count >= least_pairs(self.model)

    def passes(self, threads: int) -> Passes:
        if self._passes is None or self._passes.threads != threads:
            passes, pair = Passes(self.model, threads), torch.zeros(1, 2, dtype=torch.long)
            with torch.no_grad():
                compile_kernels(lambda: passes.forward(self.model, pair, fold.weights(self.model)))
            self._passes = passes
        return self._passes

    def logits(self, threads: int, pairs: Tensor) -> Tensor:
        if not self.can_take(pairs):
            return self.model(pairs)
        return through_kernels(self.passes(threads), self.model, pairs, fold.weights(self.model))
