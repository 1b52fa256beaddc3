"""The plan that a run follows."""

from collections.abc import Iterable
from dataclasses import dataclass

from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.placement import layer_costs, stage_ranges
from paceline.planner.pipeline.stages import stage_costs
from paceline.planner.plans import Plan, make_plan
from paceline.planner.search import Space, best_strategies
from paceline.spec.cluster.layout import Layout
from paceline.spec.settings.sections import RunSettings


@dataclass(frozen=True)
class RunPlan:
    costs: CostModel
    prediction: Plan
    moved_stages: tuple[range, ...] = ()
    """The stages that replace the planned ones, if layers have been moved off a slow stage."""

    @classmethod
    def best(cls, choices: Iterable[CostModel], devices: int, settings: RunSettings) -> "RunPlan":
        """Plan the first of `choices` that fits without extra recomputation, or else the last."""
        for costs in choices:
            (strategy,) = best_strategies(Space(costs, devices, settings), 1)
            prediction = make_plan(costs, strategy)
            if prediction.fits and strategy.recompute in ("none", settings.training.recompute):
                break
        return cls(costs, prediction)

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.prediction.layout)

    @property
    def stages(self) -> list[range]:
        """The layers of each pipeline stage, cut for the data's mean example."""
        count = self.layout.pp * (self.prediction.stages_per_rank or 1)
        return list(self.moved_stages) or stage_ranges(self.costs.workload, count)

    def share_of_rank(self, rank: int) -> float:
        """The share of a micro-batch's FLOPs that this rank does."""
        (blocks, head), layout = layer_costs(self.costs.workload), self.layout
        costs = stage_costs(blocks, head, self.stages)
        return sum(costs[rank // layout.stage_ranks :: layout.pp]) / sum(costs) / layout.token_ranks
