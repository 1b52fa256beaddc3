"""AdamW on this rank's rows of the fp32 master weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paceline.parallel.sharding import local_rows
from paceline.spec.settings import OptimizerSettings


class Optimizer:
    def __init__(self, parameters: Sequence[nn.Parameter], settings: OptimizerSettings) -> None:
        self._clip_norm = settings.clip_norm
        # AdamW works element by element, so it needs to know nothing of how rows are sharded.
        self._pairs = [(parameter, local_rows(parameter)[0]) for parameter in parameters]
        rows = [local for _, local in self._pairs if local.numel()]
        groups = [
            {"params": [each for each in rows if each.ndim > 1]},
            {"params": [each for each in rows if each.ndim == 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(
            groups,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def step(self, lr: float, gradient_norm: Tensor) -> None:
        for parameter, local in self._pairs:
            local.grad = None if parameter.grad is None else local_rows(parameter.grad)[0]
        for group in self.adamw.param_groups:
            group["lr"] = lr
        if self._clip_norm:
            # The fused kernel divides by this as it reads, so clipping costs no pass of its own.
            self.adamw.grad_scale = (gradient_norm / self._clip_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.adamw.step()

    def zero_grad(self) -> None:
        for parameter, local in self._pairs:
            parameter.grad = local.grad = None
