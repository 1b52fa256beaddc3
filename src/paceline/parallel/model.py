"""This rank's part of a model, behind calls that are the same in every layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from paceline.data.batches import MicroBatch
from paceline.kernels.float8 import Float8
from paceline.kernels.gradients import GradientSink, sum_of_squares
from paceline.model.context import Context, Documents
from paceline.model.decoder import Decoder
from paceline.model.foreign import ForeignModel
from paceline.model.layers import Linear
from paceline.model.pieces import Held, Piece, fill, stacks, unstack
from paceline.parallel.experts import spread_experts
from paceline.parallel.inputs import Inputs, Objective
from paceline.parallel.mesh import Mesh
from paceline.parallel.pipeline import Pipeline
from paceline.parallel.sharding import Sharding, is_first_replica, local_rows
from paceline.parallel.tensor import TensorParallel
from paceline.parallel.tuning import Tuning
from paceline.planner.adapting import Timing
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.layout import Layout
from paceline.spec.settings import LoraSettings, ParallelSettings


@dataclass(frozen=True)
class Totals:
    """Sums over the micro-batches of all ranks."""

    loss: Tensor
    balance_loss: Tensor
    """Unweighted, and summed over tokens and layers."""
    expert_load: Tensor
    """(layers with experts, experts): the tokens sent to each."""
    float8_tally: Tensor | None


class ParallelModel:
    """Each stage is built without memory, is split, packed and sharded, and only then allocated.

    All ranks call together whatever runs the model or sums over it.
    """

    def __init__(
        self,
        model: Architecture | ForeignModel,
        dtype: torch.dtype,
        lora: LoraSettings,
        world: World,
        settings: ParallelSettings,
        stages: Sequence[range],
        tuning: Tuning,
        is_frozen: bool = False,
    ) -> None:
        """`stages` gives each pipeline stage's layers. `fill` gives a decoder's weights values."""
        self._is_frozen, self._is_adapted = is_frozen, lora.rank > 0
        self._world, self._mesh = world, Mesh(Layout.parse(settings.layout), world)
        self._shape = shape = model if isinstance(model, Architecture) else None
        self._experts = shape.experts if shape else None
        self._float8 = Float8.on(world.device, tuning.float8 == "row") if tuning.float8 else None
        self._sharding = Sharding(
            self._mesh, settings, dtype, bool(self._experts), bool(tuning.float8)
        )
        self._tensor: TensorParallel | None = None
        self._pipeline: Pipeline | None = None
        self._tied_table: nn.Parameter | None = None
        self._parts: Sequence[nn.Module]
        if isinstance(model, Architecture):
            self._parts = self._decoders(model, dtype, lora, settings, stages, tuning)
        else:
            model.tune(tuning.recompute, tuning.compile)
            self._sharding.apply(model)
            self._parts = [model.to(world.device)]
        self._inputs = Inputs(shape, self._mesh, self._tensor, self._float8)
        self._stacks = [stack for part in self._parts for stack in stacks(part)]
        self.trained = [parameter for parameter, _ in self._stacks if parameter.requires_grad]
        self.zero_grad()

    def _decoders(
        self,
        shape: Architecture,
        dtype: torch.dtype,
        lora: LoraSettings,
        settings: ParallelSettings,
        stages: Sequence[range],
        tuning: Tuning,
    ) -> list[Decoder]:
        mesh, layout = self._mesh, self._mesh.layout
        parts = [
            Decoder(shape, dtype, lora, stages[stage], is_last=stage == len(stages) - 1)
            for stage in range(mesh.pp_rank, len(stages), layout.pp)
        ]
        if layout.tp > 1:
            self._tensor = TensorParallel(mesh, shape, settings.sequence_parallel)
        if layout.pp > 1:
            self._pipeline = Pipeline(parts, mesh, settings)
        expert_group = mesh.neighbours(layout.ep) if layout.ep > 1 else None
        for part in parts:
            if self._is_frozen:
                part.requires_grad_(False).to(dtype)
            if self._tensor:
                self._tensor.apply(part)
            if expert_group is not None:
                spread_experts(part, expert_group)
            if lora.base_bits:
                part.pack(lora.base_bits)
            part.tune(tuning.recompute, tuning.compile)
            self._sharding.apply(part)
            part.to_empty(device=self._world.device)  # only now does anything take memory
        if shape.tied_embeddings and layout.pp > 1:
            table = parts[0].embedding or parts[-1].head
            if table is not None:  # whichever trains
                self._tied_table = table.weight if table.new_rows is None else table.new_rows
        return parts

    def fill(self, write: Callable[[Piece, Tensor], None]) -> None:
        for piece, values in self.weights(copies=True):
            fill(piece, values, write)

    def weights(self, copies: bool = False) -> Iterator[Held]:
        """The pieces on this rank. Without `copies`, all ranks' make up each tensor once."""
        return self._held(lambda parameter: parameter, copies)

    def gradients(self, copies: bool = False) -> Iterator[Held]:
        return self._held(lambda parameter: parameter.grad, copies)

    def trained_weights(self) -> Iterator[Held]:
        return self._held(lambda each: each if each.requires_grad else None, copies=False)

    def saved_weights(self) -> Iterator[Held]:
        """What a checkpoint holds, with copies. An adapter's base is read again, and not saved."""
        return self._held(
            lambda each: each if each.requires_grad or not self._is_adapted else None, True
        )

    def matrices(self) -> list[nn.Parameter]:
        """The blocks' matrices that train, without the routers."""
        return [
            parameter
            for parameter, (piece, *_) in self._stacks
            if parameter.requires_grad and parameter.ndim == 2 and ".layers." in piece.name
            if not piece.name.endswith(".gate.weight")
        ]

    def like_weights(self, rows: Mapping[nn.Parameter, Tensor]) -> Iterator[Held]:
        """The pieces of tensors that are shaped as this rank's rows of some parameters."""
        for parameter, pieces in self._stacks:
            if parameter in rows:
                yield from unstack(pieces, rows[parameter], local_rows(parameter)[1])

    def forward_backward(self, micro_batches: Sequence[MicroBatch], objective: Objective) -> Totals:
        """Run both passes. The gradients are then the sums over all ranks' micro-batches."""
        inputs = self._prepared(micro_batches, objective)
        if self._pipeline:
            losses = self._pipeline.run(inputs, backward=True)
        else:
            losses = []
            for each in inputs:
                with phase("forward"):
                    losses.append(self._parts[0](*each))
                self._sharding.before_backward(is_last=len(losses) == len(inputs))
                with phase("backward"):
                    losses[-1].backward()
        if self._tensor:
            self._tensor.sum_shared_gradients(self.gradients(copies=True))
        if self._pipeline and self._tied_table is not None and self._tied_table.grad is not None:
            self._pipeline.sum_tied_gradients(local_rows(self._tied_table.grad)[0])
        return self._totals(losses, [context for _, context in inputs])

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[MicroBatch], objective: Objective) -> Totals:
        inputs = self._prepared(micro_batches, objective)
        if self._pipeline:
            losses = self._pipeline.run(inputs, backward=False)
        else:
            losses = [self._parts[0](*each) for each in inputs]
        self._sharding.release()
        return self._totals(losses, [context for _, context in inputs])

    def state_dict(self) -> dict[str, Tensor]:
        """The weights themselves, for another decoder on this one device to share."""
        assert self._world.size == 1
        return self._parts[0].state_dict()

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        layers = [x for part in self._parts for x in part.modules() if isinstance(x, Linear)]
        for layer in layers:
            layer.uses_adapters = False
        try:
            yield
        finally:
            for layer in layers:
                layer.uses_adapters = True

    def reschedule(self, timing: Timing | None) -> None:
        """Have the pipeline follow a schedule that is made for these times, or the planned one."""
        assert self._pipeline is not None
        self._pipeline.timing = timing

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

    def _prepared(
        self, micro_batches: Sequence[MicroBatch], objective: Objective
    ) -> list[tuple[Tensor, Context | Documents]]:
        sink = (self._pipeline and self._pipeline.sink) or GradientSink()
        return [self._inputs(each, objective, sink) for each in micro_batches]

    def _held(self, pick: Callable[[nn.Parameter], Tensor | None], copies: bool) -> Iterator[Held]:
        for parameter, pieces in self._stacks:
            is_tied_copy = parameter is self._tied_table and self._mesh.pp_rank > 0
            tensor = pick(parameter)
            if tensor is not None and (copies or (is_first_replica(tensor) and not is_tied_copy)):
                for held in unstack(pieces, *local_rows(tensor)):
                    if copies or self._mesh.tp_rank % held[0].copies == 0:
                        yield held

    @phase("wait")
    def _totals(self, losses: Sequence[Tensor], contexts: Sequence[object]) -> Totals:
        experts = self._experts
        layers, count = (experts.layers, experts.count) if experts else ((), 0)
        sums = torch.zeros(2 + len(layers) * count, device=self._world.device)
        totals = Totals(sums[0], sums[1], sums[2:].view(len(layers), count), self._take_tally())
        if losses and self._mesh.tp_rank == 0:  # its peers have the same loss
            totals.loss.add_(torch.stack([loss.detach() for loss in losses]).sum())
        for balance in (each.balance for each in contexts if isinstance(each, Context)):
            for layer, (loss, load) in balance.layers.items() if balance else ():
                totals.balance_loss.add_(loss)
                totals.expert_load[layers.index(layer)] += load
        self._sum_over_ranks(sums)
        return totals

    def _take_tally(self) -> Tensor | None:
        if self._float8 is None:
            return None
        tally = self._sum_over_ranks(self._float8.tally.clone())
        self._float8.tally.zero_()
        return tally

    @phase("wait")
    def _sum_over_ranks(self, value: Tensor) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(value)
        return value
