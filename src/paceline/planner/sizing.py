"""How many devices a job needs, and what else would make it fit."""

import dataclasses
from collections.abc import Callable, Iterator

from paceline.planner.cost_model import CostModel
from paceline.planner.search import Space
from paceline.planner.workload import Examples, Workload
from paceline.spec.errors import UserError
from paceline.spec.layout import MAX_DEVICES
from paceline.spec.run_file import override
from paceline.spec.settings import LoraSettings, RunSettings

_MOST_TRIES = 32


def fewest_devices(model_for: Callable[[int], CostModel], settings: RunSettings) -> int | None:
    """Past one machine, only whole machines are counted."""
    per_node = model_for(1).cluster.per_node

    def works(devices: int) -> bool:
        return has_room(model_for(devices), devices, settings)

    if found := next(filter(works, range(1, min(per_node, _MOST_TRIES) + 1)), None):
        return found
    sizes = (per_node << doublings for doublings in range((MAX_DEVICES // per_node).bit_length()))
    if (enough := next(filter(works, sizes), None)) is None:
        return None
    stride = max(per_node, enough // 2 // _MOST_TRIES)
    return next(filter(works, range(enough // 2 + stride, enough, stride)), enough)


def has_room(model: CostModel, devices: int, settings: RunSettings) -> bool:
    try:
        space = Space(model, devices, settings)
    except UserError:  # the settings need another number of devices
        return False
    return any(map(space.has_room, space.lean()))


def remedies(model: CostModel, devices: int, settings: RunSettings) -> Iterator[str]:
    """Changes that each make a job fit."""
    workload = model.workload

    def changed(**changes: object) -> CostModel:
        other: Workload = dataclasses.replace(workload, **changes)  # type: ignore[arg-type]
        return CostModel(other, model.cluster, model.constants)

    unpinned: dict[str, dict[str, str | None]] = {
        "--layout auto": {"parallel.layout": "auto"},
        "--recompute full": {"training.recompute": "full"},
        "smaller micro-batches": {"training.micro_batch_tokens": None},
    }
    for remedy, values in unpinned.items():
        if has_room(model, devices, override(settings, values)):
            yield remedy
    if has_room(changed(offloads_optimizer=True), devices, settings):
        yield "--set training.offload_optimizer=true"
    if not workload.lora.rank and has_room(changed(lora=LoraSettings(rank=16)), devices, settings):
        yield "--lora-rank 16"
    elif not workload.lora.base_bits:
        packed = LoraSettings(rank=workload.lora.rank or 16, base_bits=4)
        if has_room(changed(lora=packed), devices, settings):
            yield "--lora-rank 16 " * (not workload.lora.rank) + "--set lora.base_bits=4"
    longest = workload.examples.longest
    for length in (1 << power for power in range((longest - 1).bit_length() - 1, 7, -1)):
        shorter = Examples.uniform(workload.examples.batch_size, length)
        if has_room(changed(examples=shorter), devices, settings):
            yield f"--seq-len {length}"
            break
    free = override(settings, {"parallel.layout": "auto"})
    if (needed := fewest_devices(lambda _: model, free)) and needed > devices:
        yield f"{needed:,} devices"
