"""The groups of ranks that a layout makes. Each is a view of the same ranks in the same order."""

import math
from functools import cache
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from paceline.runtime.compat import idle_backend
from paceline.runtime.world import World
from paceline.spec.layout import Layout


class Mesh:
    """All ranks must ask for a group in the same order, since the first request makes it."""

    def __init__(self, layout: Layout, world: World) -> None:
        self.layout, self.world = layout, world
        self.tp_rank = world.rank % layout.tp
        self.cp_rank = world.rank // layout.tp % layout.cp
        self.pp_rank = world.rank // layout.stage_ranks
        self.view = cache(self._view)

    def neighbours(self, size: int, stride: int = 1) -> ProcessGroup:
        """This rank's group of `size` ranks that lie `stride` apart."""
        return self.view(1, size, stride).get_group("inner")

    def _view(self, outer: int, inner: int, stride: int) -> DeviceMesh:
        """This rank's (outer, inner) mesh, in which inner neighbours lie `stride` apart."""
        shape = (self.world.size // math.prod((outer, inner, stride)), outer, inner, stride)
        names = ("rest", "outer", "inner", "stride")
        # Dimensions that no collective uses get no communicator.
        unused: dict[Any, Any] = dict.fromkeys(
            ["rest", "stride", *["outer"] * (outer == 1)], idle_backend()
        )
        whole = init_device_mesh(
            self.world.device.type, shape, mesh_dim_names=names, backend_override=unused
        )
        return whole["outer", "inner"] if outer > 1 else whole["inner"]
