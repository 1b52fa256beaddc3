"""A model on transformers' own modules, behind the same interface as Paceline's decoder.

Nothing is assumed about such a model. It is probed with a few tokens, to find how it scales its
logits, which weights it uses, and which tokens attend to each other.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from paceline.data.loading.batches import MicroBatch
from paceline.kernels.loss import Head
from paceline.model.balance import Balance, Routers
from paceline.model.causal_lm import CausalLM, ModelArgs, ShardingUnits
from paceline.model.forward_batch import MatmulOptions
from paceline.model.hf.fused_loss import find_logit_transform, intercept_head, output_layer
from paceline.model.hf.loading import as_user_error, build_model, stays_in_fp32
from paceline.model.slices import TensorSlice, Writer
from paceline.model.tuning import Tuning
from paceline.runtime.backend import on_device
from paceline.runtime.compat import compile_forward
from paceline.runtime.dispatch import graph_nodes
from paceline.spec.errors import UserError
from paceline.spec.model.params import ParamSpec

_FIRST, _SECOND = 3, 5  # the lengths of the probe's two documents


class _PaddedBatch:
    """A micro-batch as the padded rows that transformers takes. FSDP would copy a dataclass."""

    def __init__(self, indices: Tensor, positions: Tensor, balance: Balance | None) -> None:
        self.indices, self.positions, self.balance = indices, positions, balance


class TransformersModel(CausalLM):
    """A transformers model. It is built whole on the host, and is always one pipeline stage."""

    is_loaded = True

    def __init__(self, args: ModelArgs, layers: range = range(0), is_last: bool = True) -> None:
        super().__init__(args, layers, is_last)
        assert args.source is not None
        seed = None if args.weights else args.seed
        self.inner = build_model(args.source, seed).eval()  # which turns dropout off
        self._dtype, self._name = args.dtype, type(self.inner).__name__
        self.blocks = _blocks(self.inner)
        with as_user_error(f"{self._name} fails a trial of both passes, with dropout off"):
            self._shaping = find_logit_transform(self.inner)
            self._require_causal_and_freeze_unused()
            self.pads_documents = not self._keeps_documents_apart()
        rows = "padded, as they would see each other if packed" if self.pads_documents else "packed"
        self.description = f"transformers' {self._name}, with dropout off and documents {rows}"
        moe = args.spec.moe if args.balances_experts else None
        self.routers = moe and self._find_routers(moe.top_k)
        self._fp32_modules = self._keep_in_fp32()
        for name, tensor in self._stored_tensors().items():
            param = ParamSpec(name, tuple(tensor.shape), "matrix")
            self.slices[f"inner.{name}"] = [TensorSlice.whole(param)]

    @classmethod
    def initial_weights(cls, args: ModelArgs) -> Writer:
        model = cls(args).inner

        def write(shard: TensorSlice, into: Tensor) -> None:
            into.copy_(attrgetter(shard.name)(model).detach()[shard.index])

        return write

    def tune(self, tuning: Tuning) -> None:
        """A block is checkpointed whole, or not at all."""
        share = sum(each != "none" for each in tuning.recompute) / max(len(tuning.recompute), 1)
        for number, block in enumerate(self.blocks):
            if tuning.compile:
                compile_forward(block)
            if number < round(share * len(self.blocks)):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def sharding_units(self) -> ShardingUnits:
        return ShardingUnits(self.blocks, [x for x in self._fp32_modules if [*x.parameters()]])

    def allocate(self, device: torch.device) -> None:
        self.to(device)
        self._device = device

    def prepare(
        self, batch: MicroBatch, matmul: MatmulOptions, balance: Balance | None, is_static: bool
    ) -> _PaddedBatch:
        indices, positions = lay_out(batch.lengths, not self.pads_documents)
        return _PaddedBatch(
            on_device(indices, self._device), on_device(positions, self._device), balance
        )

    def forward(self, x: Tensor, batch: _PaddedBatch) -> Tensor:
        indices, positions = batch.indices, batch.positions
        rows = x.new_zeros(positions.numel()).index_copy_(0, indices, x).view_as(positions)
        routed: list[Tensor] | None = [] if batch.balance else None
        with torch.autocast(x.device.type, self._dtype, self._dtype != torch.float32):
            hidden = self._hidden(rows, None if self.pads_documents else positions, routed)
        hidden = hidden.flatten(0, 1).index_select(0, indices)
        if batch.balance and routed is not None:
            logits = [each.flatten(0, -2).index_select(0, indices) for each in routed]
            hidden = batch.balance.from_logits(logits, hidden)
        return hidden.to(self._dtype)

    def output_layer(self) -> Head:
        head = output_layer(self.inner)
        return Head(head.weight, head.bias, self._shaping)

    def _find_routers(self, top_k: int) -> Routers:
        """Run a probe to find which layers return router logits, and for how many experts."""
        routed: list[Tensor] = []
        with as_user_error(f"{self._name} fails to give its routers' logits"), torch.no_grad():
            self._hidden(_probe_tokens(), None, routed)
        if not routed:
            raise UserError(
                f"{self._name} gives no router logits, so its experts cannot be balanced. "
                "Add --set training.balance_weight=0."
            )
        return Routers(tuple(map(str, range(len(routed)))), routed[0].shape[-1], top_k)

    def _hidden(
        self, tokens: Tensor, positions: Tensor | None = None, routed: list[Tensor] | None = None
    ) -> Tensor:
        """Return the LM head's input, and append each router's logits to `routed`."""
        seen: list[Tensor] = []
        more: dict[str, Any] = {} if positions is None else {"position_ids": positions}
        more |= {} if routed is None else {"output_router_logits": True}
        with intercept_head(output_layer(self.inner), seen.append):
            output = self.inner(input_ids=tokens, use_cache=False, **more)
        if routed is not None:
            routed += [each for each in output.router_logits or () if each is not None]
        return seen[0]

    def _keep_in_fp32(self) -> list[nn.Module]:
        """Turn autocast off in the leaf modules that transformers keeps in fp32, and list them."""
        held = (*self.inner.named_parameters(), *self.inner.named_buffers())
        names = {name.rpartition(".")[0] for name, _ in held if stays_in_fp32(self.inner, name)}
        modules = [self.inner.get_submodule(name) for name in sorted(names)]
        exact = [x for x in modules if self._dtype != torch.float32 and not [*x.children()]]
        for module in exact:
            module.forward = partial(_without_autocast, module.forward)
        return exact

    def _probe(self, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the probe tokens. Return their hidden states and their input embeddings."""
        embedded: list[Tensor] = []
        table = self.inner.get_input_embeddings()
        with table.register_forward_hook(lambda *call: embedded.append(call[2])):
            return self._hidden(_probe_tokens(), positions)[0], embedded[0]

    def _require_causal_and_freeze_unused(self) -> None:
        hidden, embedded = self._probe(None)
        if _influence(hidden[:_FIRST], embedded)[_FIRST:].any():
            raise UserError(
                f"In {self._name} a token sees later ones, so it is not a causal model."
            )
        leaves = (node.variable for node in graph_nodes(hidden) if hasattr(node, "variable"))
        used = {*leaves, *output_layer(self.inner).parameters()}
        for parameter in self.inner.parameters():  # such as a vision tower's
            parameter.requires_grad_(parameter in used)

    def _keeps_documents_apart(self) -> bool:
        """Whether the model masks attention between packed documents when position ids restart."""
        if "position_ids" not in inspect.signature(self.inner.forward).parameters:
            return False
        positions = torch.tensor([[*range(_FIRST), *range(_SECOND)]])
        hidden, embedded = self._probe(positions)
        with torch.no_grad():
            alone = self._hidden(_probe_tokens()[:, _FIRST:])[0]
        is_alike = (hidden[_FIRST:] - alone).norm() <= 1e-4 * alone.norm()
        # Seeing nothing proves nothing, unless the last token does see its own document.
        seen = _influence(hidden[-1:], embedded)[_FIRST:].all()
        return bool(is_alike and seen and not _influence(hidden[_FIRST:], embedded)[:_FIRST].any())

    def _stored_tensors(self) -> dict[str, Tensor]:
        """The tensors of its safetensors files. A tied weight appears under its first name only."""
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

    Returns each token's index in the flattened rows, and the position ids (rows, width).
    """
    width, starts, used = max(lengths), [], list[int]()
    for length in lengths:
        fitting = (row for row, taken in enumerate(used) if packs and taken + length <= width)
        if (row := next(fitting, len(used))) == len(used):
            used.append(0)
        starts.append(row * width + used[row])
        used[row] += length
    indices = np.concatenate([np.arange(s, s + n) for s, n in zip(starts, lengths, strict=True)])
    positions = np.arange(width) - np.array(used)[:, None]  # padding is one more document
    positions.flat[indices] = indices - np.repeat(starts, lengths)
    return indices, positions


def _without_autocast(forward: Callable[..., Any], x: Tensor, *more: Any, **options: Any) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float() if x.is_floating_point() else x, *more, **options)


def _probe_tokens() -> Tensor:
    return torch.arange(10, 10 + _FIRST + _SECOND)[None]


def _influence(hidden: Tensor, embedded: Tensor) -> Tensor:
    """(tokens,) bool: whether the hidden states depend on each token's embedding."""
    direction = torch.linspace(-1, 2, hidden.numel()).view_as(hidden)
    (gradient,) = torch.autograd.grad(hidden, embedded, direction, retain_graph=True)
    return gradient.flatten(0, 1).ne(0).any(1)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The decoder layers: the members of the ModuleList that has the most parameters."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    return list(max(lists, key=lambda x: sum(p.numel() for p in x.parameters()), default=[]))
