"""The metadata that the decoder's layers get beside their input, for one batch of tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.kernels.attention import PackedAttention
from paceline.kernels.float8 import Float8
from paceline.kernels.gradients import GradientSink
from paceline.kernels.rope import Rotation
from paceline.model.balance import Balance
from paceline.model.request_adapters import RequestAdapters
from paceline.runtime.backend import on_device
from paceline.spec.model.rope import Rope


class Attend(Protocol):
    """Attention over q, k and v, each (tokens, heads, head_dim), as `PackedAttention` has it."""

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...


class Recur(Protocol):
    """Gated DeltaNet's convolution and recurrence, as `PackedRecurrence` has them."""

    def __call__(
        self, qkv: Tensor, conv_weight: Tensor, decay: Tensor, beta: Tensor, sizes: list[int]
    ) -> Tensor: ...


class MatmulOptions(NamedTuple):
    """Options for the linear and embedding layers of one forward pass."""

    sink: GradientSink | None = None
    """Accumulates the weights' gradients. If None, autograd does."""
    float8: Float8 | None = None
    adapters: RequestAdapters | None = None
    """Set by the inference engine, where each request has its own adapter."""

    @property
    def block_sink(self) -> GradientSink | None:
        """The sink, or None under torch.compile, where gradients must go through autograd."""
        return None if torch.compiler.is_compiling() else self.sink


class ForwardBatch:
    """RoPE, attention and options for one batch. Not a dataclass, which FSDP would copy."""

    def __init__(
        self,
        rotations: Mapping[str, Rotation],
        attend: Attend,
        recur: Recur | None,
        matmul: MatmulOptions = MatmulOptions(),  # noqa: B008
        balance: Balance | None = None,
        embedded: tuple[Tensor, Tensor] | None = None,
        is_cached: bool = False,
    ) -> None:
        """`embedded` is (positions (n,), embeddings (n, hidden)) to replace those tokens' own.

        `is_cached` says that `attend` is the engine's, which keeps what it is given.
        """
        self.rotations, self.attend, self.recur, self.matmul = rotations, attend, recur, matmul
        self.balance, self.embedded, self.is_cached = balance, embedded, is_cached

    @property
    def angles(self) -> list[Tensor]:
        """The cosines and sines of all its rotations."""
        return [each for rotation in self.rotations.values() for each in rotation]

    def graph_inputs(self) -> tuple[list[Tensor], tuple[object, ...]]:
        """The inputs of a CUDA graph of the blocks: this batch's tensors and host constants."""
        assert isinstance(self.attend, PackedAttention)
        routing = self.balance.tensors if self.balance else ()
        return [*self.angles, *self.attend.tensors, *routing], self.attend.constants


def rotation_for(
    rope: Rope,
    lengths: Sequence[int],
    device: torch.device,
    prefixes: Mapping[int, int] | None = None,
) -> Rotation:
    """RoPE for packed documents. Positions count from 0, or on from a document's shared prefix."""
    starts = {document: lengths[prefix] for document, prefix in (prefixes or {}).items()}
    positions = np.concatenate(
        [np.arange(length, dtype=np.float32) + starts.get(n, 0) for n, length in enumerate(lengths)]
    )
    if rope.depends_on_length:
        each = np.array([rope.frequencies(length) for length in lengths], dtype=np.float32)
        frequencies = np.repeat(each, lengths, axis=0)
    else:
        frequencies = np.array([rope.frequencies(0)], dtype=np.float32)
    return rotation_at(rope, positions, frequencies, device)


def rotation_at(
    rope: Rope,
    positions: NDArray[np.float32],
    frequencies: NDArray[np.float32],
    device: torch.device,
) -> Rotation:
    """RoPE at `positions` (tokens,), for `frequencies` (tokens or 1, rotary_dim / 2)."""
    angles = on_device(positions, device)[:, None] * on_device(frequencies, device)
    return Rotation(angles.cos() * rope.amplitude, angles.sin() * rope.amplitude)
