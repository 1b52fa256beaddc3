"""This rank's shard of a model, with the same interface in every parallel layout."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from paceline.data.loading.batches import Batch
from paceline.kernels.adamw import sum_of_squares
from paceline.kernels.float8 import Float8
from paceline.kernels.gradients import GradientSink
from paceline.kernels.quantization import compute_copy
from paceline.model.causal_lm import CausalLM, ModelArgs
from paceline.model.forward_batch import MatmulOptions
from paceline.model.implementations import model_class
from paceline.model.router import Router
from paceline.model.slices import LocalSlice, TensorSlice, Writer, fill, quantize, stacks, unstack
from paceline.model.tuning import Tuning
from paceline.parallel.experts import apply_expert_parallel
from paceline.parallel.graphs import CapturedPasses
from paceline.parallel.inputs import Inputs, prepare_inputs
from paceline.parallel.loss import LogProbs, Loss, LossHead
from paceline.parallel.mesh import Mesh
from paceline.parallel.sharding import Sharding, is_first_replica, local_rows
from paceline.parallel.state import LocalState
from paceline.parallel.tensor import TensorParallel
from paceline.planner.pipeline.adapting import Timing
from paceline.runtime.backend import DTYPES, CaptureFailed, backend_of
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World
from paceline.spec.cluster.layout import Layout
from paceline.spec.settings.sections import ParallelSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Totals:
    """Sums over the micro-batches of all ranks."""

    loss: Tensor
    balance: Tensor
    """(layers with experts, 1 + experts): the unweighted balancing loss, summed over tokens, and
    the tokens sent to each expert."""
    float8_tally: Tensor
    """`Float8.tally`, or an empty tensor."""
    log_probs: LogProbs | None
    """If the loss needs them."""


class ParallelModel:
    """This rank's pipeline stages. Every method that runs or reduces them is a collective.

    Each stage is built on the meta device, gets TP, EP, quantization and FSDP, and then memory.
    """

    def __init__(
        self,
        args: ModelArgs,
        world: World,
        settings: ParallelSettings,
        stages: Sequence[range],
        tuning: Tuning,
    ) -> None:
        """`stages` gives each pipeline stage's layers."""
        self.args, self.world, spec = replace(args, device=world.device), world, args.spec
        self._options = settings, stages, tuning
        self._mesh = mesh = Mesh(layout := Layout.parse(settings.layout), world)
        self._float8 = Float8.on(world.device, tuning.float8 == "row") if tuning.float8 else None
        has_experts = bool(spec.moe and spec.is_native)
        self._sharding = Sharding(mesh, settings, args.dtype, has_experts, tuning)
        self._tensor = (
            TensorParallel(mesh, spec, settings.sequence_parallel) if layout.tp > 1 else None
        )
        self.stages = [
            self._build(stages[number], number == len(stages) - 1, tuning)
            for number in range(mesh.pp_rank, len(stages), layout.pp)
        ]
        self._pipeline = None
        if layout.pp > 1:
            from paceline.parallel.pipeline import Pipeline  # PyTorch's imports the compiler

            self._pipeline = Pipeline(self.stages, args, mesh, settings)
        tied = (each.tied_weight() for each in self.stages)
        self._tied_table = next((each for each in tied if each is not None), None)
        is_captured = tuning.cuda_graphs and not args.is_frozen
        self._captured = CapturedPasses(self.stages[0], world.device) if is_captured else None
        self._stacks = [stack for stage in self.stages for stack in stacks(stage)]
        self.trained = {x: slices[0].name for x, slices in self._stacks if x.requires_grad}
        """Each parameter that trains, with the name of the first tensor in it."""
        self._is_replicated = tuning.cuda_graphs and world.size > 1
        """Whether each rank has all the weights, and their gradients are summed without FSDP."""
        local = () if self._sharding.is_used else self.trained
        has_copies = tuning.compute_copies and spec.is_native  # transformers uses autocast
        copy_dtype = args.dtype if has_copies else None
        self._local = LocalState(local, DTYPES[tuning.gradients_dtype], copy_dtype)

    def _build(self, layers: range, is_last: bool, tuning: Tuning) -> CausalLM:
        args, layout = self.args, self._mesh.layout
        stage = model_class(args.spec)(args, layers, is_last)
        dtype = DTYPES[tuning.weights_dtype]
        for each in (each for each in stage.parameters() if each.requires_grad):
            each.data = each.data.to(dtype, memory_format=torch.contiguous_format)
        if self._tensor:
            self._tensor.apply(stage)
        if layout.ep > 1:
            apply_expert_parallel(stage, self._mesh.neighbours(layout.ep))
        if args.lora.base_bits:
            quantize(stage, args.lora.base_bits)
        stage.tune(tuning)
        self._sharding.apply(stage)
        stage.allocate(self.world.device)
        stage.choose_kernels()
        return stage

    def frozen_copy(self) -> "ParallelModel":
        """The model that the run started from, in the same layout."""
        copy = ParallelModel(replace(self.args, is_frozen=True), self.world, *self._options)
        copy.load_initial_weights()
        return copy

    def fill(self, write: Writer) -> None:
        for shard, values in self.weights(copies=True):
            fill(shard, values, write)

    def load_initial_weights(self, only_frozen: bool = False) -> None:
        """Load the run's initial weights; if `only_frozen`, only those that no checkpoint has."""
        if self.args.lora.rank or not only_frozen:
            write = self.stages[0].initial_weights(self.args)
            for shard, values in self.weights(copies=True):
                if not (only_frozen and shard.param.is_adapter):
                    fill(shard, values, write)

    def weights(self, copies: bool = False) -> Iterator[LocalSlice]:
        """This rank's tensor slices. Without `copies`, a replicated slice is on one rank only."""
        return self._local_slices(lambda parameter: parameter, copies)

    def gradients(self, copies: bool = False) -> Iterator[LocalSlice]:
        return self._local_slices(lambda parameter: parameter.grad, copies)

    def trained_weights(self) -> Iterator[LocalSlice]:
        """The slices of the trainable weights, including replicated ones."""
        return self._local_slices(lambda each: each if each.requires_grad else None, copies=True)

    def saved_weights(self) -> Iterator[LocalSlice]:
        """The slices to checkpoint, including replicated ones. LoRA's base model is not saved."""
        return self.trained_weights() if self.args.lora.rank else self.weights(copies=True)

    def matrices(self) -> list[nn.Parameter]:
        """The blocks' matrices that train, without the routers."""
        roles = ("matrix", "lora_a", "lora_b")
        return [x for x, own in self._stacks if x.requires_grad and own[0].param.role in roles]

    def like_weights(self, rows: Mapping[nn.Parameter, Tensor]) -> Iterator[LocalSlice]:
        """Split tensors shaped like some parameters' local shards, such as moments, into slices."""
        for parameter, slices in self._stacks:
            if parameter in rows:
                yield from unstack(slices, rows[parameter], local_rows(parameter)[1])

    def forward_backward(self, batch: Batch, loss: Loss) -> Totals:
        """Run forward and backward, leaving gradients summed over all ranks' micro-batches."""
        inputs, head = self._prepare(batch, loss, is_static=self._captured is not None)
        if self._pipeline:
            losses = self._pipeline.run(inputs, head, backward=True)
        elif self._captured:
            if (replayed := self._from_graphs(inputs, head)) is None:
                return self.forward_backward(batch, loss)
            losses = replayed
        else:
            losses = []
            for each in inputs:
                with phase("forward"):
                    losses.append(self._loss(each, head))
                self._sharding.before_backward(is_last=len(losses) == len(inputs))
                with phase("backward"):
                    losses[-1].backward()
        if self._is_replicated:
            self._mesh.sum_over_ranks(self._local.gradients)
        if self._tensor:
            self._tensor.sum_shared_gradients(self.gradients(copies=True))
        if self._pipeline and self._tied_table is not None and self._tied_table.grad is not None:
            self._pipeline.sum_tied_gradients(local_rows(self._tied_table.grad)[0])
        return self._totals(losses, inputs, head)

    @torch.no_grad()
    def forward(self, batch: Batch, loss: Loss) -> Totals:
        inputs, head = self._prepare(batch, loss)
        if self._pipeline:
            losses = self._pipeline.run(inputs, head, backward=False)
        else:
            losses = [self._loss(each, head) for each in inputs]
        self._sharding.release()
        return self._totals(losses, inputs, head)

    @property
    def warm_ups(self) -> int:
        """The number of micro-batches so far that were slowed by CUDA graph warm-up or capture."""
        return self._captured.warm_ups if self._captured else 0

    def refresh_copies(self) -> None:
        """Update the 16-bit copies of weights changed outside AdamW. Each pass starts with this."""
        self._local.refresh_copies()

    def state_dict(self) -> dict[str, Tensor]:
        """The weights that it computes with, for another decoder on this one device to share."""
        assert self.world.size == 1
        held = self.stages[0].state_dict(keep_vars=True)
        return {name: compute_copy(each).detach() for name, each in held.items()}

    def buffers(self) -> dict[str, Tensor]:
        """Host copies of the tensors that have no gradient, from all pipeline stages."""
        own = {x.name: values.cpu() for x, values in self.weights() if x.param.role == "buffer"}
        return {name: x for theirs in self.world.gather(own) for name, x in theirs.items()}

    @torch.no_grad()
    def update_balancing_biases(self, load: Tensor, rate: Tensor) -> None:
        """Move each expert's bias by `rate` toward an even `load` (MoE layers, experts)."""
        routers, changes = self.stages[0].routers, (load.mean(1, keepdim=True) - load).sign() * rate
        assert routers is not None
        for router in (
            x for stage in self.stages for x in stage.modules() if isinstance(x, Router)
        ):
            router.balancing_bias += changes[routers.names.index(router.prefix)]

    def reschedule(self, timing: Timing | None) -> None:
        """Use a pipeline schedule adapted to `timing`, or the planned one if that is None."""
        assert self._pipeline is not None
        self._pipeline.timing = timing

    def gradient_norm(self) -> Tensor:
        if self._tensor:  # some of a parameter's rows may be copies
            parts = [values for _, values in self.gradients()]
        else:
            parts = [local_rows(x)[0] for x, _ in self._distinct(lambda each: each.grad, False)]
        parts = [each for each in parts if each.numel()]
        squares = sum_of_squares(parts)[0] if parts else torch.zeros((), device=self.world.device)
        return self._mesh.sum_over_ranks(squares).sqrt()

    def zero_grad(self) -> None:
        """Clear gradients that go into no update. An update clears them itself."""
        self._local.gradients.zero_()
        for parameter in self.trained if self._sharding.is_used else ():
            parameter.grad = None

    def _prepare(
        self, batch: Batch, loss: Loss, is_static: bool = False
    ) -> tuple[list[Inputs], LossHead]:
        self.refresh_copies()
        sink = (self._pipeline and self._pipeline.sink) or GradientSink()
        options = self._mesh, MatmulOptions(sink, self._float8), loss.balance_weight, is_static
        inputs = [prepare_inputs(self.stages[0], each, *options) for each in batch.micro_batches]
        log_probs = LogProbs(batch.targets, self._mesh) if loss.needs_log_probs else None
        return inputs, LossHead(loss, self._mesh, self._tensor, sink, log_probs)

    def _loss(self, inputs: Inputs, head: LossHead) -> Tensor:
        (model,) = self.stages
        return head(model(inputs.tokens, inputs.batch), model.output_layer(), inputs.targets)

    def _from_graphs(self, inputs: Sequence[Inputs], head: LossHead) -> list[Tensor] | None:
        """The losses, or None if CUDA graphs have just been disabled and the step must restart."""
        assert self._captured is not None
        try:
            return [self._captured(each, head) for each in inputs]
        except CaptureFailed as failure:
            cause = f"A graph could not be captured ({failure})"
        except torch.OutOfMemoryError:
            cause = "Memory ran out beside the captured graphs"
        logger.warning("%s. Micro-batches now run eagerly, with the same results.", cause)
        self._captured = None
        gc.collect()
        backend_of(self.world.device).empty_cache()
        self.zero_grad()
        if self._float8:
            self._float8.tally.zero_()
        return None

    def _distinct(
        self, pick: Callable[[nn.Parameter], Tensor | None], copies: bool
    ) -> Iterator[tuple[Tensor, Sequence[TensorSlice]]]:
        """The tensors that `pick` gives. Without `copies`, those of the first replica only."""
        for parameter, slices in self._stacks:
            if (tensor := pick(parameter)) is None:
                continue
            is_copy = parameter is self._tied_table and self._mesh.pp_rank > 0
            is_copy |= self._is_replicated and self.world.rank > 0
            if copies or (is_first_replica(tensor) and not is_copy):
                yield tensor, slices

    def _local_slices(
        self, pick: Callable[[nn.Parameter], Tensor | None], copies: bool
    ) -> Iterator[LocalSlice]:
        for tensor, slices in self._distinct(pick, copies):
            for held in unstack(slices, *local_rows(tensor)):
                if copies or self._mesh.tp_rank % held[0].copies == 0:
                    yield held

    @phase("wait")
    def _totals(self, losses: Sequence[Tensor], inputs: Sequence[Inputs], head: LossHead) -> Totals:
        routers, tally = self.stages[0].routers, torch.empty(0)
        shape = (len(routers.names), 1 + routers.experts) if routers else (0, 1)
        sums = torch.zeros(1 + shape[0] * shape[1], device=self.world.device)
        loss, balance = sums[0], sums[1:].view(shape)
        if losses and self._mesh.tp_rank == 0:  # its peers have the same loss
            loss.add_(torch.stack([each.detach() for each in losses]).sum())
        for each in inputs:
            if each.balance:
                balance.add_(each.balance.sums)
        self._mesh.sum_over_ranks(sums)
        if self._float8:
            tally = self._mesh.sum_over_ranks(self._float8.tally.clone())
            self._float8.tally.zero_()
        return Totals(loss, balance, tally, head.log_probs)
