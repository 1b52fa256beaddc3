"""Which layouts a model can be trained in."""

import dataclasses
import math
from collections.abc import Iterator

from paceline.spec.architecture import Architecture
from paceline.spec.errors import UserError
from paceline.spec.layout import Layout
from paceline.spec.settings import ParallelSettings


def choose_layout(settings: ParallelSettings, devices: int, shape: Architecture) -> Layout:
    """The layout that was asked for, if it can work, or else the default."""
    layout = Layout(fsdp=devices) if settings.layout == "auto" else Layout.parse(settings.layout)
    _require_useful(settings, layout, shape)
    _require_workable(layout, devices, shape, settings.chunks)
    return layout


def _require_workable(layout: Layout, devices: int, shape: Architecture, chunks: int) -> None:
    if layout.devices != devices:
        reason: str | None = f"it takes {layout.devices} devices, and the job has {devices}"
    else:
        reason = obstacle(layout, shape, chunks)
    if reason:
        others = sorted(workable(devices, shape, chunks), key=lambda each: _distance(each, layout))
        raise UserError(
            f"--layout {layout} cannot work: {reason}. "
            f"The nearest that can: {'  '.join(map(str, others[:3]))}"
        )


def _require_useful(settings: ParallelSettings, layout: Layout, shape: Architecture) -> None:
    """Refuse a setting that this layout would ignore."""
    is_sharded = max(layout.shards, layout.expert_shards if shape.experts else 1) > 1
    needs = {
        "sequence_parallel": (layout.tp > 1, "tp"),
        "schedule": (layout.pp > 1, "pp"),
        "stages_per_rank": (layout.pp > 1, "pp"),
        "quantize_weights": (is_sharded, "fsdp"),
        "secondary_shards": (is_sharded, "fsdp"),
        "gradient_bits": (is_sharded, "fsdp"),
    }
    for name, (is_used, dimension) in needs.items():
        if not is_used and getattr(settings, name) != getattr(ParallelSettings(), name):
            raise UserError(f"parallel.{name} needs {dimension} above 1; the layout is {layout}.")
    if settings.schedule == "1f1b" and settings.chunks > 1:
        raise UserError("parallel.stages_per_rank needs the interleaved or zero_bubble schedule.")
    if settings.secondary_shards and (layout.pp > 1 or not settings.reshard_after_forward):
        raise UserError(
            "parallel.secondary_shards would gain nothing: under a pipeline, or without "
            "reshard_after_forward, the backward pass gathers no weights."
        )


def obstacle(layout: Layout, shape: Architecture, chunks: int = 1) -> str | None:
    """Why the model cannot be split this way, with `chunks` stages on each pipeline rank."""
    heads, kv_heads, tp = shape.n_heads, shape.n_kv_heads, layout.tp
    if heads % layout.token_ranks:
        split = " x ".join(name for name in ("tp", "cp") if getattr(layout, name) > 1)
        return f"{split} must divide the model's {heads} attention heads"
    if kv_heads % tp and tp % kv_heads:
        return f"tp must divide the model's {kv_heads} KV heads, or be a multiple of that"
    if tp > min(shape.vocab_size, shape.intermediate_size):
        return "tp is larger than the vocabulary or the feed-forward layer"
    if layout.pp > 1 and layout.pp * chunks > shape.n_layers + 1:
        return f"{shape.n_layers} layers and a head cannot fill {layout.pp * chunks} stages"
    if layout.ep > 1 and shape.experts is None:
        return "ep needs a model with experts"
    if shape.experts and shape.experts.count % layout.ep:
        return f"ep must divide the model's {shape.experts.count} experts"
    if layout.stage_ranks % layout.ep:
        return f"ep is carved out of dp x fsdp x tp x cp, so it must divide {layout.stage_ranks}"
    return None


def workable(devices: int, shape: Architecture, chunks: int = 1) -> Iterator[Layout]:
    for tp in _divisors(math.gcd(devices, shape.n_heads)):
        for cp in _divisors(math.gcd(devices, shape.n_heads) // tp):
            for pp in _divisors(devices // (tp * cp)):
                for ep in _divisors(shape.experts.count if shape.experts else 1):
                    data_ranks = devices // (tp * cp * pp)
                    if not obstacle(Layout(data_ranks, 1, tp, pp, cp, ep), shape, chunks):
                        for dp in _divisors(data_ranks):
                            yield Layout(dp, data_ranks // dp, tp, pp, cp, ep)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _distance(one: Layout, other: Layout) -> tuple[float, int]:
    """How far the sizes are apart. Of equals, the one that shards more needs less memory."""
    sizes = zip(dataclasses.astuple(one), dataclasses.astuple(other), strict=True)
    return round(sum(abs(math.log(a / b)) for a, b in sizes), 6), -one.fsdp
