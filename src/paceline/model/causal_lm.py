"""The interface of a language model, which Paceline's decoder and transformers' modules share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.data.loading.batches import MicroBatch
from paceline.kernels.loss import Head
from paceline.model.balance import Balance, Routers
from paceline.model.forward_batch import MatmulOptions
from paceline.model.slices import SlicedModule, Writer
from paceline.model.tuning import Tuning
from paceline.model.weight_files import WeightFiles
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.source import ModelSource
from paceline.spec.settings.sections import LoraSettings


@dataclass(frozen=True)
class ModelArgs:
    """All that a model is built from."""

    spec: ModelSpec
    dtype: torch.dtype
    """What it computes in."""
    lora: LoraSettings = field(default_factory=LoraSettings)
    source: ModelSource | None = None
    weights: WeightFiles | None = None
    """Without these, its weights are random and follow from `seed`."""
    seed: int = 0
    balances_experts: bool = False
    is_frozen: bool = False


class ShardingUnits(NamedTuple):
    """The modules that FSDP gathers one at a time. All other weights stay with the root."""

    blocks: list[nn.Module]
    """In the order that they run."""
    fp32: list[nn.Module]
    """Modules within those that are gathered in fp32."""


class CausalLM(SlicedModule, ABC):
    """A language model, or one pipeline stage of it, that takes a flat run of packed tokens."""

    description: str
    """Whose modules and kernels run, in words."""
    routers: Routers | None
    is_loaded = False
    """Whether it has its initial weights from being built."""
    pads_documents = False
    """Whether each document takes a row as long as the longest."""

    @abstractmethod
    def __init__(self, args: ModelArgs, layers: range, is_last: bool) -> None:
        """The stage with these layers, which has the output layer if it `is_last`."""
        super().__init__()

    @classmethod
    @abstractmethod
    def initial_weights(cls, args: ModelArgs) -> Writer:
        """What gives each slice the values that a run starts from."""

    @abstractmethod
    def tune(self, tuning: Tuning) -> None:
        """Apply activation checkpointing, offloading and compilation."""

    @abstractmethod
    def sharding_units(self) -> ShardingUnits: ...

    @abstractmethod
    def allocate(self, device: torch.device) -> None:
        """Give the weights memory on the device, once they have been sharded."""

    @abstractmethod
    def prepare(
        self, batch: MicroBatch, matmul: MatmulOptions, balance: Balance | None, is_static: bool
    ) -> Any:
        """The second argument of `forward`. If `is_static`, its sizes suit a captured graph."""

    @abstractmethod
    def forward(self, x: Tensor, batch: Any) -> Tensor:
        """Token ids (tokens,), or the prior stage's output, to hidden states (tokens, hidden)."""

    @abstractmethod
    def output_layer(self) -> Head: ...

    def tied_weight(self) -> nn.Parameter | None:
        """This stage's trained copy of an embedding that another stage has too."""
        return None
