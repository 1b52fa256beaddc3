"""The interface of a language model, which Paceline's decoder and transformers' modules share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.data.loading.batches import MicroBatch
from paceline.kernels.loss import Head
from paceline.model.adapter_file import AdapterFile
from paceline.model.balance import Balance, Routers
from paceline.model.forward_batch import Attend, MatmulOptions, Recur
from paceline.model.initialize import initialize
from paceline.model.slices import SlicedModule, TensorSlice, Writer
from paceline.model.tuning import Tuning
from paceline.model.weight_files import WeightFiles
from paceline.runtime import compat
from paceline.spec.model.mixers import MixerSpec
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.source import ModelSource
from paceline.spec.settings.sections import LoraSettings


@dataclass(frozen=True)
class ModelArgs:
    """The arguments that a model is built from."""

    spec: ModelSpec
    dtype: torch.dtype
    """The compute dtype."""
    lora: LoraSettings = field(default_factory=LoraSettings)
    source: ModelSource | None = None
    weights: WeightFiles | None = None
    """If None, the weights are initialized randomly from `seed`."""
    seed: int = 0
    balances_experts: bool = False
    is_frozen: bool = False
    """Whether its own weights are only run, so that they are held in the compute dtype."""
    adapter: AdapterFile | None = None
    """The adapter that its LoRA weights start from."""
    takes_adapters: bool = False
    """Whether an engine may quantize its layers, or give them the adapters of requests."""
    device: torch.device | None = None
    """Where it will run, if that is not the first local device."""


class EngineStep(NamedTuple):
    """The new tokens of an engine's batch, apart from their ids."""

    positions: list[int]
    attend: Attend
    recur: Recur | None
    matmul: MatmulOptions
    embedded: tuple[Tensor, Tensor] | None = None


class ShardingUnits(NamedTuple):
    """The modules that FSDP gathers one at a time. All other weights stay with the root."""

    blocks: list[nn.Module]
    """In execution order."""
    fp32: list[nn.Module]
    """Submodules that are all-gathered in fp32."""


class CausalLM(SlicedModule, ABC):
    """A language model, or one pipeline stage of it, that takes a flat run of packed tokens."""

    description: str
    """A phrase for the log that names the implementation and its kernels."""
    routers: Routers | None
    mixers: Sequence[MixerSpec] | None
    """What calls the engine's caches, in order. If None, the model keeps each sequence's own."""
    pads_documents = False
    """Whether documents are padded to the longest instead of packed."""

    @abstractmethod
    def __init__(self, args: ModelArgs, layers: range, is_last: bool) -> None:
        """Build the pipeline stage with these layers, and with the LM head if `is_last`."""
        super().__init__()

    @classmethod
    def initial_weights(cls, args: ModelArgs) -> Writer:
        """Return a function that writes each tensor slice's initial values."""

        def write(shard: TensorSlice, into: Tensor) -> None:
            if args.weights is None or shard.param.role in ("lora_a", "lora_b"):
                initialize(shard, into, args.seed, args.spec.init_std)
            else:
                args.weights.read(shard, into)
            if args.adapter and shard.param.is_adapter:
                args.adapter.overwrite(shard, into, args.lora.scale)

        return write

    @abstractmethod
    def tune(self, tuning: Tuning) -> None:
        """Apply activation checkpointing, offloading and compilation."""

    @abstractmethod
    def sharding_units(self) -> ShardingUnits: ...

    def allocate(self, device: torch.device) -> None:
        """Allocate the weights on the device, after sharding. Those that have values keep them."""
        self._device = device
        compat.map_tensors(
            self, lambda x: torch.empty_like(x, device=device) if x.is_meta else x.to(device)
        )

    @abstractmethod
    def choose_kernels(self) -> None:
        """Test and choose the attention kernels for training."""

    @abstractmethod
    def prepare(
        self, batch: MicroBatch, matmul: MatmulOptions, balance: Balance | None, is_static: bool
    ) -> Any:
        """Build `forward`'s second argument. If `is_static`, shapes are padded for CUDA graphs."""

    @abstractmethod
    def prepare_step(self, step: EngineStep) -> Any:
        """Build `forward`'s second argument, for a step of the engine."""

    @abstractmethod
    def forward(self, x: Tensor, batch: Any) -> Tensor:
        """Token ids (tokens,), or the prior stage's output, to hidden states (tokens, hidden)."""

    @abstractmethod
    def output_layer(self) -> Head: ...

    def tied_weight(self) -> nn.Parameter | None:
        """This stage's trained copy of an embedding that another stage has too."""
        return None
