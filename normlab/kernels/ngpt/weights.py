"""Folded weights into the kernels' arrays, and their gradients back out."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from normlab.kernels.matrices import padded, transpose
from normlab.kernels.ngpt.dense_kernels import Matrix
from normlab.kernels.simd import Array


def _zeros(rows: int, columns: int) -> Array:
    """Of this very shape, with room beyond each row for the kernels."""
    return padded(rows, columns)[:, :columns]


class Weights:
    """The threads share the values, and each has its own sum of the gradient."""

    def __init__(self, like: Sequence[Tensor], threads: int) -> None:
        values = [(_zeros(*weight.shape), _zeros(*weight.T.shape)) for weight in like]
        self.of_thread = [
            [Matrix(read, write, _zeros(*read.shape)) for read, write in values]
            for _ in range(threads)
        ]

    def load(self, weights: Sequence[Tensor]) -> None:
        self._is_transposed = [not weight.is_contiguous() for weight in weights]
        for weight, matrix in zip(weights, self.of_thread[0], strict=True):
            if weight.is_contiguous():
                matrix.read[:] = weight.numpy(force=True)
                transpose(matrix.read, matrix.write)
            else:
                matrix.write[:] = weight.numpy(force=True).T
                transpose(matrix.write, matrix.read)

    def zero_grad(self, thread: int) -> None:
        for matrix in self.of_thread[thread]:
            matrix.grad[:] = 0

    @np.errstate(all="ignore")  # a diverged run shows in its loss
    def grads(self, divisor: int = 1) -> list[Tensor]:
        return [self._grad(n, divisor) for n in range(len(self._is_transposed))]

    def _grad(self, n: int, divisor: int) -> Tensor:
        """Laid out as its weight is, which spares autograd a slow copy."""
        total = self.of_thread[0][n].grad
        for matrices in self.of_thread[1:]:
            total += matrices[n].grad
        if not self._is_transposed[n]:
            return torch.from_numpy(total / divisor)
        grad = np.empty(total.shape[::-1], np.float32)
        transpose(total, grad)
        grad /= divisor
        return torch.from_numpy(grad.T)
