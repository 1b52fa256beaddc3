"""What a profiler needs of PyTorch's dispatcher and autograd engine, which is all private."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(*values: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments, by their names in the operator's schema."""
    names = (each.name for each in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def written_arguments(operator: Any) -> list[str]:
    return [x.name for x in operator._schema.arguments if x.alias_info and x.alias_info.is_write]


def next_node_number() -> int:
    """The sequence number that autograd will give its next node."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def graph_nodes(result: Tensor) -> set[Any]:
    nodes, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [each for each, _ in node.next_functions]
    return nodes


def running_node() -> Any:
    """The node whose backward is running, if one is."""
    return torch._C._current_autograd_node()


def detached(values: Any) -> Any:
    """Detach every tensor in a pytree, keeping its `requires_grad`."""
    return tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), values)
