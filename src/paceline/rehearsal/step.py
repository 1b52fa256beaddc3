"""Rehearse one rank's training step, and add up what it launches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from paceline.data.loading.batches import Batch
from paceline.data.loading.example import Example
from paceline.model.causal_lm import ModelArgs
from paceline.model.decoder import Decoder
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.memory import GIB, taken_bytes
from paceline.planner.plans import Plan
from paceline.planner.run_plan import RunPlan
from paceline.rehearsal.records import OperatorProfile, StepProfile
from paceline.rehearsal.stand_in import FakeGpu, rehearsing
from paceline.rehearsal.work import Work
from paceline.runtime import fake, garbage
from paceline.runtime.backend import DTYPES
from paceline.runtime.world import World
from paceline.spec.cluster.devices import Device
from paceline.spec.cluster.layout import Layout
from paceline.spec.errors import UserError
from paceline.spec.model.model import ModelSpec
from paceline.spec.settings.sections import RunSettings
from paceline.train.algorithm import find_algorithm
from paceline.train.module import TrainModule

MOST_BLOCK_PASSES = 8192
"""The limit on a rank's layers times its micro-batches, or their tiles. Each takes 30 ms."""

# An H100 roughly sustains 700 of its 989 TFLOP/s, and 2,700 of its 3,350 GB/s.
_FLOPS_SHARE, _BYTES_SHARE = 700 / 989, 2700 / 3350
_ANY_RATE = 1e-5


def rehearse_step(
    settings: RunSettings, run: RunPlan, examples: Sequence[Example], rank: int = 0
) -> StepProfile:
    """Rehearse a step for settings that follow the plan.

    The step is repeated until all warm-up is over, and the last repeat is counted.
    """
    costs, plan, devices = run.costs, run.prediction, run.layout.devices
    args = ModelArgs(costs.workload.spec, DTYPES[settings.training.precision], settings.lora)
    dummy_loss = find_algorithm(settings.training.objective).dummy_loss

    def update(batch: Batch) -> None:
        module.update(batch, dummy_loss(settings, examples, batch, module.device))

    with fake.process_group(rank, devices), rehearsing(costs.cluster.device) as backend:
        world = World(backend.device, rank, devices, costs.cluster.per_node)
        with backend.tracer.trusting():
            module = TrainModule.build(args, settings, run, world)
        module.lr, batch = _ANY_RATE, module.batch(examples)
        backend.tracer.peak_bytes = 0  # a model is built whole on the meta device, and then split
        with garbage.on_schedule():
            with backend.tracer.trusting():  # the first may wait, as ranks meet and kernels build
                first = batch.micro_batches[: None if plan.cuda_graphs else 1]
                update(replace(batch, micro_batches=first))
            for step in range(1 + plan.cuda_graphs):
                garbage.collect(step)
                backend.start_counting()
                update(batch)
    attention = cast(Decoder, module.model.stages[0]).attention_kernels.name
    return _profile(backend, settings, costs, plan, batch, rank, attention)


def require_few_passes(settings: RunSettings, spec: ModelSpec, plan: Plan) -> None:
    layout = Layout.parse(plan.layout)
    tokens = max(plan.micro_batch_tokens, settings.data.seq_len or 0)
    tiles = -(-tokens // layout.cp // (settings.training.mlp_tile_tokens or tokens))
    passes = plan.micro_batches * tiles * -(-spec.n_layers // layout.pp)
    if passes > MOST_BLOCK_PASSES:
        raise UserError(
            f"A rank's step makes {passes:,} passes through a layer, and a rehearsal takes "
            f"{MOST_BLOCK_PASSES:,}. Lower --batch-size{', or enlarge the tiles' * (tiles > 1)}."
        )


def full_examples(settings: RunSettings, count: int) -> list[Example]:
    """Examples of `data.seq_len` targets. Both sides of a pair are that long, and share none."""
    assert settings.data.seq_len is not None
    sides = 2 if settings.training.rows == "pairs" else 1
    tokens = np.arange(sides).repeat(settings.data.seq_len)
    return [Example(tokens, tokens, [settings.data.seq_len] * sides)] * count


def _profile(
    backend: FakeGpu,
    settings: RunSettings,
    costs: CostModel,
    plan: Plan,
    batch: Batch,
    rank: int,
    attention: str,
) -> StepProfile:
    gpu, launches = costs.cluster.device, backend.tracer.launches
    alike: dict[tuple[str, str], list[Work]] = defaultdict(list)
    for work, _ in launches:
        alike[work.name, work.part].append(work)
    operators = [
        OperatorProfile(*key, sum(x.launches for x in calls), sum(_seconds(x, gpu) for x in calls))
        for key, calls in alike.items()
    ]
    matmul_s, attention_s, other_s = (
        sum(each.seconds for each in operators if each.part == part)
        for part in ("matmul", "attention", "other")
    )
    peak = backend.peak_memory_bytes() / GIB
    beside = taken_bytes(costs, plan.devices) / GIB + costs.constants.memory.workspace_gib
    return StepProfile(
        model=settings.model.name,
        device=gpu.name,
        layout=plan.layout,
        rank=rank,
        tokens=batch.tokens,
        micro_batches=len(batch.micro_batches),
        recompute=str(plan.recompute_share or plan.recompute),
        cuda_graphs=backend.replays > 0,
        attention=attention,
        launches=sum(each.launches for each in operators),
        host_launches=backend.replays + sum(x.work.launches for x in launches if not x.is_in_graph),
        syncs=backend.syncs,
        matmul_s=matmul_s,
        attention_s=attention_s,
        other_s=other_s,
        flops_per_s=_flops_per_s(gpu, DTYPES[settings.training.precision].itemsize),
        bytes_per_s=gpu.memory_gb_per_s * 1e9 * _BYTES_SHARE,
        peak_memory_gib=peak,
        host_memory_gib=backend.host_bytes / GIB,
        device_memory_gib=gpu.memory_gib,
        fits=peak + beside <= gpu.memory_gib,
        operators=sorted(operators, key=lambda each: -each.seconds),
    )


def _seconds(work: Work, gpu: Device) -> float:
    compute_s = work.flops and work.flops / _flops_per_s(gpu, work.operand_bytes)
    return max(compute_s, work.bytes / (gpu.memory_gb_per_s * 1e9 * _BYTES_SHARE))


def _flops_per_s(gpu: Device, operand_bytes: int) -> float:
    rates = {1: gpu.fp8_tflops, torch.bfloat16.itemsize: gpu.bf16_tflops}
    return (rates.get(operand_bytes) or gpu.fp32_tflops or 1) * 1e12 * _FLOPS_SHARE
