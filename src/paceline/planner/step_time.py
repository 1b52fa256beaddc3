"""The time of a whole step: its passes, the traffic of data parallelism, and the optimiser."""

from paceline.planner.cost_model import CostModel
from paceline.planner.layer_time import Parts
from paceline.planner.matrices import table_weights
from paceline.planner.pipeline_time import Pipeline, PipelineTime, pipeline_parts, pipeline_time
from paceline.planner.placement import rank_weights
from paceline.planner.shards import Shards, shards_of
from paceline.planner.workload import Slice, Strategy, Workload, micro_batches

# AdamW reads the weight, gradient and moments and writes all but the gradient, in fp32. The
# gradient is also read for its norm, and cleared.
_OPTIMIZER_BYTES = 36
_QUANTIZER_BYTES = 24
_HOST_BYTES_PER_S = 20e9  # each way, over PCIe 4.0


def pipeline_of(model: CostModel, strategy: Strategy) -> Pipeline:
    batches, layout = micro_batches(model.workload.examples, strategy), strategy.layout
    cut, is_split = Slice.of(strategy, batches.mean_tokens), strategy.schedule == "zero_bubble"
    return Pipeline(cut, batches.number, layout.pp, strategy.chunks, is_split, layout.devices)


def step_time(model: CostModel, strategy: Strategy, simulated: bool = True) -> float:
    """If not `simulated`, a close lower bound."""
    pipeline = pipeline_of(model, strategy)
    passes = pipeline_time(model, pipeline, simulated)
    rest = _beside_the_passes(model, strategy, pipeline, passes)
    return model.slowdown(pipeline.devices) * (passes.seconds + sum(rest.values()))


def step_parts(model: CostModel, strategy: Strategy) -> Parts:
    """Where that time goes on the busiest rank, the largest part first."""
    pipeline = pipeline_of(model, strategy)
    passes = pipeline_time(model, pipeline, True)
    rest = _beside_the_passes(model, strategy, pipeline, passes)
    parts = pipeline_parts(model, pipeline, passes) | rest
    largest_first = sorted(parts.items(), key=lambda item: -item[1])
    return {name: model.slowdown(pipeline.devices) * each for name, each in largest_first if each}


def _beside_the_passes(
    model: CostModel, strategy: Strategy, pipeline: Pipeline, passes: PipelineTime
) -> Parts:
    layout = strategy.layout
    weights = rank_weights(model.workload, passes.busiest, layout.tp, layout.ep)
    groups = shards_of(model.workload, strategy, weights)
    # Nothing hides the first unit's gather, or the last one's reduction.
    bare = min(max(sum(weights.largest_block), weights.table) / max(sum(weights.all), 1), 1)
    updated = sum(each.trained / (each.ranks if strategy.zero_stage else 1) for each in groups)
    return {
        "data traffic": _data_traffic(model, strategy, pipeline, passes, groups, bare),
        "weight copies": _copies(model, strategy, pipeline, groups) / model.roofline.bytes_per_s,
        "optimizer": updated * _OPTIMIZER_BYTES / model.roofline.bytes_per_s,
        "offloading": 8 * updated / _HOST_BYTES_PER_S * model.workload.offloads_optimizer,
        "tied embeddings": _tied(model, strategy),
        "between steps": model.constants.time.step_overhead_ms * 1e-3,
    }


def _tied(model: CostModel, strategy: Strategy) -> float:
    """The first and last stages trade their gradients of the table that they share."""
    workload, layout = model.workload, strategy.layout
    if layout.pp == 1 or not workload.shape.tied_embeddings or workload.lora.rank:
        return 0
    shards = layout.shards if strategy.zero_stage == 3 else 1
    sent = table_weights(workload.shape, layout.tp) * _wire_bytes(workload) / shards
    return model.network.send(sent, layout.devices)


def _wire_bytes(workload: Workload) -> int:
    """Of a gradient."""
    return 4 if max(workload.framework.gradient_bytes, workload.value_bytes) > 2 else 2


def _data_traffic(
    model: CostModel,
    strategy: Strategy,
    pipeline: Pipeline,
    passes: PipelineTime,
    groups: list[Shards],
    bare: float,
) -> float:
    """What gathers and reductions add to a step. No compute hides the share `bare` of each."""

    def exposed(seconds: float, beside_s: float) -> float:
        return bare * seconds + model.exposed("data", (1 - bare) * seconds, beside_s)

    by_group = [_collectives(model, strategy, pipeline, group) for group in groups]
    gather, regather, scatter, replicas = map(sum, zip(*by_group, strict=True))
    count, (forward, *rest) = pipeline.micro_batches, passes.busiest_passes
    # With several stages on a rank, the first is done with its weights well before the last.
    reach = min(1 + (pipeline.ranks - 1) * (1 - 1 / pipeline.chunks), count)
    forward, backward = forward * reach, sum(rest) * reach
    if strategy.regathers_weights:
        first, each = 0.0, regather + scatter
        gathers = count * exposed(gather, forward)
    else:
        is_every_time = strategy.zero_stage >= 2 and pipeline.ranks == 1
        first, each = (0, scatter) if is_every_time else (scatter, 0)
        gathers = exposed(gather, forward)
    last = exposed(each + first + replicas, backward)
    return gathers + (count - 1) * exposed(each, backward) + last


def _collectives(
    model: CostModel, strategy: Strategy, pipeline: Pipeline, group: Shards
) -> tuple[float, float, float, float]:
    """A forward gather, a backward gather, a reduce-scatter, and the sum over replicas."""
    network, workload, ranks, stride = model.network, model.workload, group.ranks, group.stride
    gradients = group.trained * _wire_bytes(workload)
    calls = group.trained / (1 << 27) + 1 if strategy.zero_stage < 3 else _units(model, pipeline)

    def gather(whole_bytes: float, size: int = ranks) -> float:
        return calls * network.gather(whole_bytes / calls, size, stride)

    if not strategy.zero_stage:
        size = ranks * group.replicas
        return 0, 0, 0, calls * network.all_reduce(gradients / calls, size, stride)
    moved = group.weights if strategy.zero_stage == 3 else group.trained
    whole = group.computed_bytes if strategy.zero_stage == 3 else moved * workload.value_bytes
    within = network.within(ranks, stride)
    is_float8 = workload.precision == "fp8" and workload.framework.own_backward
    forward = gather(moved * 17 / 16 if strategy.quantize_weights or is_float8 else whole)
    backward = gather(whole, within) if strategy.secondary_shards else forward
    scatter = gather(gradients)
    if strategy.gradient_bits:
        across = group.trained / within * (strategy.gradient_bits + 0.5) / 8
        scatter = network.all_to_all(group.trained * 17 / 16, within, stride)
        scatter += network.all_to_all(across, ranks // within, stride * within)
    replicas = network.all_reduce(gradients / ranks / calls, group.replicas, stride * ranks)
    return forward, backward, scatter, calls * replicas


def _units(model: CostModel, pipeline: Pipeline) -> float:
    """That FSDP gathers one by one on a rank."""
    return model.workload.shape.n_layers / pipeline.ranks + 1


def _copies(
    model: CostModel, strategy: Strategy, pipeline: Pipeline, groups: list[Shards]
) -> float:
    """The bytes that are moved in memory to cast, pack and unpack weights and gradients."""
    workload, total = model.workload, 0.0
    size, count = workload.value_bytes, pipeline.micro_batches
    gathers = 2 * count if strategy.regathers_weights else 1
    reductions = count if pipeline.ranks == 1 else 1
    for group in groups if strategy.zero_stage == 3 else ():
        if group.ranks * group.replicas == 1:
            total += 2 * count * (4 + size) * group.trained * (size < 4)
            continue
        gather = 2 * size + (4 + size) / group.ranks + _QUANTIZER_BYTES * strategy.quantize_weights
        reduction = size + 4 + 12 / group.ranks + _QUANTIZER_BYTES * bool(strategy.gradient_bits)
        total += gathers * gather * group.weights + reductions * reduction * group.trained
    return total
