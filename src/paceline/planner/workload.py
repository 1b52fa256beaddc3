"""A workload (what is trained) and a strategy (how it is parallelized)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paceline.planner import catalogue
from paceline.planner.catalogue.framework import Framework
from paceline.planner.cost.flops import FlopCounter
from paceline.spec.cluster.layout import Layout
from paceline.spec.model.model import ModelSpec
from paceline.spec.settings.sections import (
    OBJECTIVES,
    LoraSettings,
    OptimizerSettings,
    Recompute,
    RunSettings,
    ScheduleName,
)


@dataclass(frozen=True)
class Examples:
    """Statistics of the examples of a step."""

    batch_size: int
    mean_tokens: float
    longest: int
    document_tokens: int
    """The length of the document that the mean token is in, which sets attention's cost."""
    target_share: float = 1.0

    @classmethod
    def uniform(cls, batch_size: int, seq_len: int) -> "Examples":
        return cls(batch_size, seq_len, seq_len, seq_len)

    @classmethod
    def like(cls, batch_size: int, sample: Sequence[Sequence[int]], targets: float) -> "Examples":
        """Summarize a `sample`, which has the lengths of the documents in each of some examples."""
        tokens = sum(map(sum, sample))
        squares = sum(length * length for lengths in sample for length in lengths)
        longest, document = max(map(sum, sample)), round(squares / tokens)
        return cls(batch_size, tokens / len(sample), longest, document, targets)

    @property
    def are_alike(self) -> bool:
        return self.mean_tokens > 0.95 * self.longest

    @property
    def tokens(self) -> float:
        return self.batch_size * self.mean_tokens


@dataclass(frozen=True, eq=False)
class Workload:
    """A model, its data and its training options. It hashes by identity, as a cheap cache key."""

    spec: ModelSpec
    examples: Examples
    framework: Framework
    precision: Literal["fp32", "bf16", "fp8"] = "bf16"
    lora: LoraSettings = field(default_factory=LoraSettings)
    flash_attention: bool = True
    compiled: bool = False
    offloads_optimizer: bool = False
    sampler_tp: int | None = None
    """With a colocated sampler, its tensor-parallel size, or 0 for the layout's `tp`."""
    has_frozen_copy: bool = False
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    mlp_tile_tokens: int | None = None
    offloads_activations: bool = False
    reference_share: float = 0.0
    """The share of a run's tokens that a reference model scores beforehand: each pair, once."""

    @property
    def value_bytes(self) -> int:
        """The bytes of an activation, or of a weight in the compute dtype."""
        return 4 if self.precision == "fp32" else 2

    @property
    def weight_bytes(self) -> int:
        """The bytes of a master weight, which the optimizer updates."""
        return 2 if self.optimizer.weights_dtype == "bf16" else 4

    @property
    def gradient_bytes(self) -> int:
        is_narrow = self.optimizer.gradients_dtype == "bf16"
        return 2 if is_narrow else max(self.framework.gradient_bytes, self.value_bytes)

    @property
    def moments_bytes(self) -> int:
        """The bytes of both of a weight's moments."""
        return 4 if self.optimizer.moments_dtype == "bf16" else 8

    @property
    def matrix_bytes(self) -> float:
        """The bytes of a weight in a block's matrix. If quantized, 64 share a scale."""
        return self.lora.base_bits / 8 + 2 / 64 if self.lora.base_bits else self.value_bytes

    @property
    def is_fused(self) -> bool:
        return self.framework.fused or self.compiled or not self.spec.is_gated

    @property
    def selective_keeps(self) -> float:
        return self.framework.selective_keeps if self.flash_attention else 1

    @property
    def flops(self) -> float:
        """The model FLOPs of one step, as MFU counts them."""
        count, length = FlopCounter(self.spec, self.lora), self.examples.document_tokens
        per_token = count([length], 0) / length + count.per_target * self.examples.target_share
        return per_token * self.examples.tokens


def paceline_workload(settings: RunSettings, spec: ModelSpec, examples: Examples) -> Workload:
    """The workload as Paceline trains it. The settings' precision must not be `auto`."""
    training, rl = settings.training, settings.rl
    traits = catalogue.framework("paceline" + "-fallback" * (spec.implementation == "transformers"))
    assert training.precision != "auto" and traits is not None
    return Workload(
        spec,
        examples,
        traits,
        training.precision,
        settings.lora,
        compiled=training.compile,
        offloads_optimizer=training.offload_optimizer,
        sampler_tp=rl.sampler_tp or 0 if training.is_rl and rl.placement == "together" else None,
        has_frozen_copy=bool(rl.kl_weight and not settings.lora.rank),
        optimizer=settings.optimizer,
        mlp_tile_tokens=training.mlp_tile_tokens,
        offloads_activations=training.offload_activations,
        reference_share=OBJECTIVES[training.objective].has_reference / max(training.epochs or 1, 1),
    )


class Strategy(NamedTuple):
    layout: Layout
    micro_batch_tokens: int
    """A budget: examples are never split to meet it."""
    schedule: ScheduleName = "1f1b"
    chunks: int = 1
    recompute: Recompute | float = "none"
    """A number is the share of the blocks' activations to free."""
    zero_stage: int = 3
    """What `fsdp` shards: from 1 the optimizer's state, from 2 gradients, and at 3 weights."""
    sequence_parallel: bool = True
    reshard_after_forward: bool = True
    prefetch: int = 1
    quantize_weights: bool = False
    secondary_shards: bool = False
    gradient_bits: int | None = None
    cuda_graphs: bool = False
    """With graphs, each rank has all the weights, and gradients are summed after the passes."""
    compute_copies: bool = True
    """If False, weights that FSDP does not gather are cast at each use, to save their copies."""

    @property
    def regathers_weights(self) -> bool:
        """Whether each pass gathers weights anew. A pipeline stage keeps them for the step."""
        layout = self.layout
        is_sharded = self.zero_stage == 3 and layout.shards > 1
        return is_sharded and self.reshard_after_forward and layout.pp == 1


def has_compute_copies(workload: Workload, strategy: Strategy) -> bool:
    """Whether Paceline keeps a 16-bit copy of each trained weight. FSDP casts as it gathers."""
    has_fsdp = strategy.layout.needs_fsdp(bool(workload.spec.moe)) and not strategy.cuda_graphs
    is_narrower = workload.value_bytes < workload.weight_bytes
    wants_copies = workload.framework.own_backward and strategy.compute_copies
    return wants_copies and is_narrower and not has_fsdp


class MicroBatches(NamedTuple):
    """The micro-batches of the data-parallel rank that has the most examples."""

    number: int
    mean_tokens: float
    most_tokens: float


def micro_batches(examples: Examples, strategy: Strategy) -> MicroBatches:
    budget, length = strategy.micro_batch_tokens, examples.mean_tokens
    per_rank = math.ceil(examples.batch_size / strategy.layout.data_ranks)
    if examples.are_alike:  # they do not fill a budget that they do not divide
        number = math.ceil(per_rank / max(budget // examples.longest, 1))
        most = math.ceil(per_rank / number) * examples.longest
    else:
        number = min(math.ceil(per_rank * length / budget), per_rank)
        most = max(min(budget, per_rank * examples.longest), examples.longest)
    return MicroBatches(number, per_rank * length / number, most)


class RankWork(NamedTuple):
    """One rank's share of a micro-batch: all that its work on a layer depends on."""

    tokens: float
    """The tokens in the whole micro-batch."""
    tp: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = True
    recompute: Recompute | float = "none"
    cuda_graphs: bool = False
    on_gpu: bool = False
    """Only the time of the adapters' matmuls depends on it."""

    @classmethod
    def of(cls, strategy: Strategy, tokens: float) -> "RankWork":
        layout = strategy.layout
        ways = strategy.sequence_parallel, strategy.recompute, strategy.cuda_graphs
        return cls(tokens, layout.tp, layout.cp, layout.ep, *ways)

    @property
    def rows(self) -> float:
        """The tokens in a layer that `tp` splits."""
        return self.tokens / self.cp

    @property
    def residual_rows(self) -> float:
        """The tokens between such layers."""
        return self.rows / self.tp if self.sequence_parallel else self.rows
