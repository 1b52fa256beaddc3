"""Checkpoints for any PyTorch training loop."""

import os
import pickle
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from paceline.checkpoint import format
from paceline.checkpoint.chunks import DTYPES, LocalShard
from paceline.checkpoint.reader import Checkpoint
from paceline.checkpoint.series import Saved, Series
from paceline.runtime import compat
from paceline.runtime.world import current_world
from paceline.spec.errors import CheckpointError, UserError

__all__ = ["Checkpointer", "Saved"]


class Checkpointer:
    """Saves a model, its optimizer and any `others` to a folder or a URL, and loads them back.

    All ranks make one and call it together. A DTensor is saved from its shards, and loads under
    any other sharding. A plain tensor is taken to be the same on all ranks that have it, and
    `others`, such as a learning-rate schedule, are stored as rank 0 has them.

    It keeps the last `keep` checkpoints, and those whose step is a multiple of `keep_every`.
    `fast_dir` is a folder on each node for a copy of the newest, which `load` reads first.
    """

    def __init__(
        self,
        place: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | None = None,
        others: Mapping[str, Stateful] | None = None,
        *,
        keep: int = 2,
        keep_every: int | None = None,
        fast_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if keep < 1 or (keep_every is not None and keep_every < 1):
            raise UserError("keep and keep_every must be from 1 up.")
        self._model = compat.unwrapped(model)
        self._optimizer, self._others = optimizer, dict(others or {})
        device = next((each.device for each in model.parameters()), torch.device("cpu"))
        self._series = Series(place, current_world(device), keep, keep_every, fast_dir)
        self._hook = optimizer and optimizer.register_step_pre_hook(
            lambda *_: self.wait_for_snapshot()
        )

    def load(self) -> int:
        """Load the newest valid checkpoint and return its step, or 0 if none was ever saved."""
        self.wait()
        held = {*chain(*self._series.world.gather([*map(format.weight_name, self._entries())]))}
        return self._series.load(lambda checkpoint: self._load(checkpoint, held)) or 0

    def save(self, step: int) -> Future[Saved]:
        """Start to save this step in the background, and return a future of the result.

        It first waits for the previous save. If that failed, this raises its error.

        Parameters and moments are copied while the next step computes, and `optimizer.step` waits
        for that. Without an optimizer, this waits itself.
        """
        start, entries = time.perf_counter(), self._entries()
        tensors = {name: each for name, each in entries.items() if isinstance(each, Tensor)}
        state: dict[str, Any] = {
            "step": step,
            "model": {name: each for name, each in entries.items() if name not in tensors},
            "others": {name: each.state_dict() for name, each in self._others.items()},
        }
        with torch.no_grad():
            parts = []
            for name, each in tensors.items():
                may_change = self._optimizer and not isinstance(each, nn.Parameter)  # in `forward`
                parts.append(_part(format.weight_name(name), each.clone() if may_change else each))
            if self._optimizer:
                state["optimizer"] = self._optimizer_state(self._optimizer, parts)
        outcome = self._series.save(step, parts, _loadable(state), since=start)
        if not self._optimizer:
            self.wait_for_snapshot()
        return outcome

    def wait_for_snapshot(self) -> None:
        """Wait until the save in flight has copied the tensors.

        Call this before changing a parameter by other means than the optimizer.
        """
        self._series.wait_for_snapshot()

    def wait(self) -> Saved | None:
        """Wait until the save in flight is committed and return it, or None if there is none.

        A failure on any rank raises `CheckpointError` on all.
        """
        return self._series.wait()

    def close(self) -> None:
        """Wait for the save in flight and unhook the optimizer, as leaving a `with` does."""
        if self._hook:
            self._hook.remove()
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # after an error, peers may never join the commit
            self.close()
        elif self._series.world.size == 1:
            with suppress(CheckpointError):
                self.close()

    def _entries(self) -> dict[str, Any]:
        entries = self._model.state_dict(keep_vars=True)
        return {compat.plain_name(name): each for name, each in entries.items()}

    def _optimized_parameters(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        names = {each: compat.plain_name(name) for name, each in self._model.named_parameters()}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in names:
                    raise UserError("The optimiser has a parameter that is not the model's.")
                yield names[parameter], parameter

    def _optimizer_state(self, optimizer: Optimizer, parts: list[LocalShard]) -> dict[str, Any]:
        """Add the optimizer's tensors to `parts`, and return the rest of its state."""
        values: dict[str, dict[str, Any]] = {}
        for name, parameter in self._optimized_parameters(optimizer):
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    parts.append(_part(format.moment_name(name, key), value))
                else:
                    values.setdefault(name, {})[key] = value
        groups = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in optimizer.param_groups
        ]
        return {"kind": type(optimizer).__name__, "values": values, "groups": groups}

    @torch.no_grad()
    def _load(self, checkpoint: Checkpoint, held: set[str]) -> int:
        """Load one checkpoint. `held` has the names of the weights on all ranks."""
        state, entries, optimizer = checkpoint.state, self._entries(), self._optimizer
        tensors = {name: each for name, each in entries.items() if isinstance(each, Tensor)}
        missing = [name for name in self._others if name not in state.get("others", {})]
        missing += ["optimizer"] * (optimizer is not None and "optimizer" not in state)
        if missing:
            raise UserError(f"The checkpoint {checkpoint.name} has no {missing[0]}.")
        for name in checkpoint.tensors:
            if name.startswith(format.WEIGHTS) and name not in held:
                raise UserError(
                    f"The checkpoint {checkpoint.name} has {name}, and the model has not."
                )
        parts = [_part(format.weight_name(name), each) for name, each in tensors.items()]
        restored = optimizer and self._empty_optimizer_state(optimizer, checkpoint, parts)
        checkpoint.read(parts, self._series.fast_tier)
        if extra := state.get("model"):
            stored_as = {compat.plain_name(name): name for name in self._model.state_dict()}
            own = {stored_as[name]: each for name, each in extra.items() if name in stored_as}
            self._model.load_state_dict(own, strict=False)
        if optimizer and restored:
            optimizer.load_state_dict(restored)
        for name, other in self._others.items():
            other.load_state_dict(state["others"][name])
        return checkpoint.step

    def _empty_optimizer_state(
        self, optimizer: Optimizer, checkpoint: Checkpoint, parts: list[LocalShard]
    ) -> dict[str, Any]:
        """An optimizer state dict with tensors for the checkpoint to fill, also added to `parts`.

        It follows the checkpoint, and takes no dummy step to create the state. So live gradients,
        and parameters that have no state, make no difference.
        """
        stored, named = checkpoint.state["optimizer"], dict(self._optimized_parameters(optimizer))
        if stored["kind"] != type(optimizer).__name__:
            raise UserError(f"The optimiser in {checkpoint.name} is {stored['kind']}.")
        if len(stored["groups"]) != len(optimizer.param_groups):
            raise UserError(f"The optimiser in {checkpoint.name} has other parameter groups.")
        state = {name: dict(stored["values"].get(name, {})) for name in named}
        for stored_name, chunk in checkpoint.tensors.items():
            name, _, key = stored_name.removeprefix(format.MOMENTS).rpartition(".")
            if stored_name.startswith(format.MOMENTS) and name in named:
                parameter, dtype = named[name], DTYPES[chunk.dtype]
                values = optimizer.state.get(parameter, {}).get(key)
                if values is None and chunk.full_shape == parameter.shape:
                    values = torch.empty_like(parameter, dtype=dtype)
                elif values is None:
                    values = torch.empty(chunk.full_shape, dtype=dtype)
                state[name][key] = values
                parts.append(_part(stored_name, values))
        groups = zip(optimizer.state_dict()["param_groups"], stored["groups"], strict=True)
        return {
            "state": {number: each for number, each in enumerate(state.values()) if each},
            "param_groups": [ours | theirs for ours, theirs in groups],
        }


def _loadable(state: dict[str, Any]) -> dict[str, Any]:
    """Round-trip a state, so that one that cannot be loaded fails now and not on resuming."""

    def plain(value: Any) -> Any:
        if type(value) is dict:
            return {key: plain(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        return value.item() if isinstance(value, np.generic) else value  # as schedules often give

    try:
        return format.parse_state(format.dump_state(plain(state)))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            "A checkpoint runs no code, so a state may hold only tensors and plain values."
        ) from error


def _part(name: str, tensor: Tensor) -> LocalShard:
    if not isinstance(tensor, DTensor):
        return LocalShard.whole(name, tensor.detach())
    if any(placement.is_partial() for placement in tensor.placements):
        raise UserError(f"{name} is a sum that is still spread over ranks, so it cannot be saved.")
    offsets = compat.shard_offsets(tensor)
    return LocalShard(name, (*tensor.shape,), offsets, tensor.to_local().detach())
