"""How the blocks are run."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.planner.recomputation import Level, block_levels
from paceline.planner.workload import Slice, Workload
from paceline.spec.layout import Layout
from paceline.spec.settings import Float8Scaling, RunSettings


@dataclass(frozen=True)
class Tuning:
    recompute: Sequence[Level] = ()
    """For each layer; by default nothing."""
    compile: bool = False
    float8: Float8Scaling | None = None

    @classmethod
    def of(cls, settings: RunSettings, workload: Workload, stages: list[range]) -> "Tuning":
        """For settings that follow a plan."""
        training, layout = settings.training, Layout.parse(settings.parallel.layout)
        assert training.recompute != "auto" and training.micro_batch_tokens
        splits = (layout.tp, layout.cp, layout.ep, settings.parallel.sequence_parallel)
        cut = Slice(training.micro_batch_tokens, *splits, training.recompute)
        float8 = training.fp8_scaling if training.precision == "fp8" else None
        return cls(block_levels(workload, cut, stages), training.compile, float8)
