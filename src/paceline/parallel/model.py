"""This rank's part of a model, behind calls that are the same on any number of ranks."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from paceline.data.batches import MicroBatch
from paceline.kernels.attention import PackedAttention
from paceline.kernels.gradients import GradientSink, sum_of_squares
from paceline.kernels.loss import TokenLoss, linear_loss
from paceline.model.context import Context, rotation_for
from paceline.model.decoder import Decoder
from paceline.model.pieces import Held, Piece, stacks, unstack
from paceline.parallel.sharding import local_rows, shard
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.settings import LoraSettings

Objective = Callable[[MicroBatch], TokenLoss]


class ParallelModel:
    def __init__(
        self, shape: Architecture, dtype: torch.dtype, lora: LoraSettings, world: World
    ) -> None:
        """Only this rank's part gets memory. `fill` gives it values."""
        self._shape, self._world = shape, world
        self._decoder = Decoder(shape, dtype, lora)
        if world.size > 1:
            shard(self._decoder, init_device_mesh(world.device.type, (world.size,)), dtype)
        self._decoder.to_empty(device=world.device)
        self._stacks = list(stacks(self._decoder))
        self.trained = [parameter for parameter, _ in self._stacks if parameter.requires_grad]
        self.zero_grad()

    def fill(self, write: Callable[[Piece, Tensor], None]) -> None:
        for piece, values in self.weights():
            write(piece, values)

    def weights(self) -> Iterator[Held]:
        """The pieces that this rank answers for. All ranks' make up each tensor exactly once."""
        for parameter, pieces in self._stacks:
            yield from unstack(pieces, *local_rows(parameter))

    def gradients(self) -> Iterator[Held]:
        for parameter, pieces in self._stacks:
            if parameter.grad is not None:
                yield from unstack(pieces, *local_rows(parameter.grad))

    def forward_backward(self, micro_batches: Sequence[MicroBatch], objective: Objective) -> Tensor:
        """Leave the gradients of all ranks' micro-batches, and return their loss."""
        total = torch.zeros((), device=self._world.device)
        for micro_batch in micro_batches:
            loss = self._loss(micro_batch, objective)
            loss.backward()
            total += loss.detach()
        return self._sum_over_ranks(total)

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[MicroBatch], objective: Objective) -> Tensor:
        """The loss of all ranks' micro-batches."""
        total = torch.stack([self._loss(each, objective) for each in micro_batches]).sum()
        if isinstance(self._decoder, FSDPModule):
            self._decoder.reshard()  # or the root would keep these weights past the next update
        return self._sum_over_ranks(total)

    def gradient_norm(self) -> Tensor:
        squares = sum_of_squares([values for _, values in self.gradients()], self._world.device)
        return self._sum_over_ranks(squares).sqrt()

    def zero_grad(self) -> None:
        """Gradients keep their memory. Made amid the activations, they would fragment the heap."""
        for parameter in self.trained:
            if isinstance(parameter, DTensor):
                parameter.grad = None  # FSDP makes a new one in any case
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad.zero_()

    def _loss(self, micro_batch: MicroBatch, objective: Objective) -> Tensor:
        device, sink = self._world.device, GradientSink()
        tokens, rows, targets = (
            torch.from_numpy(array).to(device, non_blocking=True)
            for array in (micro_batch.tokens, micro_batch.target_rows, micro_batch.target_ids)
        )

        def read_out(hidden: Tensor, head: Tensor) -> Tensor:
            token_loss = objective(micro_batch)
            return linear_loss(hidden.index_select(0, rows), head, targets, token_loss, sink=sink)

        rotation = rotation_for(self._shape.rope, micro_batch.lengths, device)
        context = Context(rotation, PackedAttention(micro_batch.lengths, device), read_out, sink)
        loss: Tensor = self._decoder(tokens, context)
        return loss

    def _sum_over_ranks(self, value: Tensor) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(value)
        return value
