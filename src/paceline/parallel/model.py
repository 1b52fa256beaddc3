"""This rank's part of a model, behind calls that are the same in every layout."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline.data.loading.batches import MicroBatch
from paceline.kernels.adamw import sum_of_squares
from paceline.kernels.attention import AttentionKernels
from paceline.kernels.flash_attention import choose_attention
from paceline.kernels.float8 import Float8
from paceline.kernels.gradients import GradientSink
from paceline.kernels.packing import compute_copy
from paceline.model.context import Context, Documents
from paceline.model.decoder import Decoder
from paceline.model.foreign import ForeignModel
from paceline.model.layers import Linear
from paceline.model.pieces import Held, Piece, fill, stacks, unstack
from paceline.parallel.experts import spread_experts
from paceline.parallel.graphs import CapturedPasses
from paceline.parallel.inputs import Inputs, Objective
from paceline.parallel.mesh import Mesh
from paceline.parallel.pipeline import Pipeline
from paceline.parallel.sharding import Sharding, is_first_replica, local_rows
from paceline.parallel.state import LocalState
from paceline.parallel.tensor import TensorParallel
from paceline.parallel.tuning import Tuning
from paceline.planner.pipeline.adapting import Timing
from paceline.runtime.backend import DTYPES, CaptureFailed, backend_of
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.cluster.layout import Layout
from paceline.spec.settings.sections import LoraSettings, ParallelSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Totals:
    """Sums over the micro-batches of all ranks."""

    loss: Tensor
    balance: Tensor
    """(layers with experts, 1 + experts): the unweighted balancing loss, summed over tokens, and
    the tokens sent to each expert."""
    float8_tally: Tensor
    """That of `Float8`, or empty."""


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
        self._experts = model.experts
        self._float8 = Float8.on(world.device, tuning.float8 == "row") if tuning.float8 else None
        self._sharding = Sharding(
            self._mesh, settings, dtype, bool(shape and shape.experts), tuning
        )
        self._tensor: TensorParallel | None = None
        self._pipeline: Pipeline | None = None
        self._tied_table: nn.Parameter | None = None
        self._parts: Sequence[nn.Module]
        self.attention: AttentionKernels | None = None
        """The kernels that the decoder's attention runs on."""
        self._captured: CapturedPasses | None = None
        if isinstance(model, Architecture):
            heads = (model.n_heads, model.n_kv_heads, model.head_dim)
            self.attention = choose_attention(world.device, dtype, heads, model.windows)
            self._parts = decoders = self._decoders(model, dtype, lora, settings, stages, tuning)
            if tuning.cuda_graphs and not is_frozen:
                self._captured = CapturedPasses(decoders[0], world.device)
        else:
            model.tune(tuning.recompute, tuning.compile)
            _hold_trained_in(model, DTYPES[tuning.weights_dtype])
            self._sharding.apply(model)
            self._parts = [model.to(world.device)]
        self._inputs = Inputs(
            shape, self._mesh, self._tensor, self._float8, self.attention, self._experts
        )
        self._stacks = [stack for part in self._parts for stack in stacks(part)]
        self.trained = {x: pieces[0].name for x, pieces in self._stacks if x.requires_grad}
        """Each parameter that trains, with the name of the first tensor in it."""
        self._is_replicated = tuning.cuda_graphs and world.size > 1
        """Whether each rank has all the weights, and their gradients are summed without FSDP."""
        local = () if self._sharding.is_used else self.trained
        copied = dtype if shape and tuning.compute_copies else None  # autocast makes its own
        self._local = LocalState(local, DTYPES[tuning.gradients_dtype], copied)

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
            _hold_trained_in(part, DTYPES[tuning.weights_dtype])
            if self._tensor:
                self._tensor.apply(part)
            if expert_group is not None:
                spread_experts(part, expert_group)
            if lora.base_bits:
                part.pack(lora.base_bits)
            long_rows = tuning.mlp_tile_tokens, tuning.offload_activations
            part.tune(tuning.recompute, tuning.compile, *long_rows)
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
        inputs = self._prepared(micro_batches, objective, is_static=self._captured is not None)
        if self._pipeline:
            losses = self._pipeline.run(inputs, backward=True)
        elif self._captured:
            if (replayed := self._from_graphs(inputs)) is None:
                return self.forward_backward(micro_batches, objective)
            losses = replayed
        else:
            losses = []
            for each in inputs:
                with phase("forward"):
                    losses.append(self._parts[0](*each))
                self._sharding.before_backward(is_last=len(losses) == len(inputs))
                with phase("backward"):
                    losses[-1].backward()
        if self._is_replicated:
            self._sum_over_ranks(self._local.gradients)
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

    @property
    def warm_ups(self) -> int:
        """How many micro-batches so far have been slow for getting a graph ready."""
        return self._captured.warm_ups if self._captured else 0

    def refresh_copies(self) -> None:
        """Cast the weights that anything but AdamW has changed. Each pass begins with this."""
        self._local.refresh_copies()

    def state_dict(self) -> dict[str, Tensor]:
        """The weights that it computes with, for another decoder on this one device to share."""
        assert self._world.size == 1
        held = self._parts[0].state_dict(keep_vars=True)
        return {name: compute_copy(each).detach() for name, each in held.items()}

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
        if self._tensor:  # some of a parameter's rows may be copies
            parts = [values for _, values in self.gradients()]
        else:
            parts = [local_rows(x)[0] for x, _ in self._distinct(lambda each: each.grad, False)]
        parts = [each for each in parts if each.numel()]
        squares = sum_of_squares(parts)[0] if parts else torch.zeros((), device=self._world.device)
        return self._sum_over_ranks(squares).sqrt()

    def zero_grad(self) -> None:
        """For gradients that go into no update. An update clears them itself."""
        self._local.gradients.zero_()
        for parameter in self.trained if self._sharding.is_used else ():
            parameter.grad = None

    def _prepared(
        self, micro_batches: Sequence[MicroBatch], objective: Objective, is_static: bool = False
    ) -> list[tuple[Tensor, Context | Documents]]:
        self.refresh_copies()
        sink = (self._pipeline and self._pipeline.sink) or GradientSink()
        return [self._inputs(each, objective, sink, is_static) for each in micro_batches]

    def _from_graphs(self, inputs: Sequence[tuple[Tensor, Any]]) -> list[Tensor] | None:
        """The losses; or None if graphs have been given up, and the step must begin again."""
        assert self._captured is not None
        try:
            return [self._captured(*each) for each in inputs]
        except CaptureFailed as failure:
            cause = f"A graph could not be captured ({failure})"
        except torch.OutOfMemoryError:
            cause = "Memory ran out beside the captured graphs"
        logger.warning("%s. Micro-batches now run eagerly, with the same results.", cause)
        self._captured = None
        gc.collect()
        backend_of(self._world.device).empty_cache()
        self.zero_grad()
        if self._float8:
            self._float8.tally.zero_()
        return None

    def _distinct(
        self, pick: Callable[[nn.Parameter], Tensor | None], copies: bool
    ) -> Iterator[tuple[Tensor, Sequence[Piece]]]:
        """Without `copies`, only the tensors that no earlier data or pipeline rank has too."""
        for parameter, pieces in self._stacks:
            if (tensor := pick(parameter)) is None:
                continue
            is_copy = parameter is self._tied_table and self._mesh.pp_rank > 0
            is_copy |= self._is_replicated and self._world.rank > 0
            if copies or (is_first_replica(tensor) and not is_copy):
                yield tensor, pieces

    def _held(self, pick: Callable[[nn.Parameter], Tensor | None], copies: bool) -> Iterator[Held]:
        for tensor, pieces in self._distinct(pick, copies):
            for held in unstack(pieces, *local_rows(tensor)):
                if copies or self._mesh.tp_rank % held[0].copies == 0:
                    yield held

    @phase("wait")
    def _totals(self, losses: Sequence[Tensor], contexts: Sequence[object]) -> Totals:
        experts, device = self._experts, self._world.device
        shape = (len(experts.layers), 1 + experts.count) if experts else (0, 1)
        sums = torch.zeros(1 + shape[0] * shape[1], device=device)
        totals = Totals(sums[0], sums[1:].view(shape), torch.empty(0))
        if losses and self._mesh.tp_rank == 0:  # its peers have the same loss
            totals.loss.add_(torch.stack([loss.detach() for loss in losses]).sum())
        for each in contexts:
            if isinstance(each, Context | Documents) and each.balance:
                totals.balance.add_(each.balance.sums)
        self._sum_over_ranks(sums)
        if self._float8 is None:
            return totals
        tally = self._sum_over_ranks(self._float8.tally.clone())
        self._float8.tally.zero_()
        return replace(totals, float8_tally=tally)

    @phase("wait")
    def _sum_over_ranks(self, value: Tensor) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(value)
        return value


def _hold_trained_in(model: nn.Module, dtype: torch.dtype) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype, memory_format=torch.contiguous_format)
