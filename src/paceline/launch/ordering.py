"""Number the nodes of a job, so that neighboring ranks share a switch."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist


class Location(NamedTuple):
    is_host: bool
    """Whether it hosts the rendezvous."""
    switches: Sequence[str]
    """Its switches, from the top of the network down to its own."""


def order_nodes(nodes: Sequence[Location]) -> list[int]:
    """The host comes first, so that its log shows the progress, and then what is nearest to it."""
    first = next((each for each in nodes if each.is_host), nodes[0])

    def key(number: int) -> tuple[list[tuple[bool, str]], bool]:
        node = nodes[number]
        return [(name not in first.switches, name) for name in node.switches], node is not first

    return sorted(range(len(nodes)), key=key)


def renumber_node(store: dist.Store, number: int, count: int, own: Location) -> int:
    """This node's new number. All nodes call it, and one sorts, so the load is linear in them."""
    store.set(f"from/{number}", json.dumps(own))
    if number == 0:
        locations = store.multi_get([f"from/{each}" for each in range(count)])
        order = order_nodes([Location(*json.loads(each)) for each in locations])
        for new, old in enumerate(order):
            store.set(f"to/{old}", str(new))
    return int(store.get(f"to/{number}"))
