"""What a profiler needs of PyTorch's dispatcher and autograd engine, which is all private."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "next_node_number", "node_number", "running_node", "tensors_in"]


def tensors_in(*values: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


def next_node_number() -> int:
    """Autograd numbers its nodes as the forward pass makes them."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Any:
    """The node whose backward is running, if one is."""
    return torch._C._current_autograd_node()
