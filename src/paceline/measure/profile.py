"""Profile each module of any `nn.Module`.

A node of the autograd graph belongs to the module that was running when it was made. That needs no
backward hooks on modules, which forbid changing their outputs in place.
"""

import bisect
import dataclasses
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from paceline.measure import rates
from paceline.measure.counting import Counting
from paceline.measure.records import ModuleProfile, Profile
from paceline.runtime.backend import HOST, backend_of
from paceline.runtime.dispatch import (
    graph_nodes,
    next_node_number,
    node_number,
    running_node,
    tensors_in,
)
from paceline.spec.errors import UserError

_TIMED_PASSES = 3

Figures = dict[str, Counter[str]]
"""For each figure, what each module accounts for without the modules inside it."""


def profile_module(
    module: nn.Module, call: Callable[[], Any], dtype: torch.dtype | None = None
) -> Profile:
    """Profile `call`. `dtype` is the compute dtype, if that differs from the weights'."""
    if torch.is_inference_mode_enabled():
        raise UserError("Operators cannot be counted under inference_mode. Use torch.no_grad.")
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in module.parameters()):
        raise UserError("The module has lazy or meta parameters. Give them their memory first.")
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise UserError("A scripted module takes no hooks. Profile it before scripting it.")
    first = next(module.parameters(), torch.empty(0))
    device = first.device
    with _restored(module), _Owners(module) as owners:
        figures = _count(module, call, owners)
        timings = [_time(call, owners, device) for _ in range(_TIMED_PASSES)]
    for key in ("forward_s", "backward_s"):
        names = {name for each in timings for name in each[key]}
        medians: Any = {n: statistics.median(each[key][n] for each in timings) for n in names}
        figures[key] = Counter(medians)
    dtype = dtype or (first.dtype if first.is_floating_point() else torch.float32)
    roof = rates.matmul_rate(device, dtype), rates.memory_rate(device)
    totals = _with_inner(figures)
    modules = [_record(name, each, totals[name], *roof) for name, each in module.named_modules()]
    return Profile(backend_of(device).name, *roof, modules)


class _Owners(ExitStack):
    """Tracks which module is running, in the forward or the backward pass."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.on_change: Callable[[], None] = lambda: None
        self.forget()
        for name, module in root.named_modules():
            self.enter_context(module.register_forward_pre_hook(partial(self._move, name)))
            self.enter_context(module.register_forward_hook(partial(self._move, None)))

    def forget(self) -> None:
        self._stack, self._starts, self._names = [""], [-1], [""]

    @property
    def now(self) -> str:
        node = running_node()
        return self._stack[-1] if node is None or len(self._stack) > 1 else self.of(node)

    def of(self, node: Any) -> str:
        return self._names[bisect.bisect_right(self._starts, node_number(node)) - 1]

    def _move(self, into: str | None, *_: Any) -> None:
        self.on_change()
        self._stack = self._stack[:-1] if into is None else [*self._stack, into]
        if running_node() is None:  # and not a recomputation
            self._starts.append(next_node_number())
            self._names.append(self._stack[-1])


def _count(module: nn.Module, call: Callable[[], Any], owners: _Owners) -> Figures:
    figures: Figures = defaultdict(Counter)
    state = (*module.parameters(), *module.buffers())
    seen = {_local(each).untyped_storage().data_ptr() for each in state}
    held: list[Tensor] = []  # which keeps the addresses in `seen` from being used again

    def save(tensor: Tensor) -> Tensor:
        storage = _local(tensor).untyped_storage()
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, nn.Parameter) and storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            held.append(tensor)
            figures["saved_bytes"][owners.now] += storage.nbytes()
        return tensor

    def report(flops: int, moved_bytes: int) -> None:
        figures[f"{phase}_flops"][owners.now] += flops
        figures["moved_bytes"][owners.now] += moved_bytes

    phase = "forward"
    saving = torch.autograd.graph.saved_tensors_hooks(save, lambda each: each)
    with Counting(report), saving, _without_fused_layers():
        result = call()
    phase, loss = "backward", _loss(result)
    if loss is not None:
        with Counting(report):
            loss.backward()
    return figures


@contextmanager
def _without_fused_layers() -> Iterator[None]:
    """Turn off PyTorch's fast path, which hides a whole transformer layer in one operator."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _time(call: Callable[[], Any], owners: _Owners, device: torch.device) -> Figures:
    figures: Figures = defaultdict(Counter)
    last = 0.0

    def lap(key: str | None, name: str, *_: Any) -> None:
        nonlocal last
        backend_of(device).synchronize()
        now = time.perf_counter()
        if key:
            figures[key][name] += now - last  # type: ignore[assignment]
        last = now

    owners.forget()
    owners.on_change = lambda: lap("forward_s", owners.now)
    lap(None, "")
    result = call()
    owners.on_change = lambda: None
    if (loss := _loss(result)) is not None:
        with ExitStack() as hooks:
            for node in graph_nodes(loss):
                hooks.enter_context(node.register_hook(partial(lap, "backward_s", owners.of(node))))
            lap(None, "")
            loss.backward()
    return figures


def _loss(result: Any) -> Tensor | None:
    """The sum of all outputs, unless the first is a scalar, such as a transformers model's loss."""
    is_record = dataclasses.is_dataclass(result) and not isinstance(result, dict)
    outputs = [e for e in tensors_in(vars(result) if is_record else result) if e.requires_grad]
    if not outputs or outputs[0].ndim == 0:
        return next(iter(outputs), None)
    return reduce(torch.add, (each.sum() for each in outputs))


def _with_inner(figures: Figures) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for key, by_module in figures.items():
        for name, value in by_module.items():
            path = name.split(".") if name else []
            for depth in range(len(path) + 1):
                totals[".".join(path[:depth])][key] += value
    return totals


def _record(
    name: str, module: nn.Module, total: Counter[str], flops_per_s: float, bytes_per_s: float
) -> ModuleProfile:
    flops, moved = total["forward_flops"] + total["backward_flops"], total["moved_bytes"]
    compute_s, memory_s = flops / flops_per_s, moved / bytes_per_s
    taken_s = total["forward_s"] + total["backward_s"]
    return ModuleProfile(
        name=name,
        kind=type(module).__name__,
        parameters=sum(_local(each).numel() for each in module.parameters()),
        forward_flops=total["forward_flops"],
        backward_flops=total["backward_flops"],
        moved_bytes=moved,
        saved_bytes=total["saved_bytes"],
        forward_s=total["forward_s"],
        backward_s=total["backward_s"],
        intensity=flops / moved if moved else 0,
        bound="compute" if compute_s > memory_s else "memory",
        roofline_share=max(compute_s, memory_s) / taken_s if taken_s else 0,
    )


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """Restore the module's gradients and buffers, and the random state, on exit."""
    gradients = {each: each.grad for each in module.parameters()}
    buffers = {each: each.clone() for each in module.buffers()}
    for parameter, gradient in gradients.items():
        parameter.grad = None if gradient is None else torch.zeros_like(gradient)
    try:
        with torch.random.fork_rng({each.device for each in gradients} - {HOST}):
            yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, values in buffers.items():
            buffer.detach().copy_(values)
