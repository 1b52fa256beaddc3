"""All that the decoder is handed beside its input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.kernels.attention import PackedAttention
from paceline.kernels.float8 import Float8
from paceline.kernels.gradients import GradientSink
from paceline.kernels.loss import Head
from paceline.kernels.rope import Rotation
from paceline.model.balance import Balance
from paceline.runtime.backend import on_device
from paceline.spec.model.rope import Rope

ReadOut = Callable[[Tensor, Head], Tensor]
"""Makes the result, such as a loss, from the last hidden states and the output layer."""


Adapt = Callable[[Any, Tensor, Tensor], None]
"""Given a linear layer, its input and its result, it adds each row's adapter to that in place."""


class Attend(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor: ...


class Context:
    """Not a dataclass, since FSDP would look inside one and copy it on every call."""

    def __init__(
        self,
        rotation: Rotation,
        attend: Attend,
        read_out: ReadOut,
        sink: GradientSink | None = None,
        balance: Balance | None = None,
        float8: Float8 | None = None,
        adapt: Adapt | None = None,
        embedded: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`embedded` has the places of the tokens that an adapter has rows for, and those rows."""
        self.embedded = embedded
        self.rotation = rotation
        self.attend = attend
        self.read_out = read_out
        self.sink = sink
        self.balance = balance
        self.float8 = float8
        self.adapt = adapt

    @property
    def tensors(self) -> list[Tensor]:
        """With `constants`, all that the blocks read of one micro-batch: a graph's inputs."""
        assert isinstance(self.attend, PackedAttention)
        return [
            *self.rotation,
            *self.attend.tensors,
            *(self.balance.tensors if self.balance else ()),
        ]

    @property
    def constants(self) -> tuple[object, ...]:
        assert isinstance(self.attend, PackedAttention)
        return self.attend.constants

    @property
    def block_sink(self) -> GradientSink | None:
        """A compiled block can give its gradients only to autograd."""
        return None if torch.compiler.is_compiling() else self.sink


class Documents:
    """What a model from transformers is handed instead."""

    def __init__(
        self, lengths: Sequence[int], read_out: ReadOut, balance: Balance | None = None
    ) -> None:
        self.lengths, self.read_out, self.balance = lengths, read_out, balance


def rotation_for(
    rope: Rope,
    lengths: Sequence[int],
    device: torch.device,
    parents: Mapping[int, int] | None = None,
) -> Rotation:
    """The angles of documents laid end to end. Each counts from 0, or on from its parent."""
    starts = {child: lengths[parent] for child, parent in (parents or {}).items()}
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
    """`frequencies` has a row for each position, or one for all."""
    angles = on_device(positions, device)[:, None] * on_device(frequencies, device)
    return Rotation(angles.cos() * rope.amplitude, angles.sin() * rope.amplitude)
