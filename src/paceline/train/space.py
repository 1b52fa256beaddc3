"""Refuse a run whose checkpoints and result would not fit their disks."""

import math
import shutil
from collections import Counter
from pathlib import Path

from paceline.checkpoint.storage import is_url
from paceline.model.decoder import Decoder
from paceline.model.pieces import stacks
from paceline.planner.cost.matrices import count_parameters
from paceline.runtime.backend import DTYPES
from paceline.spec.architecture import Architecture
from paceline.spec.errors import UserError
from paceline.spec.units import scaled
from paceline.train.job import Job

_SHORTEST_AUTO_INTERVAL_S = 60
_RECORDS_BYTES = 1 << 20


def require_space(job: Job, steps_done: int) -> None:
    """What the place already holds counts as room, since it is replaced. A bucket has no limit."""
    settings, place = job.settings, job.folder.checkpoint_place(job.settings)
    (checkpoint, result), count = _sizes(job), _most_checkpoints(job, steps_done)
    needs = {job.folder.path: result + _RECORDS_BYTES}
    if count and not is_url(place := place.removeprefix("file://")):
        held = len([*Path(place).glob("step-*")])
        needs[Path(place)] = needs.get(Path(place), 0) + checkpoint * max(count - held, 1)
    by_disk, homes = Counter[int](), {}
    for path, size in needs.items():
        there = next(each for each in (path, *path.parents) if each.exists())
        by_disk[there.stat().st_dev] += size
        homes[there.stat().st_dev] = there
    for disk, size in by_disk.items():
        if (free := shutil.disk_usage(homes[disk]).free) < size:
            saves = f"up to {count} checkpoints of {scaled(checkpoint, 'B')} at a time and " * bool(
                count
            )
            fewer = " or keep fewer with --set checkpoint.keep=1," * (
                1 < settings.checkpoint.keep < count
            )
            raise UserError(
                f"This run needs {scaled(size, 'B')} on the disk of {homes[disk]}, which has "
                f"{scaled(free, 'B')} free. It writes {saves}a result of {scaled(result, 'B')}. "
                f"Make room,{fewer} or choose another place with --out or checkpoint.dir."
            )


def _sizes(job: Job) -> tuple[int, int]:
    """The bytes of a checkpoint, and of the result."""
    settings, shape, optimizer = job.settings, job.source.architecture, job.settings.optimizer
    assert settings.output.dtype != "auto"
    if isinstance(shape, Architecture):
        held = [x for x, _ in stacks(Decoder(shape, DTYPES["fp32"], settings.lora))]
        trained = sum(each.numel() for each in held if each.requires_grad)
        whole = sum(each.numel() for each in held)
    elif job.weights:
        trained = whole = sum(map(math.prod, job.weights.shapes.values()))
    else:
        trained = whole = count_parameters(job.costs.workload.shape)
    moments = DTYPES[optimizer.moments_dtype].itemsize * (1 if optimizer.name == "muon" else 2)
    files = sum(map(len, job.description.files.values()))
    is_adapter = settings.lora.rank and not settings.lora.merge
    result = 4 * trained if is_adapter else whole * DTYPES[settings.output.dtype].itemsize
    return files + trained * (DTYPES[optimizer.weights_dtype].itemsize + moments), files + result


def _most_checkpoints(job: Job, steps_done: int) -> int:
    """At one time, which is while one more than `keep` is being written."""
    saving, last = job.settings.checkpoint, job.data.order.steps
    if saving.every == 0:
        return 0
    steps = last - steps_done
    is_brief = steps * job.plan.step_time_s < _SHORTEST_AUTO_INTERVAL_S
    saves = (1 if is_brief else steps) if saving.every == "auto" else -(-steps // saving.every)
    for_good = (last - 1) // saving.keep_every if saving.keep_every else 0
    return min(max(saves, 1) + bool(steps_done), saving.keep + 1) + saving.keep_best + for_good
