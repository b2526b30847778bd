"""Adam with no eps, after Everett et al. (arXiv 2407.05872)."""

import math
from collections.abc import Iterable
from typing import Any

import torch


class AdamAtan2(torch.optim.Optimizer):
    """AdamW, with (4 / pi) atan2(m, sqrt(v)) in place of m / (sqrt(v) + eps).

    The two agree where m is as large as sqrt(v). It is mostly smaller, so at the same rate this
    takes steps about 1.2 times as long as AdamW's, and at most 4 / pi times.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    zeros = torch.zeros_like(weight)
                    state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
                state["step"] += 1
                state["exp_avg"].lerp_(weight.grad, 1 - beta1)
                state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2)
                m = state["exp_avg"] / (1 - beta1 ** state["step"])
                v = state["exp_avg_sq"] / (1 - beta2 ** state["step"])
                weight.mul_(1 - lr * group["weight_decay"])
                weight.sub_(torch.atan2(m, v.sqrt()), alpha=lr * 4 / math.pi)
