"""A strategy with its predictions, as users see it."""

from dataclasses import dataclass
from typing import Any

from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.memory import GIB, fits, peak_memory
from paceline.planner.cost.roofline import peak_flops
from paceline.planner.cost.step_time import step_parts, step_time
from paceline.planner.workload import Strategy, has_compute_copies, micro_batches


@dataclass(frozen=True)
class Plan:
    layout: str
    devices: int
    micro_batch_tokens: int
    micro_batches: int
    """The number for each data-parallel rank, in one step."""
    schedule: str | None
    stages_per_rank: int | None
    recompute: str
    zero_stage: int
    step_time_s: float
    step_time_range_s: tuple[float, float]
    """Nine in ten measured runs were as close to their predictions as this."""
    tokens_per_s: float
    mfu: float
    peak_memory_gib: float
    """As a run reports it: reserved by the allocator on a GPU, and resident on a CPU."""
    fits: bool
    days: float | None
    cost: float | None
    bound: str
    """The part that takes longest."""
    time_parts_s: dict[str, float]
    """Where the time goes, on the busiest rank."""
    memory_parts_gib: dict[str, float]
    """Where the memory goes, on the fullest rank. All but `driver` add up to the peak."""
    plan_only: str | None
    """Why Paceline cannot train this, if it cannot."""
    recompute_share: float | None = None
    """The share of activations freed, if `recompute` is `selective` and it is not the usual 0.4."""
    cuda_graphs: bool = False
    """Whether micro-batches are replayed from captured graphs."""
    compute_copies: bool = False
    """Whether the trained weights have 16-bit copies, which they do where there is room."""
    reference_s: float = 0.0
    """Under DPO, the reference model's pass before step 1, per step. It is in `days` and `cost`."""

    @property
    def settings(self) -> dict[str, Any]:
        """The overrides that make a run follow this plan."""
        return {
            "parallel.devices": self.devices,
            "parallel.layout": self.layout,
            "parallel.schedule": self.schedule or "auto",
            "parallel.stages_per_rank": self.stages_per_rank,
            "training.micro_batch_tokens": self.micro_batch_tokens,
            "training.recompute": self.recompute_share or self.recompute,
        }


@dataclass(frozen=True)
class PlanReport:
    model: str
    parameters: int
    framework: str
    precision: str
    batch_size: int
    seq_len: int
    tokens: float | None
    """The number of tokens that `days` and `cost` are for."""
    device: str
    device_memory_gib: float
    plans: list[Plan]
    """Best first. If none fits, those that come closest."""
    scaling: list[Plan]
    """The best plan for each of several numbers of devices."""
    advice: list[str]
    """What would make the job fit, if it does not."""
    notices: list[str]


def make_plan(model: CostModel, strategy: Strategy, tokens: float | None = None) -> Plan:
    workload, cluster, layout = model.workload, model.cluster, strategy.layout
    seconds, parts = step_time(model, strategy), step_parts(model, strategy)
    memory = peak_memory(model, strategy)
    rate, error = workload.examples.tokens / seconds, model.constants.accuracy.time_p90
    # A forward pass is a third of both, or half where the weights need no gradients.
    reference_s = workload.reference_share * seconds / (2 if workload.lora.rank else 3)
    hours = None if tokens is None else tokens / rate / 3600 * (1 + reference_s / seconds)
    price, peak = cluster.price_per_hour, peak_flops(cluster.device, workload.precision)
    return Plan(
        layout=str(layout),
        devices=layout.devices,
        micro_batch_tokens=strategy.micro_batch_tokens,
        micro_batches=micro_batches(workload.examples, strategy).number,
        schedule=strategy.schedule if layout.pp > 1 else None,
        stages_per_rank=strategy.chunks if layout.pp > 1 else None,
        recompute=strategy.recompute if isinstance(strategy.recompute, str) else "selective",
        zero_stage=strategy.zero_stage,
        step_time_s=seconds,
        step_time_range_s=(seconds / (1 + error), seconds / (1 - error)),
        tokens_per_s=rate,
        mfu=workload.flops / seconds / layout.devices / peak,
        peak_memory_gib=memory.reserved / GIB,
        fits=fits(model, memory),
        days=None if hours is None else hours / 24,
        cost=None if hours is None or price is None else hours * price * layout.devices,
        bound=next(iter(parts)),
        time_parts_s=parts,
        memory_parts_gib={name: size / GIB for name, size in memory._asdict().items()},
        plan_only=_plan_only(model),
        recompute_share=None if isinstance(strategy.recompute, str) else strategy.recompute,
        cuda_graphs=strategy.cuda_graphs,
        compute_copies=has_compute_copies(workload, strategy),
        reference_s=reference_s,
    )


def _plan_only(model: CostModel) -> str | None:
    workload, device = model.workload, model.cluster.device
    reasons = {
        f"it is for {workload.framework.name}": not workload.framework.recomputes,
        "it does not implement this model": workload.spec.implementation is None,
        f"it does not run on {device.name}": device.kind == "other",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
