"""Tensor parallelism: each rank has some of the heads, feed-forward channels and vocabulary.

Between those layers, each rank has a part of the tokens (sequence parallelism, arXiv 2205.05198),
or else all the tokens and a part of their gradient. Either way a weight that several ranks hold
gets a part of its gradient on each, and `sum_shared_gradients` adds the parts once a step.

The slices are plain tensors. A DTensor cannot say that a merged projection's queries are split
over all ranks while each KV head is held by a few.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from paceline.kernels.loss import VocabularyShard
from paceline.model.context import Context
from paceline.model.decoder import Decoder, FeedForward
from paceline.model.experts import Experts, Mixture
from paceline.model.layers import Linear, Vocabulary
from paceline.model.pieces import Held, Piece, Weighted
from paceline.parallel.collectives import all_gather, all_reduce, plain_all_reduce, reduce_scatter
from paceline.parallel.mesh import Mesh
from paceline.runtime.stopwatch import phase
from paceline.spec.architecture import Architecture


class TensorParallel:
    def __init__(self, mesh: Mesh, shape: Architecture, sequence_parallel: bool) -> None:
        self._rank, self._size = mesh.tp_rank, mesh.layout.tp
        self._shape, self._splits_tokens = shape, sequence_parallel
        self._kv_copies = max(self._size // shape.n_kv_heads, 1)
        self._groups = {size: mesh.neighbours(size) for size in (self._size, self._kv_copies)}
        self._group = self._groups[self._size]
        self.vocabulary = VocabularyShard(
            self._part(shape.vocab_size).start, -(-shape.vocab_size // self._size), self._group
        )

    def enter(self, x: Tensor) -> Tensor:
        """From the residual stream to all the tokens."""
        return all_gather(x, self._group) if self._splits_tokens else x

    def leave(self, partial: Tensor) -> Tensor:
        """From this rank's term of a sum to the residual stream."""
        return (reduce_scatter if self._splits_tokens else all_reduce)(partial, self._group)

    def apply(self, decoder: Decoder) -> None:
        for module in decoder.modules():
            if isinstance(module, Weighted) and not isinstance(module, Experts):
                for name, pieces in module.pieces.items():
                    module.declare(
                        name, [dataclasses.replace(p, copies=self._size) for p in pieces]
                    )
        for block in decoder.each_block():
            self._split_pair(block.attention_norm, block.attention.qkv, block.attention.out)
            block.attention.out.register_forward_hook(lambda _, __, partial: self.leave(partial))
            if isinstance(block.mlp, FeedForward):
                self._split_pair(block.mlp_norm, block.mlp.gate_up, block.mlp.down)
                block.mlp.reduce = self.leave
            elif not self._splits_tokens:
                self._split_tokens_within(block.mlp)
        if decoder.embedding is not None:
            rows = self._part(self._shape.vocab_size)
            decoder.embedding = _EmbeddingShard(decoder.embedding, rows, self)
        if decoder.head is not None:
            self._split(decoder.head, "weight", 0)

    @phase("wait")
    def sum_shared_gradients(self, gradients: Iterable[Held]) -> None:
        shared = defaultdict(list)
        for piece, values in gradients:
            shared[piece.copies].append(values)
        for copies in sorted(shared.keys() - {1}):
            parts = shared[copies]
            total = plain_all_reduce(torch.cat([p.flatten() for p in parts]), self._groups[copies])
            for part, values in zip(parts, total.split([p.numel() for p in parts]), strict=True):
                part.copy_(values.view_as(part))

    def _split_pair(self, norm: nn.Module, first: Linear, second: Linear) -> None:
        """The first layer is split by its outputs and the second by its inputs, to match."""
        for name in first.pieces.keys() & {"weight", "bias", "lora_b"}:
            self._split(first, name, 0)
        for name in second.pieces.keys() & {"weight", "lora_a"}:
            self._split(second, name, 1)
        if second.bias is not None:  # it must go into the sum once
            second.declare("bias", [dataclasses.replace(second.pieces["bias"][0], copies=1)])
            if self._rank:
                second.bias = None
                del second.pieces["bias"]
        # As part of the norm, the gathered tokens are dropped whenever its result is.
        norm.register_forward_hook(lambda _, __, both: (self.enter(both[0]), both[1]))

    def _split_tokens_within(self, mixture: Mixture) -> None:
        """Experts are parallelised by themselves, so each token must be routed by one rank only."""
        mixture.register_forward_pre_hook(
            lambda _, given: (given[0].chunk(self._size)[self._rank], *given[1:])
        )
        mixture.register_forward_hook(lambda _, __, y: all_gather(y, self._group))

    def _split(self, module: Weighted, name: str, dim: int) -> None:
        def part(piece: Piece) -> Piece:
            is_kv = ".k_proj." in piece.name or ".v_proj." in piece.name
            copies = self._kv_copies if is_kv else 1
            mine = piece.narrow(dim, self._part(piece.shape[dim], copies))
            return dataclasses.replace(mine, copies=copies)

        module.declare(name, [part(piece) for piece in module.pieces[name]])

    def _part(self, length: int, copies: int = 1) -> range:
        """The parts differ by one at most, so nothing needs padding."""
        number, count = self._rank // copies, self._size // copies
        return range(length * number // count, length * (number + 1) // count)


class _EmbeddingShard(Vocabulary):
    """Gives zeros for the tokens of other ranks, and so the right rows once summed."""

    def __init__(self, whole: Vocabulary, rows: range, parallel: TensorParallel) -> None:
        Weighted.__init__(self)
        self.weight, self._rows, self._parallel = whole.weight, rows, parallel
        self.pieces = dict(whole.pieces)
        self.register_parameter("new_rows", whole.new_rows)
        pad = whole.pad_token_id
        self.pad_token_id = pad - rows.start if pad is not None and pad in rows else None
        (piece,) = whole.pieces["weight"]
        self.declare("weight", [dataclasses.replace(piece.narrow(0, rows), copies=1)])

    def forward(self, tokens: Tensor, dtype: torch.dtype, context: Context) -> Tensor:
        ids = tokens - self._rows.start
        own = ids.clamp(0, len(self._rows) - 1)
        rows = super().forward(own, dtype, context)
        return self._parallel.leave(rows.masked_fill((own != ids)[:, None], 0))
