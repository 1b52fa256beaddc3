"""AdamW, with or without Muon, on this rank's rows of the fp32 master weights."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from paceline.parallel.sharding import local_rows
from paceline.runtime import devices
from paceline.runtime.host_memory import HostBuffers
from paceline.spec.settings import OptimizerSettings
from paceline.train.muon import Muon

_OFFLOADED_AT_ONCE = 1 << 24

_Update = Callable[[Sequence[Sequence[Tensor]]], None]
"""Takes (weight, gradient, first moment, second moment) for each of some weights."""


class Optimizer:
    """AdamW works element by element, so it needs to know nothing of how rows are sharded.

    The moments exist from the start, so the first step's memory is that of any other.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        settings: OptimizerSettings,
        offload: bool = False,
        muon: Muon | None = None,
    ) -> None:
        """With `offload`, the moments stay in host memory and visit the device part by part."""
        self._settings, self._muon, momenta = settings, muon, muon.momenta if muon else {}
        own = (each for each in parameters if each not in momenta)
        rows = {each: local for each in own if (local := local_rows(each)[0]).numel()}
        like = [*rows.values()] * 2
        self._host = HostBuffers(like) if offload else None
        self._streams = [devices.SideStream(each.device) for each in like[:2]] if offload else []
        zeros = self._host.tensors if self._host else [torch.zeros_like(each) for each in like]
        self.moments: dict[nn.Parameter, tuple[Tensor, ...]] = {
            each: (zeros[n], zeros[len(rows) + n]) for n, each in enumerate(rows)
        } | {each: (momentum,) for each, momentum in momenta.items()}
        self.steps = 0
        self.before_step: Callable[[], None] = lambda: None
        """Returns once the weights and moments may change."""

    def step(self, lr: float, gradient_norm: Tensor) -> None:
        self.before_step()
        settings = self._settings
        # The fused kernel divides by this as it reads, so clipping costs no pass of its own.
        excess = (gradient_norm / settings.clip_norm).clamp(min=1) if settings.clip_norm else None
        for is_matrix, decay in ((True, settings.weight_decay), (False, 0.0)):
            group = [
                (local_rows(each)[0], _local_gradient(each), *moments)
                for each, moments in self.moments.items()
                if (each.ndim > 1) == is_matrix and len(moments) == 2
            ]
            if group and self._host:
                self._in_parts(group, partial(self._update, lr, decay, excess))
            elif group:
                self._update(lr, decay, excess, group)
        if self._muon:
            self._muon.step(lr, excess)
        self.steps += 1

    def release(self) -> None:
        """Give the moments' memory back, after the last step."""
        self.moments.clear()
        self._host = self._muon = None

    def _update(
        self, lr: float, decay: float, excess: Tensor | None, group: Sequence[Sequence[Tensor]]
    ) -> None:
        weights, gradients, first, second = map(list, zip(*group, strict=True))
        steps = torch.full((len(group),), float(self.steps), device=weights[0].device)
        adamw(
            params=weights,
            grads=gradients,
            exp_avgs=first,
            exp_avg_sqs=second,
            max_exp_avg_sqs=[],
            state_steps=list(steps),
            fused=True,
            grad_scale=excess,
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self._settings.eps,
            maximize=False,
        )

    def _in_parts(self, group: Sequence[Sequence[Tensor]], update: _Update) -> None:
        """Two streams take turns, so that one part comes in while another goes out."""
        device, streams = group[0][0].device, itertools.cycle(self._streams)
        for stream in self._streams:
            stream.follow_current()
        for tensors in group:
            parts = (each.view(-1).split(_OFFLOADED_AT_ONCE) for each in tensors)
            for weight, gradient, *moments in zip(*parts, strict=True):
                with next(streams).in_use():
                    here = [each.to(device, non_blocking=True, copy=True) for each in moments]
                    update([(weight, gradient, *here)])
                    for moment, updated in zip(moments, here, strict=True):
                        moment.copy_(updated, non_blocking=True)
        devices.synchronize(device)


def _local_gradient(parameter: nn.Parameter) -> Tensor:
    assert parameter.grad is not None, "every micro-batch passes through every module"
    return local_rows(parameter.grad)[0]
