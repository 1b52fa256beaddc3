"""A plan, in the words and charts that a diagnosis has."""

from collections import defaultdict
from pathlib import Path

from paceline.diagnose.exhibits import Bars, Exhibit, Lines, Table
from paceline.diagnose.findings import Diagnosis, Recording
from paceline.diagnose.schedules import draw_schedule
from paceline.planner.cost_model import CostModel
from paceline.planner.operators import operators
from paceline.planner.pipeline_time import times_of_stages
from paceline.planner.placement import place
from paceline.planner.plans import Plan, PlanReport
from paceline.planner.roofline import peak_flops
from paceline.planner.step_time import pipeline_of
from paceline.planner.workload import Strategy
from paceline.spec.units import duration, scaled

_LEVERS = {
    "matmuls": "the device's arithmetic",
    "attention": "attention, which shorter examples would cut",
    "elementwise": "memory bandwidth",
    "weight copies": "memory bandwidth; larger micro-batches would help",
    "optimiser": "the optimiser; a larger batch would help",
    "host": "starting operators; larger micro-batches would help",
    "recomputation": "recomputation; more devices would spare it",
    "pipeline bubble": "the pipeline's bubble; a larger batch would help",
    "data traffic": "the traffic in weights and gradients; a larger batch would help",
}


def describe_plan(report: PlanReport, model: CostModel, best: Strategy) -> Diagnosis:
    plan = report.plans[0]
    found = Recording("plan", f"{Path(report.model).name} on {plan.devices:,} x {report.device}")
    found.figures = {
        "Parameters": scaled(report.parameters),
        "Tokens a step": scaled(plan.tokens_per_s * plan.step_time_s),
    }
    found.figures |= {
        name: cell
        for name, cell in plan_row(plan, report).items()
        if cell and name in ("Layout", "Step", "MFU", "GiB", "Run", "Cost")
    }
    if not plan.fits:
        found.find("Nothing fits", shortfall(report), remedy(report), 1, "memory")
    low, high = map(duration, plan.step_time_range_s)
    found.find(
        f"It is bound by {bound_by(plan)}",
        f"That is {duration(plan.time_parts_s[plan.bound])} of a step of "
        f"{duration(plan.step_time_s)}, which is likely to take {low} to {high}.",
        "This is a prediction. `paceline probe --from` on a short run calibrates it.",
        plan.time_parts_s[plan.bound] / plan.step_time_s,
    )
    names = [f"{place}. {each.layout}" for place, each in enumerate(report.plans, 1)]
    times = {
        part: [x.time_parts_s.get(part, 0) for x in report.plans]
        for each in report.plans
        for part in each.time_parts_s
    }
    sizes = {
        part: [x.memory_parts_gib[part] for x in report.plans] for part in plan.memory_parts_gib
    }
    note = " ".join(
        f"* Paceline can plan this but not train it: {x}."
        for x in {each.plan_only for each in report.plans}
        if x
    )
    found.exhibits = [
        Table("Layouts", [plan_row(each, report) for each in report.plans], note),
        Bars("Time of a step", "s", names, times, "On the busiest rank."),
        Bars(
            "Memory",
            "GiB",
            names,
            sizes,
            f"On the fullest rank, which has {report.device_memory_gib:,.1f} GiB.",
        ),
        *_about_best(model, best),
    ]
    if report.scaling:
        series = {
            "MFU": ([x.devices for x in report.scaling], [100 * x.mfu for x in report.scaling])
        }
        found.exhibits.append(
            Lines("Scaling", "Devices", "MFU, %", series, log_axes="x", is_from_zero=True)
        )
        found.exhibits.append(Table("The best layout at each size", scaling_rows(report)))
    return Diagnosis([found], report.notices)


def bound_by(plan: Plan) -> str:
    return _LEVERS.get(plan.bound, f"its {plan.bound}")


def shortfall(report: PlanReport) -> str:
    needed = sum(report.plans[0].memory_parts_gib.values())
    excess = needed - report.device_memory_gib
    return f"The closest needs {needed:,.1f} GiB, which is {excess:,.1f} more than a device has."


def remedy(report: PlanReport) -> str:
    ways = "; or with ".join(report.advice)
    return f"It would fit with {ways}." if ways else "No single change would make it fit."


def scaling_rows(report: PlanReport) -> list[dict[str, str]]:
    return [{"Devices": f"{each.devices:,}"} | plan_row(each, report) for each in report.scaling]


def plan_row(plan: Plan, report: PlanReport) -> dict[str, str]:
    chunks = f" x{plan.stages_per_rank}" if (plan.stages_per_rank or 1) > 1 else ""
    return {
        "Layout": plan.layout + " *" * bool(plan.plan_only),
        "Micro-batches": f"{plan.micro_batches:,} x {plan.micro_batch_tokens:,}",
        "Schedule": (plan.schedule or "") + chunks,
        "Recompute": f"{plan.recompute_share:.0%}"
        if plan.recompute_share
        else plan.recompute.removesuffix("none"),
        "ZeRO": "" if report.framework == "paceline" else str(plan.zero_stage),
        "Step": duration(plan.step_time_s),
        "MFU": f"{plan.mfu:.1%}",
        "GiB": f"{plan.peak_memory_gib:,.1f}",
        "Fits": "" if plan.fits else "no",
        "Run": "" if plan.days is None else duration(plan.days * 86400),
        "Cost": "" if plan.cost is None else f"{plan.cost:,.{2 if plan.cost < 100 else 0}f}",
    }


def _about_best(model: CostModel, best: Strategy) -> list[Exhibit]:
    pipeline, device = pipeline_of(model, best), model.cluster.device
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    for layer, count in place(model.workload, 1, 1).ranks[0]:
        for operator in operators(model.workload, layer, pipeline.cut):
            for kernel in (each for each in operator.kernels if each.flops):
                for at, figure in enumerate(
                    (kernel.flops, kernel.bytes, model.roofline.seconds(kernel))
                ):
                    totals[operator.name.replace("_", " ")][at] += count * figure
    points = {
        name: (flops / max(moved, 1), flops / seconds / 1e12)
        for name, (flops, moved, seconds) in totals.items()
    }
    peak = (
        (device.fp8_tflops or 0)
        if model.workload.precision == "fp8"
        else peak_flops(device, model.workload.precision) / 1e12
    )
    ridge = peak * 1e3 / device.memory_gb_per_s
    intensities = [ridge, *(x for x, _ in points.values())]
    x = [min(intensities) / 4, ridge, max(intensities) * 2]
    roof = {"Limit": (x, [peak * min(each / ridge, 1) for each in x])}
    note = "The best layout's matmuls and attention as predicted, under the device's limits."
    exhibits: list[Exhibit] = [
        Lines(
            "Roofline",
            "FLOPs for each byte moved",
            "TFLOP/s",
            roof,
            points=points,
            log_axes="xy",
            note=note,
        )
    ]
    if pipeline.ranks > 1:
        stages = times_of_stages(model, pipeline)
        exhibits.append(
            draw_schedule(
                pipeline.ranks,
                pipeline.micro_batches,
                stages,
                pipeline.is_split,
                "the predicted passes",
            )
        )
    return exhibits
