"""AdamW on this rank's rows of the fp32 master weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from paceline.parallel.sharding import local_rows
from paceline.spec.settings import OptimizerSettings


class Optimizer:
    """AdamW works element by element, so it needs to know nothing of how rows are sharded.

    The moments exist from the start, so the first step's memory is that of any other.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], settings: OptimizerSettings) -> None:
        self._settings = settings
        rows = {parameter: local_rows(parameter)[0] for parameter in parameters}
        self.moments = {
            parameter: (torch.zeros_like(local), torch.zeros_like(local))
            for parameter, local in rows.items()
            if local.numel()
        }
        self.steps = 0
        self.before_step: Callable[[], None] = lambda: None
        """Returns once the weights and moments may change."""

    def step(self, lr: float, gradient_norm: Tensor) -> None:
        self.before_step()
        settings = self._settings
        # The fused kernel divides by this as it reads, so clipping costs no pass of its own.
        excess = (gradient_norm / settings.clip_norm).clamp(min=1) if settings.clip_norm else None
        for is_matrix, decay in ((True, settings.weight_decay), (False, 0.0)):
            group = [each for each in self.moments if (each.ndim > 1) == is_matrix]
            steps = torch.full((len(group),), float(self.steps), device=gradient_norm.device)
            adamw(
                params=[local_rows(each)[0] for each in group],
                grads=[_local_gradient(each) for each in group],
                exp_avgs=[self.moments[each][0] for each in group],
                exp_avg_sqs=[self.moments[each][1] for each in group],
                max_exp_avg_sqs=[],
                state_steps=list(steps),
                fused=True,
                grad_scale=excess,
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=decay,
                eps=settings.eps,
                maximize=False,
            )
        self.steps += 1


def _local_gradient(parameter: nn.Parameter) -> Tensor:
    assert parameter.grad is not None, "every micro-batch passes through every module"
    return local_rows(parameter.grad)[0]
