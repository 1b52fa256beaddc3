"""The fallback: transformers' own modules, behind the decoder's calls.

Nothing is assumed of such a model. It is tried on a few tokens, to see what it does to its logits,
which weights it uses, and which tokens can see each other.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from paceline.kernels.loss import Head
from paceline.model.context import Documents
from paceline.model.foreign_files import build_model, stays_in_fp32, worded
from paceline.model.foreign_head import diverted, find_shaping, output_layer
from paceline.model.pieces import Piece, Weighted
from paceline.planner.cost.recomputation import Level
from paceline.runtime.backend import on_device
from paceline.runtime.compiling import compile_forward
from paceline.runtime.dispatch import graph_nodes
from paceline.spec.errors import UserError
from paceline.spec.model.source import ModelSource
from paceline.spec.shape import ExpertShape

_FIRST, _SECOND = 3, 5  # the lengths of the two documents that it is tried on


class ForeignModel(Weighted):
    """A model from transformers, which takes a flat run of tokens as the decoder does."""

    def __init__(
        self, source: ModelSource, dtype: torch.dtype, seed: int | None, balances: bool = False
    ) -> None:
        """With a `seed`, its weights are fresh."""
        super().__init__()
        self.inner = build_model(source, seed).eval()  # which turns dropout off
        self._dtype, self._name = dtype, type(self.inner).__name__
        self.blocks = _blocks(self.inner)
        with worded(f"{self._name} fails a trial of both passes, with dropout off"):
            self._shaping = find_shaping(self.inner)
            self._require_causal_and_freeze_unused()
            self.packs = self._keeps_documents_apart()
            """Whether documents can share a row."""
        experts = source.architecture.experts
        self.experts = self._routed(experts) if experts and balances else None
        """Those that get a balancing loss."""
        self.exact = self._in_fp32()
        """The routers and like modules that compute in fp32, whatever the others do."""
        for name, tensor in self._stored().items():
            self.pieces[f"inner.{name}"] = [Piece.whole(name, tuple(tensor.shape), "zeros")]

    def describe(self) -> str:
        rows = "packed" if self.packs else "padded, as they would see each other if packed"
        return f"transformers' {self._name}, with dropout off and documents {rows}"

    def tune(self, recompute: Sequence[Level], compiles: bool) -> None:
        """A block is computed again whole, or not at all."""
        share = sum(level != "none" for level in recompute) / max(len(recompute), 1)
        for place, block in enumerate(self.blocks):
            if compiles:
                compile_forward(block)
            if place < round(share * len(self.blocks)):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def read(self, piece: Piece, into: Tensor) -> None:
        into.copy_(attrgetter(piece.name)(self.inner).detach()[piece.index])

    def forward(self, tokens: Tensor, documents: Documents) -> Tensor:
        laid_out = lay_out(documents.lengths, self.packs)
        places, positions = (on_device(each, tokens.device) for each in laid_out)
        rows = tokens.new_zeros(positions.numel()).index_copy_(0, places, tokens)
        routed: list[Tensor] | None = [] if documents.balance else None
        with torch.autocast(tokens.device.type, self._dtype, self._dtype != torch.float32):
            hidden = self._hidden(
                rows.view_as(positions), positions if self.packs else None, routed
            )
        hidden, head = hidden.flatten(0, 1).index_select(0, places), output_layer(self.inner)
        if documents.balance and routed is not None:
            logits = [each.flatten(0, -2).index_select(0, places) for each in routed]
            hidden = documents.balance.from_logits(logits, hidden)
        return documents.read_out(
            hidden.to(self._dtype), Head(head.weight, head.bias, self._shaping)
        )

    def _routed(self, experts: ExpertShape) -> ExpertShape:
        """With the layers and the experts that give router logits, as a trial shows them."""
        routed: list[Tensor] = []
        with worded(f"{self._name} fails to give its routers' logits"), torch.no_grad():
            self._hidden(_trial_tokens(), None, routed)
        if not routed:
            raise UserError(
                f"{self._name} gives no router logits, so its experts cannot be balanced. "
                "Add --set training.balance_weight=0."
            )
        return replace(experts, layers=tuple(range(len(routed))), count=routed[0].shape[-1])

    def _hidden(
        self, tokens: Tensor, positions: Tensor | None = None, routed: list[Tensor] | None = None
    ) -> Tensor:
        """The output layer's input. `routed` is given each router's logits."""
        seen: list[Tensor] = []
        more: dict[str, Any] = {} if positions is None else {"position_ids": positions}
        more |= {} if routed is None else {"output_router_logits": True}
        with diverted(output_layer(self.inner), seen.append):
            output = self.inner(input_ids=tokens, use_cache=False, **more)
        if routed is not None:
            routed += [each for each in output.router_logits or () if each is not None]
        return seen[0]

    def _in_fp32(self) -> list[nn.Module]:
        """The innermost ones that hold a tensor which transformers keeps so."""
        held = (*self.inner.named_parameters(), *self.inner.named_buffers())
        names = {name.rpartition(".")[0] for name, _ in held if stays_in_fp32(self.inner, name)}
        modules = [self.inner.get_submodule(name) for name in sorted(names)]
        exact = [x for x in modules if self._dtype != torch.float32 and not [*x.children()]]
        for module in exact:
            module.forward = partial(_without_autocast, module.forward)
        return exact

    def _traced(self, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """For the trial's tokens, the hidden states and the embeddings that they come from."""
        embedded: list[Tensor] = []
        table = self.inner.get_input_embeddings()
        with table.register_forward_hook(lambda *call: embedded.append(call[2])):
            return self._hidden(_trial_tokens(), positions)[0], embedded[0]

    def _require_causal_and_freeze_unused(self) -> None:
        hidden, embedded = self._traced(None)
        if _influence(hidden[:_FIRST], embedded)[_FIRST:].any():
            raise UserError(
                f"In {self._name} a token sees later ones, so it is not a causal model."
            )
        leaves = (node.variable for node in graph_nodes(hidden) if hasattr(node, "variable"))
        used = {*leaves, *output_layer(self.inner).parameters()}
        for parameter in self.inner.parameters():  # such as those that look at pictures
            parameter.requires_grad_(parameter in used)

    def _keeps_documents_apart(self) -> bool:
        """transformers takes positions that start again for a new document, in some models."""
        if "position_ids" not in inspect.signature(self.inner.forward).parameters:
            return False
        positions = torch.tensor([[*range(_FIRST), *range(_SECOND)]])
        hidden, embedded = self._traced(positions)
        with torch.no_grad():
            alone = self._hidden(_trial_tokens()[:, _FIRST:])[0]
        is_alike = (hidden[_FIRST:] - alone).norm() <= 1e-4 * alone.norm()
        # Seeing nothing proves nothing, unless the last token does see its own document.
        seen = _influence(hidden[-1:], embedded)[_FIRST:].all()
        return bool(is_alike and seen and not _influence(hidden[_FIRST:], embedded)[:_FIRST].any())

    def _stored(self) -> dict[str, Tensor]:
        """What its files hold. A tied weight has its first name only."""
        kept = self.inner.state_dict().keys()
        tensors = dict(self.inner.named_parameters())
        tensors |= {name: each for name, each in self.inner.named_buffers() if name in kept}
        for name, each in tensors.items():
            if not (each.ndim and each.is_floating_point()):
                raise UserError(
                    f"{self._name} has {name}, a kind of tensor that cannot be sharded."
                )
        return {name: each.detach() for name, each in tensors.items()}


def lay_out(lengths: Sequence[int], packs: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Put documents in rows as long as the longest, with padding at the end of each.

    Gives each token's place in the flattened rows, and the rows of positions.
    """
    width, starts, used = max(lengths), [], list[int]()
    for length in lengths:
        fitting = (row for row, taken in enumerate(used) if packs and taken + length <= width)
        if (row := next(fitting, len(used))) == len(used):
            used.append(0)
        starts.append(row * width + used[row])
        used[row] += length
    places = np.concatenate([np.arange(s, s + n) for s, n in zip(starts, lengths, strict=True)])
    positions = np.arange(width) - np.array(used)[:, None]  # padding is one more document
    positions.flat[places] = places - np.repeat(starts, lengths)
    return places, positions


def _without_autocast(forward: Callable[..., Any], x: Tensor, *more: Any, **options: Any) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float() if x.is_floating_point() else x, *more, **options)


def _trial_tokens() -> Tensor:
    return torch.arange(10, 10 + _FIRST + _SECOND)[None]


def _influence(hidden: Tensor, embedded: Tensor) -> Tensor:
    """For each token, whether it has any bearing on these hidden states."""
    direction = torch.linspace(-1, 2, hidden.numel()).view_as(hidden)
    (gradient,) = torch.autograd.grad(hidden, embedded, direction, retain_graph=True)
    return gradient.flatten(0, 1).ne(0).any(1)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the list that has most of the weights."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    return list(max(lists, key=lambda x: sum(p.numel() for p in x.parameters()), default=[]))
