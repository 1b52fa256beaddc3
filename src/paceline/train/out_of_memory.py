"""Say what held the memory when it ran out, and whether smaller micro-batches can help."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch

from paceline.data.loading.batches import Batch
from paceline.planner.cost.memory import GIB
from paceline.runtime.backend import backend_of
from paceline.spec.errors import RunError, TryAgain
from paceline.train.module import TrainModule

if TYPE_CHECKING:
    from paceline.train.trainer import Trainer

ADVICE = (
    "Lower --seq-len, train adapters with --lora-rank, or shard over more --devices; "
    "or try --recompute full."
)
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED|Failed to CUDA \w*alloc"
    r"|(hip|cuda)Error(OutOfMemory|MemoryAllocation)"
)
_HOLDERS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimiser",
    "activations": "activations and buffers",
    "cache": "free but reserved",
}
"""A label for each key of a plan's `memory_parts_gib`."""


def is_out_of_memory(error: BaseException) -> bool:
    """NCCL, cuBLAS and others allocate outside PyTorch, and report OOM only in their messages."""
    has_oom_message = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
    return has_oom_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def explained(trainer: "Trainer") -> Iterator[None]:
    """If memory runs out in a batch, save what can be, and say what held the memory."""
    try:
        yield
        return
    except Exception as error:
        if not (is_out_of_memory(error) and (batch := trainer.module.running)):
            raise
        failure = _explain(trainer, batch)  # while the error's frames still hold the activations
        traceback.clear_frames(error.__traceback__)
    # A save is sound only if no weight has changed, and no peer waits in a collective.
    is_unchanged = trainer.module.optimizer.steps == trainer.progress.optimizer_steps
    if trainer.world.size == 1 and is_unchanged:
        trainer.checkpoints.save_now(trainer.progress)
    raise failure from None


def _explain(trainer: "Trainer", batch: Batch) -> RunError:
    world, step, held = trainer.world, trainer.progress.step + 1, _holders_gib(trainer.module)
    shown = ", ".join(f"{_HOLDERS[name]} {gib:.2f}" for name, gib in held.items())
    text = f"Rank {world.rank} ran out of memory at step {step}. It held, in GiB: {shown}."
    path = trainer.folder.path / f"memory-rank-{world.rank}.pickle"
    with suppress(OSError):
        if backend_of(world.device).dump_memory(path):
            text += f" pytorch.org/memory_viz opens {path}."
    largest = max(len(each.tokens) for each in batch.micro_batches)
    longest = max(len(each.tokens) for each in trainer.data.step(step))
    unsplittable = longest + trainer.plan.layout.token_ranks
    # Half of a budget that no micro-batch came near would change nothing.
    tokens = min(largest, trainer.settings.training.micro_batch_tokens or largest)
    if largest < unsplittable or tokens == 1:
        return RunError(f"{text} Its micro-batches cannot be made smaller. {ADVICE}")
    trainer.folder.record_event(
        "out_of_memory", rank=world.rank, step=step, micro_batch_tokens=tokens, held_gib=held
    )
    return TryAgain(f"{text} Trying micro-batches of {tokens // 2:,} tokens.")


def _holders_gib(module: TrainModule) -> dict[str, float]:
    model, optimizer, device = module.model, module.optimizer, module.device
    moments = (each for pair in optimizer.moments.values() for each in pair)
    held = {
        "weights": sum(values.nbytes for _, values in model.weights(copies=True)),
        "gradients": sum(values.nbytes for _, values in model.gradients(copies=True)),
        "optimizer": sum(each.nbytes for each in moments if each.device == device),
    }
    used, reserved = backend_of(device).memory_in_use()
    held["activations"] = max(used - sum(held.values()), 0)
    if reserved > used:
        held["cache"] = reserved - used
    return {name: size / GIB for name, size in held.items()}
