"""Check that a model fits its devices, and size its KV cache."""

from dataclasses import dataclass

from paceline.inference.options import EngineSettings
from paceline.measure.local_cluster import local_cluster
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.memory import GIB
from paceline.planner.layouts import given_layout
from paceline.planner.serving import serving_plan
from paceline.planner.workload import Examples, paceline_workload
from paceline.spec.errors import UserError
from paceline.spec.model.layers import PAGE_TOKENS
from paceline.spec.model.model import ModelSpec
from paceline.spec.settings.run_file import load_settings
from paceline.spec.settings.sections import Precision
from paceline.spec.units import gib

_LEAST_TOKENS = 256  # of a request, for a model to count as fitting
_GPU_SHARE, _GPU_WORKSPACE_BYTES, _HOST_SHARE, _USUAL_HOST_BYTES = 0.9, 2 * GIB, 0.5, 2 * GIB


@dataclass(frozen=True)
class Sizes:
    pages: int
    max_len: int
    max_batch: int
    batch_tokens: int


def require_fit(spec: ModelSpec, settings: EngineSettings, precision: Precision) -> None:
    """Refuse a model that is too large before any weight is read, and say what would fit."""
    devices = settings.devices
    run = load_settings(None, {"training.precision": precision, "parallel.layout": f"tp={devices}"})
    given_layout(run.parallel, devices, spec)
    workload = paceline_workload(run, spec, Examples.uniform(1, _LEAST_TOKENS))
    model = CostModel(workload, local_cluster(devices, devices))
    asked = serving_plan(model, devices, settings.weight_bits or 8 * model.workload.value_bytes, 1)
    if not asked.fits:
        fitting = [bits for bits in (8, 4) if serving_plan(model, devices, bits, 1).fits]
        way_out = "Even 4 bits do not fit. Use more --devices."
        if fitting:
            way_out = f"It fits with --weight-bits {fitting[0]}, or use more --devices."
        raise UserError(
            f"The weights take {asked.weights_gib:,.1f} GiB of a device's "
            f"{model.cluster.device.memory_gib:,.1f}, which leaves no room for a request. "
            f"{way_out} `paceline plan --serve` lists the choices."
        )


def size_cache(
    spec: ModelSpec,
    settings: EngineSettings,
    page_bytes: int,
    free_bytes: int,
    is_gpu: bool,
    batches_kept: int = 4,
) -> Sizes:
    context = spec.steady_positions
    if (settings.max_len or 0) > context:
        raise UserError(
            f"--max-len is {settings.max_len:,}, and the model can take {context:,} tokens."
        )
    max_len, max_batch = settings.max_len or context, settings.max_batch or (256 if is_gpu else 64)
    each = -(-max_len // PAGE_TOKENS)
    if settings.cache_gib is not None:
        if (budget := settings.cache_gib * GIB) > free_bytes:
            raise UserError(
                f"--cache-gib is {settings.cache_gib:g}, and only {gib(free_bytes)} is free."
            )
    elif is_gpu:
        budget = max(_GPU_SHARE * free_bytes - _GPU_WORKSPACE_BYTES, free_bytes / 4)
    else:
        asked = (each + 1) * page_bytes if settings.max_len else 0
        budget = min(max(_USUAL_HOST_BYTES, asked), _HOST_SHARE * free_bytes)
    # More than some whole batches would be of little use. One page is the blank one.
    pages = min(int(budget // page_bytes) - 1, batches_kept * max_batch * each)
    if pages < (least := each if settings.max_len else 1):
        needed = (1 + least) * page_bytes
        raise UserError(
            f"A cache of {gib(budget)} is too small: a request needs {gib(needed)}. Raise "
            "--cache-gib or lower --max-len."
        )
    batch_tokens = settings.batch_tokens or (4096 if is_gpu else 512)
    return Sizes(pages, min(max_len, pages * PAGE_TOKENS), max_batch, batch_tokens)
