"""Check a run's inputs and settle its defaults, before anything is written or any worker starts."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from paceline.checkpoint.export import Description
from paceline.checkpoint.storage import is_url
from paceline.data.files.readers import absolute
from paceline.data.loading.run_data import RunData
from paceline.data.tokenization.changed_model import open_model
from paceline.model.foreign_files import true_to_size
from paceline.model.untrained_tokens import untrained_tokens
from paceline.model.weight_files import WeightFiles, whole_pieces
from paceline.parallel.tuning import Tuning
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.placement import layer_costs, stage_ranges
from paceline.planner.layouts import given_layout, require_sampler_fits
from paceline.planner.pipeline.stages import stage_costs
from paceline.planner.plans import Plan, make_plan
from paceline.planner.search import Space, best_strategies
from paceline.planner.workload import own_workload
from paceline.runtime.backend import backend_of, local_device
from paceline.spec.architecture import Architecture
from paceline.spec.cluster.devices import Cluster
from paceline.spec.cluster.layout import Layout
from paceline.spec.errors import UserError
from paceline.spec.functions import digest_of, made_absolute
from paceline.spec.model.source import ModelSource, locate_model
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.consistency import require_consistent, require_suits_precision
from paceline.spec.settings.run_file import override
from paceline.spec.settings.sections import DEFAULT_SEQ_LEN, LoraSettings, RunSettings

# The usual rate for a model 4096 wide, and the most that a narrow one gets. In between the rate
# goes as 1 / width, since Adam moves a layer's output in proportion to its number of inputs.
_RATES = {"scratch": (3e-4, 3e-3), "full": (2e-5, 2e-4), "lora": (2e-4, 1e-3)}
_POST_TRAINING_SHARE = 0.05  # of those, for preferences and rewards


@dataclass(frozen=True)
class Job:
    """A run's checked inputs and its plan. Every rank has the same."""

    settings: RunSettings
    """With a value for everything that has a default."""
    source: ModelSource
    data: RunData
    weights: WeightFiles | None
    """None when training from scratch."""
    costs: CostModel
    plan: Plan
    moved_stages: tuple[range, ...] = ()
    """In place of the planned ones, if layers have been moved off a slow stage."""

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.output.dir))

    @cached_property
    def description(self) -> Description:
        return Description.of(self.source, self.data.new_template, self.data.train.summary.stop_ids)

    @cached_property
    def digests(self) -> dict[str, str]:
        """Of the inputs that a checkpoint does not hold."""
        rl, digests = self.settings.rl, {"data": self.data.train.digest}
        if self.weights:
            digests["weights"] = self.weights.digest()
        if rl.rewards:
            digests["rewards"] = digest_of(rl)
        return digests

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.settings.parallel.layout)

    @property
    def stages(self) -> list[range]:
        """The layers of each pipeline stage, cut for the data's mean example."""
        count = self.layout.pp * self.settings.parallel.chunks
        return list(self.moved_stages) or stage_ranges(self.costs.workload, count)

    def stage_share(self, rank: int) -> float:
        """The share of a micro-batch's operations that this rank does."""
        (blocks, head), layout = layer_costs(self.costs.workload), self.layout
        costs = stage_costs(blocks, head, self.stages)
        return sum(costs[rank // layout.stage_ranks :: layout.pp]) / sum(costs) / layout.token_ranks

    @property
    def tuning(self) -> Tuning:
        return Tuning.of(self.settings, self.costs.workload, self.stages, self.plan)

    @property
    def plan_record(self) -> dict[str, Any]:
        """The prediction, and what it was made from."""
        cluster = self.costs.cluster.model_dump(exclude_none=True)
        examples = asdict(self.costs.workload.examples)
        return asdict(self.plan) | {
            "cluster": cluster,
            "examples": examples,
            "digests": self.digests,
        }


def prepare_job(settings: RunSettings, cluster: Cluster, is_training: bool = True) -> Job:
    """Check the inputs, fill in the defaults and plan. A job's own settings give it again."""
    asked, from_scratch = settings, settings.model.from_scratch
    source = open_model(settings, weights=False)
    given_layout(settings.parallel, cluster.devices, source.architecture)
    require_consistent(settings, source.architecture)
    if not isinstance(shape := source.architecture, Architecture):
        shape = true_to_size(shape, source.name, source.config)
    if source.revision and not from_scratch:
        locate_model(source.name, source.revision, weights=True)
    weights = None if from_scratch else WeightFiles(source)
    if weights and isinstance(shape, Architecture):
        weights.require_exactly(whole_pieces(shape))
    data = RunData(settings, source, "train" if is_training or settings.data.holdout else "any")
    settings = override(settings, _resolved(settings, source, data))
    if is_training and weights and settings.lora.rank and settings.lora.trained_tokens is None:
        settings = override(
            settings, {"lora.trained_tokens": _never_learned(settings, weights, data)}
        )
    require_suits_precision(settings)
    backend = backend_of(local_device())
    if settings.training.precision == "fp8" and not backend.capabilities.float8_types:
        raise UserError(f"{backend.name} has no float8 matmuls. Use --precision bf16.")
    require_sampler_fits(settings, cluster.devices, shape)
    for examples in data.ways_to_describe():
        workload = own_workload(settings, shape, examples)
        if not is_training and isinstance(shape, Architecture) and not settings.lora.rank:
            workload = replace(workload, lora=LoraSettings(rank=1))  # which holds next to no state
        costs = CostModel(workload, cluster)
        (strategy,) = best_strategies(Space(costs, cluster.devices, settings), 1)
        plan = make_plan(costs, strategy)
        if plan.fits and strategy.recompute in ("none", settings.training.recompute):
            break
    job = Job(override(settings, plan.settings), source, data, weights, costs, plan)
    _require_length_fits(asked, job)
    return job


def _never_learned(settings: RunSettings, weights: WeightFiles, data: RunData) -> list[int]:
    if settings.training.objective != "next_token":
        return []
    summary, backend = data.train.summary, data.tokenizer.backend
    unnamed = range(backend.get_vocab_size(), weights.model.architecture.vocab_size)
    spare = [*backend.get_added_tokens_decoder(), *unnamed]
    return untrained_tokens(weights, {*summary.stop_ids, *summary.added_targets}, spare)


def _require_length_fits(asked: RunSettings, job: Job) -> None:
    """Only the user can say whether long rows are to be cut, or the job to be made larger."""
    if not (asked.data.seq_len or job.plan.fits) and (length := job.data.seq_len) > DEFAULT_SEQ_LEN:
        raise UserError(
            f"The longest row needs {length:,} tokens, with which this run is predicted "
            f"to take {job.plan.peak_memory_gib:,.1f} GiB on a device of "
            f"{job.costs.cluster.device.memory_gib:,.1f} GiB. `paceline plan` says what would fit. "
            f"--seq-len {DEFAULT_SEQ_LEN} cuts the rows, and --seq-len {length} tries them whole."
        )


def _resolved(settings: RunSettings, source: ModelSource, data: RunData) -> dict[str, Any]:
    """Values for what the settings leave open, and their paths made absolute."""
    training, optimizer, lora = settings.training, settings.optimizer, settings.lora
    fastest, experts = backend_of(local_device()).fastest_precision, source.architecture.experts
    precision = fastest if training.precision == "auto" else training.precision
    # bf16 would round much of an adapter away.
    exported = "fp32" if lora.merge or precision == "fp32" else "bf16"
    lr, warmup, balance_weight = optimizer.lr, optimizer.warmup_steps, training.balance_weight
    if lr is None:
        lr = _usual_rate(settings, source.architecture.hidden_size)
    if warmup is None:
        warmup = min(-(-data.order.steps // 20), 2000)
    if balance_weight is None and experts and training.objective == "next_token":
        balance_weight = experts.balance_weight
    return {
        "model.name": source.name,
        "model.revision": source.revision,
        "data.train": [absolute(each) for each in settings.data.train],
        "data.eval": [absolute(each) for each in settings.data.eval],
        **{
            f"data.mixture.{name}.data": [*map(absolute, each.data)]
            for name, each in settings.data.mixture.items()
        },
        "data.seq_len": data.seq_len,
        # These settings may be used again on other data, which that length is not to cut.
        "data.long_rows": "refuse" if settings.data.refuses_long_rows else settings.data.long_rows,
        "model.chat_template": _place(settings.model.chat_template),
        "training.epochs": training.epochs or (None if training.steps or training.tokens else 1),
        "training.precision": precision,
        "training.batch_size": data.order.batch_size,
        "training.balance_weight": balance_weight,
        "optimizer.lr": lr,
        "optimizer.warmup_steps": warmup,
        "lora.alpha": lora.scale * lora.rank or None,
        "rl.rewards": [made_absolute(each) for each in settings.rl.rewards],
        "rl.environment": settings.rl.environment and made_absolute(settings.rl.environment),
        "checkpoint.dir": _place(settings.checkpoint.dir),
        "checkpoint.fork_from": _place(settings.checkpoint.fork_from),
        "checkpoint.fast_dir": _place(settings.checkpoint.fast_dir),
        "output.dir": _place(settings.output.dir),
        "output.dtype": exported if settings.output.dtype == "auto" else settings.output.dtype,
    }


def _usual_rate(settings: RunSettings, width: int) -> float:
    way = "scratch" if settings.model.from_scratch else "lora" if settings.lora.rank else "full"
    usual, most = _RATES[way]
    lr = min(usual * 4096 / width, most)
    if settings.training.objective != "next_token" and way != "scratch":
        lr *= _POST_TRAINING_SHARE
    return float(f"{lr:.2g}")


def _place(name: str | None) -> str | None:
    return name if not name or is_url(name) else str(Path(name).expanduser().absolute())
