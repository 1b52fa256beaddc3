"""Copy tensor slices from one sharding to another, shard to shard and on the device."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.model.slices import LocalSlice, TensorSlice
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World

_VALUES_AT_ONCE = 1 << 24

ShardLayout = Sequence[Sequence[TensorSlice]]
"""The slices on each rank. Any two slices of a tensor are either equal or disjoint."""


class _Copy(NamedTuple):
    """A rectangle of this rank's slice `number`, which is exchanged with `peer`."""

    peer: int
    order: tuple[int, int]
    """The numbers of the source's and the target's slices, by which both ranks sort."""
    number: int
    region: tuple[slice, ...]


class Resharder:
    """A plan of all-to-alls. Each moves up to `bucket` elements, or a single larger tensor."""

    def __init__(
        self, sources: ShardLayout, targets: ShardLayout, rank: int, bucket: float = _VALUES_AT_ONCE
    ) -> None:
        self._size = len(sources)
        holders = defaultdict[str, dict[tuple[range, ...], dict[int, int]]](dict)
        for holder, slices in enumerate(sources):
            for number, each in enumerate(slices):
                holders[each.name].setdefault(each.region, {})[holder] = number
        sizes = {each.name: each.param.size for slices in targets for each in slices}
        buckets, count, room = {}, 0, 0.0
        for name in sorted(sizes):
            count, room = (count + 1, bucket) if sizes[name] > room else (count, room)
            buckets[name], room = count - 1, room - sizes[name]
        self._rounds = [(list[_Copy](), list[_Copy]()) for _ in range(count)]
        own = {name: {r: x for r, x in holders[name].items() if rank in x} for name in sizes}
        for receiver, slices in enumerate(targets):
            for number, target in enumerate(slices):
                sends, receives = self._rounds[buckets[target.name]]
                for region, copies in (holders if receiver == rank else own)[target.name].items():
                    if (indices := _overlap(region, target.region)) is None:
                        continue
                    # A rank takes its own copy if it has one, and the others spread the load.
                    sender = receiver if receiver in copies else [*copies][receiver % len(copies)]
                    order = copies[sender], number
                    if sender == rank:
                        sends.append(_Copy(receiver, order, copies[sender], indices[0]))
                    if receiver == rank:
                        receives.append(_Copy(sender, order, number, indices[1]))
        self._rounds = [(sorted(sends), sorted(receives)) for sends, receives in self._rounds]

    @torch.no_grad()
    def __call__(
        self,
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        like: Tensor,
        all_to_all: Callable[..., object] | None = None,
    ) -> None:
        """Copy `sources` into `targets`, in the dtype of `like`. This is a collective."""
        for sends, receives in self._rounds:
            outgoing = [sources[each.number][each.region] for each in sends]
            incoming = [targets[each.number][each.region] for each in receives]
            if self._size > 1:
                flat = like.new_empty(sum(map(Tensor.numel, outgoing)))
                for part, values in zip(_split_like(flat, outgoing), outgoing, strict=True):
                    part.copy_(values)
                arrived = like.new_empty(sum(map(Tensor.numel, incoming)))
                sizes = self._by_peer(receives, incoming), self._by_peer(sends, outgoing)
                with phase("wait"):
                    (all_to_all or dist.all_to_all_single)(arrived, flat, *sizes)
                outgoing = _split_like(arrived, incoming)
            for target, values in zip(incoming, outgoing, strict=True):
                target.copy_(values)

    def _by_peer(self, copies: Sequence[_Copy], tensors: Sequence[Tensor]) -> list[int]:
        sizes = [0] * self._size
        for copy, tensor in zip(copies, tensors, strict=True):
            sizes[copy.peer] += tensor.numel()
        return sizes


class WholeMatrices:
    """Applies a function to whole matrices whose slices lie on many ranks.

    Each matrix has an owner among its holders. In a round, each owner gathers and returns one.
    """

    def __init__(self, slices: Iterable[TensorSlice], world: World) -> None:
        everyone, self._like = world.gather(list(slices)), torch.empty(0, device=world.device)
        holders = defaultdict[str, dict[int, list[TensorSlice]]](lambda: defaultdict(list))
        for rank, theirs in enumerate(everyone):
            for each in theirs:
                holders[each.name][rank].append(each)
        params = {each.name: each.param for theirs in everyone for each in theirs}
        owned = [list[TensorSlice]() for _ in everyone]
        for param in sorted(params.values(), key=lambda each: (each.shape, each.name)):
            owner = min(holders[param.name], key=lambda rank: len(owned[rank]))
            owned[owner].append(TensorSlice.whole(param))
        self._rounds: list[tuple[list[TensorSlice], list[TensorSlice], Resharder, Resharder]] = []
        for number in range(max(map(len, owned))):
            wholes = [each[number : number + 1] for each in owned]
            shards = [list[TensorSlice]() for _ in owned]
            for whole in (each for some in wholes for each in some):
                for rank, theirs in holders[whole.name].items():
                    shards[rank] += theirs
            gather = Resharder(shards, wholes, world.rank, math.inf)
            scatter = Resharder(wholes, shards, world.rank, math.inf)
            self._rounds.append((shards[world.rank], wholes[world.rank], gather, scatter))

    def apply(self, function: Callable[[Tensor], Tensor], local: Iterable[LocalSlice]) -> None:
        """Replace each matrix by `function` of it, in place. This is a collective."""
        values = dict(local)
        for shards, wholes, gather, scatter in self._rounds:
            own = [values[x] for x in shards]
            matrices = [self._like.new_empty(x.shape) for x in wholes]
            gather(own, matrices, self._like)
            scatter([*map(function, matrices)], own, self._like)


def _overlap(
    one: tuple[range, ...], other: tuple[range, ...]
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Where the intersection of two regions lies within each, or None if it is empty."""
    spans = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)]
    if any(start >= stop for start, stop in spans):
        return None

    def within(region: tuple[range, ...]) -> tuple[slice, ...]:
        pairs = zip(spans, region, strict=True)
        return tuple(slice(start - own.start, stop - own.start) for (start, stop), own in pairs)

    return within(one), within(other)


def _split_like(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]
