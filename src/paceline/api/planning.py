"""Predict a job's speed, memory and cost without running it."""

import dataclasses
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.api.checks import with_adapter
from paceline.planner import catalogue
from paceline.planner.catalogue.clusters import load_cluster
from paceline.planner.catalogue.framework import Framework
from paceline.planner.catalogue.models import find_config
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.weights import count_parameters
from paceline.planner.layouts import require_sampler_fits
from paceline.planner.plans import PlanReport, make_plan
from paceline.planner.search import Space, best_strategies
from paceline.planner.serving import ServingReport, serving_plan
from paceline.planner.sizing import fewest_devices, has_room, remedies
from paceline.planner.table import RowPrediction, read_runs
from paceline.planner.workload import Examples, paceline_workload
from paceline.spec.cluster.devices import Cluster
from paceline.spec.cluster.layout import MAX_DEVICES, Layout
from paceline.spec.errors import UserError, require_extra, suggest
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.source import spec_of
from paceline.spec.settings.consistency import require_suits_step, require_trainable
from paceline.spec.settings.run_file import override
from paceline.spec.settings.sections import DEFAULT_BATCH_SIZE, DEFAULT_SEQ_LEN, RunSettings

if TYPE_CHECKING:
    from paceline.data.loading.loader import DataLoader

_MOST_ASSUMED_BATCH_TOKENS = 1 << 24  # Llama 3's largest


def plan(
    settings: RunSettings,
    *,
    framework: str = "paceline",
    price_per_hour: float | None = None,
    top: int = 5,
    scale: bool = False,
    html: str | os.PathLike[str] | None = None,
) -> PlanReport:
    """Predict a job on `parallel.cluster`, and search whatever the settings leave open.

    If nothing gives a number of devices, it is the fewest that fit. `scale` adds the best plans
    for other numbers of devices, and `html` names a file for the result as a page.
    """
    if top < 1 or not 0 <= (price_per_hour or 0) < math.inf:
        raise UserError("--top must be above 0, and --price at least 0.")
    question = PlanInputs(settings, framework, price_per_hour)
    settings, devices, notices = question.settings, question.devices, question.notices
    if devices is None:
        devices = fewest_devices(question.costs, settings)
        if devices is None:
            devices = question.cluster.per_node
            notices.append(f"It fits on no number of devices up to {MAX_DEVICES:,}.")
        else:
            notices.append(f"The fewest devices that it fits on: {devices:,}.")
    model = question.costs(devices)
    examples = model.workload.examples
    tokens = question.run_tokens(examples)

    strategies = best_strategies(Space(model, devices, settings), top)
    plans, scaling = [make_plan(model, each, tokens) for each in strategies], []
    if scale:
        free = override(settings, {"parallel.layout": "auto"})
        counts = {min(max((devices << power) // 8, 1), MAX_DEVICES) for power in range(7)}
        spaces = (Space(model, n, free) for n in sorted(counts) if has_room(model, n, free))
        scaling = [make_plan(model, best_strategies(each, 1)[0], tokens) for each in spaces]
    if not (settings.training.batch_size or question.data):
        assumed = examples.batch_size // settings.examples_per_row
        notices.append(f"No --batch-size was given, so this assumes {assumed:,}.")
    report = PlanReport(
        model=settings.model.name,
        parameters=count_parameters(question.spec),
        framework=model.workload.framework.name,
        precision=model.workload.precision,
        batch_size=examples.batch_size,
        seq_len=question.seq_len,
        tokens=tokens,
        device=model.cluster.device.name,
        device_memory_gib=model.cluster.device.memory_gib,
        plans=plans,
        scaling=scaling,
        advice=[] if plans[0].fits else list(remedies(model, devices, settings)),
        notices=notices,
    )
    if html:
        from paceline.report.page import write_page
        from paceline.report.plans import describe_plan

        write_page(describe_plan(report, model, strategies[0]), Path(html).expanduser())
    return report


def planned_settings(settings: RunSettings, report: PlanReport) -> RunSettings:
    """The settings of a run that follows the report's best plan that Paceline can train."""
    chosen = next((each for each in report.plans if each.fits and not each.plan_only), None)
    if chosen is None:
        reason = report.plans[0].plan_only if report.plans[0].fits else "nothing fits"
        raise UserError(f"There is no plan here for Paceline to train: {reason}.")
    rows = report.batch_size // settings.examples_per_row
    values = {
        "model.name": re.sub(r"(^|/)config\.json$", r"\1.", report.model),
        "data.seq_len": report.seq_len,
        "data.long_rows": "refuse" if settings.data.refuses_long_rows else settings.data.long_rows,
        "training.batch_size": settings.training.batch_size or rows,
        "training.precision": report.precision,
    }
    return override(settings, values | chosen.settings)


def plan_serving(settings: RunSettings, *, new_tokens: int = 256) -> ServingReport:
    """Estimate serving prompts of `data.seq_len` tokens, at each width of weights and each `tp`."""
    if not 1 <= new_tokens <= 1 << 30:
        raise UserError("--new-tokens must be from 1 up.")
    if settings.parallel.layout != "auto" or settings.training.precision == "fp8":
        raise UserError("--serve lists each tp and width of weights. Drop --layout and fp8.")
    serving = override(settings, {"data.train": (), "data.mixture": {}, "lora.rank": 0})
    question = PlanInputs(serving, "megatron", None)
    model, most = question.costs(1), question.devices or question.cluster.domain
    sizes = [tp for tp in range(1, min(most, 64) + 1) if question.spec.heads % tp == 0]
    widths = dict.fromkeys((8 * model.workload.value_bytes, 8, 4))
    plans = [serving_plan(model, tp, bits, new_tokens) for bits in widths for tp in sizes]
    name = question.settings.model.name
    return ServingReport(name, model.cluster.device.name, question.seq_len, new_tokens, plans)


def plan_table(path: str | os.PathLike[str]) -> list[RowPrediction]:
    """Predict each run in a CSV file."""
    return [run.predict() for run in read_runs(Path(path).expanduser())]


class PlanInputs:
    """The planner's inputs: the settings, with names looked up and omitted values assumed."""

    def __init__(
        self,
        settings: RunSettings,
        framework: str = "paceline",
        price: float | None = None,
        needs_data: bool = False,
    ) -> None:
        """Data that cannot be found gets a notice, unless it `needs_data`."""
        self.notices: list[str] = []
        self._traits = catalogue.framework(framework) or Framework(framework)
        is_ours = self._traits.name == "paceline"
        if not catalogue.model_entry(settings.model.name):
            settings = with_adapter(settings)
        name, config = find_config(settings.model)
        self.spec = self._spec_of(name, config, is_ours, settings.model.implementation)
        self.cluster, self.devices = _cluster(settings)
        if price is not None:
            self.cluster = self.cluster.model_copy(update={"price_per_hour": price})
        device, precision = self.cluster.device, settings.training.precision
        if precision == "auto":
            is_faster = (device.bf16_tflops or 0) > (device.fp32_tflops or 0)
            precision = "bf16" if is_faster else "fp32"
        self.settings = override(settings, {"model.name": name, "training.precision": precision})
        if catalogue.framework(framework) is None:
            hint = suggest(framework, catalogue.names("frameworks"))
            self.notices.append(f"{framework} is not known, so it has default traits. {hint}")
        if isinstance(settings.training.recompute, float) and not self._traits.recomputes:
            raise UserError(f"For {framework}, --recompute is none, selective or full.")
        is_long = settings.training.mlp_tile_tokens or settings.training.offload_activations
        if (is_long or settings.training.cuda_graphs is True) and not self._traits.own_backward:
            raise UserError(
                f"Tiles, offloaded activations and graphs are not planned for {framework}."
            )
        (require_trainable if is_ours else require_suits_step)(self.settings, self.spec)
        if is_ours and self.devices:
            require_sampler_fits(self.settings, self.devices, self.spec)
        context = self.spec.max_positions
        self.seq_len = settings.data.seq_len or min(DEFAULT_SEQ_LEN, context)
        self.data = self._read_data(needs_data) if settings.data.patterns else None
        self._examples = None
        if self.data:
            from paceline.data.loading.statistics import describe

            self.seq_len = self.data.datasets.seq_len
            self._examples = describe(self.data, self.settings)

    def costs(self, devices: int) -> CostModel:
        group = self.settings.examples_per_row
        most = max(_MOST_ASSUMED_BATCH_TOKENS // (group * self.seq_len), 1)
        assumed = min(DEFAULT_BATCH_SIZE * devices, most)
        batch_size = self.settings.training.batch_size or assumed
        examples = self._examples or Examples.uniform(group * batch_size, self.seq_len)
        if self.settings.training.rows == "pairs" and not self._examples:
            examples = Examples(batch_size, 2 * self.seq_len, 2 * self.seq_len, self.seq_len)
        workload = paceline_workload(self.settings, self.spec, examples)
        if self._traits.name != "paceline":
            workload = dataclasses.replace(workload, framework=self._traits)
        return CostModel(workload, self.cluster)

    def run_tokens(self, examples: Examples) -> float | None:
        training = self.settings.training
        steps = self.data.sampler.steps if self.data else training.steps
        return min(filter(None, (steps and steps * examples.tokens, training.tokens)), default=None)

    def _spec_of(
        self, name: str, config: dict[str, Any], is_ours: bool, implementation: str
    ) -> ModelSpec:
        """The model's spec as `train` would run it, or as another framework would."""
        spec = spec_of(name, config, not is_ours, implementation)
        if spec.is_native:
            return spec
        if is_ours:
            self.notices.append(
                "Paceline trains this model on transformers' modules, with dp and fsdp only. "
                "--framework megatron plans it with the other dimensions."
            )
        if "hub" in config:  # the catalogue's, whose count is known to be right
            return spec
        require_extra("transformers", "Counting this model's parameters")
        from paceline.model.hf.loading import inspected_spec

        try:
            return inspected_spec(spec, name, config)
        except (UserError, KeyError):
            if is_ours:
                raise
            self.notices.append(
                "transformers does not know this architecture, so every layer is taken for "
                "attention and a feed-forward layer or experts. Check the number of parameters."
            )
            return spec

    def _read_data(self, is_needed: bool) -> "DataLoader | None":
        """Load the data, or return None if it is missing. Rows that `train` refuses raise."""
        from paceline.data.files.readers import find_sources
        from paceline.data.loading.loader import load_data
        from paceline.data.store.prepared import is_prepared
        from paceline.data.tokenization.changed_model import open_model
        from paceline.data.tokenization.tokenizer import Tokenizer

        try:
            data = self.settings.data
            find_sources(each for each in data.patterns if not is_prepared(each))
            find_sources((each for each in data.eval if not is_prepared(each)), "validation")
            Tokenizer(source := open_model(self.settings, weights=False))
        except UserError as error:
            if is_needed:
                raise
            self.notices.append(f"Examples are taken to be full, as the data is unread: {error}")
            return None
        return load_data(self.settings, source)


def _cluster(settings: RunSettings) -> tuple[Cluster, int | None]:
    """The cluster to plan for, and the number of devices if any setting gives it."""
    asked = settings.parallel
    of_layout = None if asked.layout == "auto" else Layout.parse(asked.layout).devices
    given = asked.devices and asked.devices * asked.node_range[1]
    if asked.cluster is None:
        from paceline.measure.local_cluster import local_cluster

        devices = given or of_layout or asked.node_range[1]
        return local_cluster(devices, max(devices // asked.node_range[1], 1)), devices
    cluster = load_cluster(asked.cluster)
    of_cluster = cluster.devices if "devices" in cluster.model_fields_set else None
    return cluster, given or of_cluster or of_layout
