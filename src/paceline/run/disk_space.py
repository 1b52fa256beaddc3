"""Refuse a run whose checkpoints and result would not fit their disks."""

import shutil
from collections import Counter
from pathlib import Path

from paceline.checkpoint.storage import is_url
from paceline.model.decoder import Decoder
from paceline.model.slices import stacks
from paceline.planner.cost.weights import block_weights, count_parameters
from paceline.run.resolve import ResolvedRun
from paceline.runtime.backend import DTYPES
from paceline.spec.errors import UserError
from paceline.spec.units import scaled

_SHORTEST_AUTO_INTERVAL_S = 60
_RECORDS_BYTES = 1 << 20


def require_space(run: ResolvedRun, steps_done: int) -> None:
    """Check the free space. Old checkpoints count as free, and object storage is unlimited."""
    settings, place = run.settings, run.folder.checkpoint_place(run.settings)
    (checkpoint, result), count = _sizes(run), _most_checkpoints(run, steps_done)
    needs = {run.folder.path: result + _RECORDS_BYTES}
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
            saves = f"up to {count} checkpoints of {scaled(checkpoint, 'B')} at a time and "
            fewer = " or keep fewer with --set checkpoint.keep=1,"
            saves = saves if count else ""
            fewer = fewer if 1 < settings.checkpoint.keep < count else ""
            raise UserError(
                f"This run needs {scaled(size, 'B')} on the disk of {homes[disk]}, which has "
                f"{scaled(free, 'B')} free. It writes {saves}a result of {scaled(result, 'B')}. "
                f"Make room,{fewer} or choose another place with --out or checkpoint.dir."
            )


def _sizes(run: ResolvedRun) -> tuple[int, int]:
    """The bytes of a checkpoint, and of the result."""
    settings, spec, optimizer = run.settings, run.inputs.source.spec, run.settings.optimizer
    assert settings.output.dtype != "auto"
    if spec.is_native:
        held = [x for x, _ in stacks(Decoder(run.inputs.model_args(settings)))]
        trained = sum(each.numel() for each in held if each.requires_grad)
        whole = sum(each.numel() for each in held)
    else:
        spec, lora = run.plan.costs.workload.spec, settings.lora
        trained = whole = count_parameters(spec)
        if lora.rank:
            trained = sum(n * block_weights(spec, x, lora).adapters for x, n in spec.kinds.items())
    moments = DTYPES[optimizer.moments_dtype].itemsize * (1 if optimizer.name == "muon" else 2)
    files = sum(map(len, run.inputs.description.files.values()))
    is_adapter = settings.lora.rank and not settings.lora.merge
    result = 4 * trained if is_adapter else whole * DTYPES[settings.output.dtype].itemsize
    return files + trained * (DTYPES[optimizer.weights_dtype].itemsize + moments), files + result


def _most_checkpoints(run: ResolvedRun, steps_done: int) -> int:
    """The most checkpoints on disk at once, which is while one more than `keep` is written."""
    saving, last = run.settings.checkpoint, run.inputs.data.sampler.steps
    if saving.every == 0:
        return 0
    steps = last - steps_done
    is_brief = steps * run.plan.prediction.step_time_s < _SHORTEST_AUTO_INTERVAL_S
    saves = (1 if is_brief else steps) if saving.every == "auto" else -(-steps // saving.every)
    for_good = (last - 1) // saving.keep_every if saving.keep_every else 0
    return min(max(saves, 1) + bool(steps_done), saving.keep + 1) + saving.keep_best + for_good
