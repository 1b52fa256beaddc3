"""Muon (Jordan et al., 2024), scaled so that AdamW's rates suit it (arXiv 2502.16982)."""

import math
from functools import partial

import torch
from torch import Tensor

from paceline.kernels.matmul import matmul
from paceline.parallel.model import ParallelModel
from paceline.parallel.reshard import WholeMatrices
from paceline.parallel.sharding import local_rows
from paceline.runtime.world import World
from paceline.spec.settings.sections import OptimizerSettings

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2


def orthogonalize(update: Tensor, dtype: torch.dtype) -> Tensor:
    """Orthogonalize an update with Newton-Schulz steps, which bring all singular values near 1."""
    (a, b, c), is_tall = _COEFFICIENTS, update.shape[0] > update.shape[1]
    x = update.T if is_tall else update
    x = (x / x.norm(dim=1).norm().clamp(min=1e-20)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = matmul(x, x.T)
        x = a * x + matmul(b * gram + c * matmul(gram, gram), x)
    step: Tensor = (x.T if is_tall else x).float()
    return step * (_ADAMW_RMS * math.sqrt(max(update.shape)))


class Muon:
    """Updates each Hugging Face matrix as a whole, however it is merged or sharded."""

    def __init__(
        self, model: ParallelModel, settings: OptimizerSettings, world: World, dtype: torch.dtype
    ) -> None:
        self._model, self._settings = model, settings
        self.momenta = {each: torch.zeros_like(local_rows(each)[0]) for each in model.matrices()}
        self._matrices = WholeMatrices((x for x, _ in model.like_weights(self.momenta)), world)
        self._orthogonalize = partial(orthogonalize, dtype=dtype)

    def step(self, lr: float, divisor: Tensor) -> None:
        """Step with Nesterov momentum. The gradients are divided by `divisor`, and then zeroed.

        If that is not finite, nothing else changes.
        """
        settings, updates, is_finite = self._settings, {}, divisor.isfinite()
        rate, decay = is_finite * (1 - settings.momentum), is_finite * (lr * settings.weight_decay)
        for parameter, momentum in self.momenta.items():
            assert parameter.grad is not None
            gradient = updates[parameter] = local_rows(parameter.grad)[0]
            gradient.div_(divisor).masked_fill_(~is_finite, 0)
            gradient.lerp_(momentum.lerp_(gradient, rate), settings.momentum)
        self._matrices.apply(self._orthogonalize, self._model.like_weights(updates))
        for parameter, update in updates.items():
            local_rows(parameter)[0].mul_(1 - decay).addcmul_(update, is_finite, value=-lr)
            update.zero_()
