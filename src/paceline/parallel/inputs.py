"""Turn a micro-batch into what this rank's part of the decoder is called with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from paceline.data.loading.batches import MicroBatch
from paceline.kernels.attention import AttentionKernels, PackedAttention
from paceline.kernels.float8 import Float8
from paceline.kernels.gradients import GradientSink
from paceline.kernels.logits import Scores
from paceline.kernels.loss import Head, TokenLoss, linear_loss, linear_scores
from paceline.kernels.rope import Rotation
from paceline.model.balance import Balance
from paceline.model.context import Attend, Context, Documents, rotation_for
from paceline.parallel.collectives import plain_all_reduce
from paceline.parallel.context import AttentionOverRanks
from paceline.parallel.graphs import padded_size
from paceline.parallel.mesh import Mesh
from paceline.parallel.tensor import TensorParallel
from paceline.runtime.backend import on_device
from paceline.spec.architecture import Architecture
from paceline.spec.shape import ExpertShape


@dataclass(frozen=True)
class Objective:
    """What a step minimises: for each micro-batch, a loss for each of its targets."""

    token_loss: Callable[[MicroBatch], TokenLoss]
    balance_weight: float = 0.0
    """What each token counts for in the experts' balancing loss."""
    temperature: float = 1.0
    is_local: bool = True
    """Whether a token's loss needs only its own scores. If not, it gets a micro-batch's at once."""


class Inputs:
    def __init__(
        self,
        shape: Architecture | None,
        mesh: Mesh,
        tensor: TensorParallel | None,
        float8: Float8 | None = None,
        attention: AttentionKernels | None = None,
        experts: ExpertShape | None = None,
    ) -> None:
        """Without a `shape`, the inputs are for a model from transformers, with these `experts`."""
        self._experts = shape.experts if shape else experts
        self._float8, self._attention = float8, attention
        self._shape, self._mesh, self._tensor = shape, mesh, tensor
        layout, self._device = mesh.layout, mesh.world.device
        self._context_group = mesh.neighbours(layout.cp, layout.tp) if layout.cp > 1 else None
        self._sum_counts: Callable[[Tensor], Tensor] = lambda counts: counts
        if shape and shape.experts and layout.token_ranks > 1:
            self._sum_counts = partial(plain_all_reduce, group=mesh.neighbours(layout.token_ranks))

    def __call__(
        self, batch: MicroBatch, objective: Objective, sink: GradientSink, is_static: bool = False
    ) -> tuple[Tensor, Context | Documents]:
        """If `is_static`, every size is padded to one of a few, for a graph."""
        static_keys = None
        if is_static:  # the keys' padding belongs to the filler, so there must be some
            batch = batch.padded_to(padded_size(len(batch.tokens) + bool(batch.parents)))
            seen_again = sum(batch.lengths[parent] for parent in batch.parents.values())
            static_keys = padded_size(len(batch.tokens) + seen_again)
        length = len(batch.tokens) // self._mesh.layout.cp
        mine = slice(self._mesh.cp_rank * length, (self._mesh.cp_rank + 1) * length)
        tokens = on_device(batch.tokens[mine], self._device)
        read_out = partial(self._loss, batch, mine, objective, objective.token_loss(batch), sink)
        if self._shape is None:
            return tokens, Documents(
                batch.lengths, read_out, self._balance(batch, objective.balance_weight, False)
            )
        rotation = rotation_for(self._shape.rope, batch.lengths, self._device, batch.parents)
        attend: Attend = PackedAttention(
            batch.lengths, self._device, batch.parents, self._attention, static_keys
        )
        if self._context_group is not None:
            attend = AttentionOverRanks(attend, self._context_group)
        context = Context(
            Rotation(rotation.cos[mine], rotation.sin[mine]),
            attend,
            read_out,
            sink,
            self._balance(batch, objective.balance_weight, is_static),
            self._float8,
        )
        return tokens, context

    def _loss(
        self,
        batch: MicroBatch,
        mine: slice,
        objective: Objective,
        token_loss: TokenLoss,
        sink: GradientSink,
        hidden: Tensor,
        head: Head,
    ) -> Tensor:
        """Of the targets among `mine`: the micro-batch's tokens that this context rank has."""
        first, last = np.searchsorted(batch.target_rows, [mine.start, mine.stop]).tolist()
        rows = on_device(batch.target_rows[first:last] - mine.start, self._device)
        hidden = (self._tensor.enter(hidden) if self._tensor else hidden).index_select(0, rows)
        temperature = head.shaping.temperature * objective.temperature
        head = head._replace(
            shaping=head.shaping._replace(temperature=temperature),
            shard=self._tensor.vocabulary if self._tensor else None,
        )
        targets = on_device(batch.target_ids[first:last], self._device)
        if objective.is_local:
            return linear_loss(
                hidden,
                head,
                targets,
                lambda scores, at: token_loss(scores, slice(first + at.start, first + at.stop)),
                sink=sink,
            )
        count, scores = len(batch.target_ids), linear_scores(hidden, head, targets, sink).log_probs
        if self._context_group is None:
            return token_loss(Scores(scores), slice(0, count)).sum()
        # Each rank has the whole loss, and the gradient of its own scores. It counts only once.
        own = torch.nn.functional.pad(scores, (first, count - last))
        whole = plain_all_reduce(own.detach(), self._context_group) + (own - own.detach())
        loss = token_loss(Scores(whole), slice(0, count)).sum()
        return loss - loss.detach() if self._mesh.cp_rank else loss

    def _balance(self, batch: MicroBatch, weight: float, is_static: bool) -> Balance | None:
        if self._experts is None:
            return None
        lengths, parts = np.array(batch.lengths), self._mesh.layout.token_ranks
        owners = np.repeat(np.arange(len(lengths)), lengths).reshape(parts, -1)
        if batch.filler:
            lengths[-1] = 0
        if is_static:
            lengths = np.pad(lengths, (0, padded_size(len(lengths)) - len(lengths)))
        mine, experts = owners[self._mesh.world.rank % parts], self._experts
        return Balance(mine, lengths, weight, experts, self._sum_counts, self._device)
