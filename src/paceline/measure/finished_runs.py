"""Calibrate a cluster from runs that were made on it."""

import math
import statistics
from collections.abc import Sequence

from pydantic import ValidationError

from paceline.planner.catalogue.models import find_spec
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.plans import make_plan
from paceline.planner.search import Space, best_strategies
from paceline.planner.workload import Examples, paceline_workload
from paceline.spec.cluster.devices import Cluster
from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.run.result import result_of, unusual_steps
from paceline.spec.settings.run_file import load_settings


def cluster_of(folder: RunFolder) -> Cluster:
    try:
        return Cluster.model_validate(folder.plan()["cluster"])
    except (KeyError, ValidationError):
        raise UserError(f"plan.json in {folder.path} describes no cluster.") from None


def with_measured_factors(cluster: Cluster, folders: Sequence[RunFolder]) -> Cluster:
    plain = cluster.model_copy(update={"time_factor": 1, "memory_factor": 1})
    times, memories = zip(*(_factors(plain, folder) for folder in folders), strict=True)
    factors = {"time_factor": times, "memory_factor": memories}
    medians = {key: float(f"{statistics.median(each):.4g}") for key, each in factors.items()}
    return cluster.model_copy(update=medians)


def _factors(cluster: Cluster, folder: RunFolder) -> tuple[float, float]:
    """The run's step time and memory, over what this cluster predicts for it."""
    devices, settings = cluster_of(folder).devices, load_settings(folder.settings_file)
    if (used := cluster_of(folder).device.name) != cluster.device.name:
        raise UserError(
            f"{folder.path} ran on {used}, so it says nothing of {cluster.device.name}."
        )
    steps = folder.metrics()
    numbers = [each["step"] for each in steps]
    if unusual_steps(numbers, folder.events()).issuperset(numbers):
        raise UserError(
            f"{folder.path} has no step to go by: a job's first and traced ones do not count."
        )
    examples = Examples(**folder.plan()["examples"])
    model = CostModel(paceline_workload(settings, find_spec(settings.model)[1], examples), cluster)
    plan = make_plan(model, best_strategies(Space(model, devices, settings), 1)[0])
    traced = min((each["first_step"] for each in folder.events("profiled")), default=math.inf)
    untraced = [each for each in steps if each["step"] < traced]  # the profiler takes memory too
    memory_gib = max(each["peak_memory_gib"] for each in untraced or steps)
    return result_of(folder).step_time_s / plan.step_time_s, memory_gib / plan.peak_memory_gib
