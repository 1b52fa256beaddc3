"""What a scheduler is asked to run, and what it must be able to say about it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from paceline.spec.cluster.hosts import NEEDS_GPUS
from paceline.spec.cluster.site import Site
from paceline.spec.run.folder import RunFolder

State = Literal["queued", "running", "finished", "failed", "cancelled", "ended"]
"""A job has `ended` if its scheduler has forgotten how."""


@dataclass(frozen=True)
class Order:
    name: str
    """Safe as a name on any scheduler."""
    arguments: list[str]
    """Of `paceline`, without those that say where the workers are."""
    out: str
    """The run folder, as it was given."""
    nodes: tuple[int, int]
    """The fewest and the most, without spares."""
    devices: int
    """On each node."""
    has_gpus: bool
    is_whole_node: bool
    grace_s: int
    site: Site
    samplers: int = 0
    """Devices beside those, on Ray."""
    planned_memory_gib: int = 0
    """On the host, for each device."""
    slow_nodes: list[str] = field(default_factory=list)
    is_array: bool = False
    """If so, the nodes never meet, and each is to be told its `--shard`."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder.at(self.out)

    @property
    def all_nodes(self) -> int:
        return self.nodes[1] + self.site.job.spares

    @property
    def env(self) -> dict[str, str]:
        return ({NEEDS_GPUS: "1"} if self.has_gpus else {}) | self.site.job.env

    @property
    def meets(self) -> bool:
        return self.all_nodes > 1 and not self.is_array

    @property
    def cores(self) -> int:
        """On each node."""
        return self.devices * (self.site.job.cores_per_device or (8 if self.has_gpus else 1))

    @property
    def memory_gib(self) -> int:
        """On each node, or 0 to leave it to the scheduler."""
        return self.devices * (self.site.job.host_memory_gib or 0)

    @property
    def requested_memory_gib(self) -> int:
        """On each node. A pod that requests none is the first to be evicted."""
        return self.memory_gib or self.devices * self.planned_memory_gib

    @property
    def on_nodes(self) -> list[str]:
        """The arguments for each node. If it `meets` others, it needs `--rendezvous` too."""
        if self.is_array:
            return [*self.arguments, f"--cores={self.cores}"]
        nodes = [f"--nodes={self.nodes[0]}:{self.nodes[1]}"] * self.meets
        return [*self.arguments, f"--devices={self.devices}", *nodes]

    def on_ray(self, address: str) -> list[str]:
        devices = f"--devices={self.devices * self.nodes[1]}"
        return [*self.arguments, devices, f"--set=parallel.ray_address={address}"]


Ticket = dict[str, str]
"""By which a scheduler's module finds its job again. People know the job by its `id`."""


class Standing(NamedTuple):
    state: State
    detail: str = ""
    """In the scheduler's words."""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")


class Scheduler(Protocol):
    """A module for each. If the scheduler is away or refuses, `UserError` gives its reason."""

    def render(self, order: Order) -> str:
        """What `send` would send."""

    def send(self, order: Order) -> Ticket: ...

    def standing(self, ticket: Ticket) -> Standing: ...

    def logs(self, ticket: Ticket, folder: RunFolder, follow: bool) -> Iterator[str]: ...

    def cancel(self, ticket: Ticket) -> None:
        """The job saves, if it has the time, and is not started again."""
