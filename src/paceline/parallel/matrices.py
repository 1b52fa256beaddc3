"""Apply a function to whole matrices that lie in pieces on many ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.model.pieces import Held, Piece
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World

_Region = tuple[slice, ...]


@dataclass(frozen=True)
class _Matrix:
    name: str
    shape: tuple[int, ...]
    owner: int
    holders: dict[int, _Region]
    senders: list[int]
    """One of the holders of each region."""


class WholeMatrices:
    """Each has an owner among its holders. In a round, each owner gathers and returns one."""

    def __init__(self, pieces: Iterable[Piece], world: World) -> None:
        self._world, everyone = world, defaultdict[str, dict[int, Piece]](dict)
        for rank, theirs in enumerate(world.gather(list(pieces))):
            for piece in theirs:
                everyone[piece.name][rank] = piece
        owned, self._rounds = [0] * world.size, list[list[_Matrix]]()
        by_size = sorted(
            everyone.items(), key=lambda x: (next(iter(x[1].values())).full_shape, x[0])
        )
        for name, holders in by_size:
            owner = min(holders, key=owned.__getitem__)
            self._rounds += [[]] * (owned[owner] == len(self._rounds))
            if world.rank in holders:
                regions = {rank: piece.index for rank, piece in holders.items()}
                senders = sorted({piece.region: rank for rank, piece in holders.items()}.values())
                matrix = _Matrix(name, holders[owner].full_shape, owner, regions, senders)
                self._rounds[owned[owner]].append(matrix)
            owned[owner] += 1

    def apply(self, function: Callable[[Tensor], Tensor], held: Iterable[Held]) -> None:
        """In place. All ranks call this, with values for the pieces that they named."""
        rank, values = self._world.rank, {piece.name: each for piece, each in held}
        for matrices in self._rounds:
            mine = next((each for each in matrices if each.owner == rank), None)
            whole = torch.empty(mine.shape if mine else 0, device=self._world.device)
            self._trade(
                [(each.owner, values[each.name]) for each in matrices if rank in each.senders],
                [(other, whole[mine.holders[other]]) for other in mine.senders] if mine else [],
            )
            whole = function(whole) if mine else whole
            self._trade(
                [(other, whole[region]) for other, region in mine.holders.items()] if mine else [],
                [(each.owner, values[each.name]) for each in matrices],
            )

    def _trade(
        self, outgoing: Sequence[tuple[int, Tensor]], incoming: Sequence[tuple[int, Tensor]]
    ) -> None:
        """At most one tensor to each rank, and one from each."""
        if self._world.size == 1:
            incoming[0][1].copy_(outgoing[0][1])
            return
        nothing = torch.empty(0, device=self._world.device)
        sent, into = (
            [by_rank.get(rank, nothing) for rank in range(self._world.size)]
            for by_rank in (dict(outgoing), dict(incoming))
        )
        sizes = [each.numel() for each in into]
        flat, received = torch.cat([each.flatten() for each in sent]), nothing.new_empty(sum(sizes))
        with phase("wait"):
            dist.all_to_all_single(received, flat, sizes, [each.numel() for each in sent])
        for target, part in zip(into, received.split(sizes), strict=True):
            target.copy_(part.view_as(target))
