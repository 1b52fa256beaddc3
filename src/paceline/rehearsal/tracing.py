"""A dispatch mode for fake tensors: refuse what a GPU would, and record what it would run."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from paceline.rehearsal.work import Work, work_of
from paceline.runtime import fake
from paceline.runtime.dispatch import TorchDispatchMode, named_arguments, tensors_in

_BLOCK_BYTES = 512  # the caching allocator's least unit
_COPIES = {"_to_copy", "copy_"}


class Refused(RuntimeError):
    """A GPU would refuse this operator, or it would cause an unplanned device sync."""


class Launch(NamedTuple):
    work: Work
    is_in_graph: bool = False


class Tracer(TorchDispatchMode):
    """While it is entered, tensors made on the meta device are fake, and the host's are real."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[Launch] = []
        self.allocated_bytes = self.peak_bytes = 0
        self.uploads = weakref.WeakKeyDictionary[UntypedStorage, NDArray[np.generic]]()
        """The values of the tensors that came from the host."""
        self._sizes: dict[int, int] = {}
        self._shapes: dict[object, list[tuple[torch.Size, torch.dtype]]] = {}
        self._is_trusting = False

    @contextmanager
    def trusting(self) -> Iterator[None]:
        """Within this, nothing is refused or counted, and values read as 1. It is for set-up."""
        before, self._is_trusting = self._is_trusting, True
        try:
            yield
        finally:
            self._is_trusting = before

    def note_size(self, storage: UntypedStorage) -> None:
        key, size = id(storage), -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        if key not in self._sizes:
            weakref.finalize(storage, self._note_freed, key)
        self.allocated_bytes += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak_bytes = size, max(self.peak_bytes, self.allocated_bytes)

    def note_resized(self, storage: UntypedStorage) -> None:
        if id(storage) in self._sizes:
            self.note_size(storage)

    def _note_freed(self, key: int) -> None:
        self.allocated_bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on the local shards
        if func.namespace == "prim" or fake.is_inferring_shapes():
            return func(*args, **kwargs)
        tensors = list(tensors_in(args, kwargs))
        is_on_host = not any(each.is_meta or fake.is_fake(each) for each in tensors)
        if is_on_host and kwargs.get("device") != fake.DEVICE:
            return func(*args, **kwargs)
        named = named_arguments(func, args, kwargs)
        if not (self._is_trusting or func.is_view) and (fault := _fault(func, named, tensors)):
            raise Refused(f"{func} {fault}.")
        if func is torch.ops.aten._local_scalar_dense.default:
            return 1
        is_kernel = func.namespace == "paceline"
        result = self._run_kernel(func, args) if is_kernel else fake.run(func, args, kwargs)
        results = [each for each in tensors_in(result) if each.device == fake.DEVICE]
        for each in results:
            self.note_size(each.untyped_storage())
        if not self._is_trusting and (work := work_of(func, named, result, self.uploads)):
            self.launches.append(Launch(work))
            self.peak_bytes = max(self.peak_bytes, self.allocated_bytes + work.workspace_bytes)
        return result

    def _run_kernel(self, func: Any, args: Any) -> list[Tensor] | None:
        """Fake a kernel's outputs from cached shapes, as its reference is too slow to rerun."""
        if not func._schema.returns:
            return None
        given = ((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in args)
        key = (func, *(len(x) if isinstance(x, list) else x for x in given))
        if key not in self._shapes:
            self._shapes[key] = [(x.shape, x.dtype) for x in fake.run(func, args, {})]
        return [
            fake.run(torch.empty, [shape], {"dtype": dtype, "device": fake.DEVICE})
            for shape, dtype in self._shapes[key]
        ]


def _fault(func: Any, named: Mapping[str, Any], tensors: list[Tensor]) -> str | None:
    name = func.overloadpacket.__name__
    on_host = [each for each in tensors if each.device != fake.DEVICE]
    if any(each.is_meta and not fake.is_fake(each) for each in tensors):
        return "takes a list, or a tensor made from one, whose copy to the device would wait"
    if name in _COPIES and (on_host or named.get("device") not in (None, fake.DEVICE)):
        is_pinned = all(map(fake.is_fake, on_host))
        is_in_background = named.get("non_blocking") and is_pinned
        return None if is_in_background else "copies between host and device, and would wait"
    if any(each.ndim for each in on_host) and len(on_host) < len(tensors):
        return "mixes tensors on the host with those on the device"
    if torch.Tag.data_dependent_output in func.tags:
        return "reads a value from the device"
    is_masked = any(each.dtype == torch.bool for each in tensors_in(named.get("indices")))
    has_shape = name == "index" or named.get("output_size") is not None
    if is_masked or (torch.Tag.dynamic_output_shape in func.tags and not has_shape):
        return "has a shape that depends on values, which the host would wait for"
    is_float8 = name in ("_scaled_mm", "_scaled_grouped_mm")
    if is_float8 and any(size % 16 for size in named["mat2"].shape[-2:]):
        return f"needs sizes that 16 divides, and is given {[*named['mat2'].shape]}"
    if name in ("_varlen_attn", "_scaled_dot_product_cudnn_attention"):
        query = named["query"]
        if query.itemsize != 2 or query.shape[-1] % 8 or query.shape[-1] > 256:
            return "takes only 16-bit heads of up to 256 channels, in multiples of 8"
    return None
