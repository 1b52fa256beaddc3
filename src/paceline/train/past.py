"""What an earlier job left of this run, and whether the new one is the same run."""

import dataclasses
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.checkpoint.finding import find_checkpoint
from paceline.checkpoint.reader import Checkpoint, Damaged, newest_first
from paceline.checkpoint.run_state import Progress, RunState, model_files
from paceline.checkpoint.storage import open_storage
from paceline.spec.any_config import trainable_shape
from paceline.spec.architecture import Architecture
from paceline.spec.errors import CheckpointError, UserError
from paceline.spec.run_file import FIELDS, load_settings, values_of
from paceline.spec.run_folder import RunFolder
from paceline.spec.settings import RunSettings
from paceline.spec.shape import Shape
from paceline.train.job import Job

_RL_MECHANICS = (
    *("rewards", "environment"),  # their digest speaks for them
    *("timeout_s", "reward_workers", "eval_samples", "pass_reward"),
    *("sampler_tp", "samplers"),
)
_IN_THE_DIGEST = ("model.chat_template", "model.template_args")
# Every other setting changes only the time, the rounding or what is reported.
_MATHS = (
    *(
        name
        for name in FIELDS
        if name.startswith(("model.", "optimizer.", "dpo.")) and name not in _IN_THE_DIGEST
    ),
    *(name for name in FIELDS if name.startswith("rl.") and name[3:] not in _RL_MECHANICS),
    *(f"data.{key}" for key in ("holdout", "seq_len", "mixture", "skip")),
    *(
        f"training.{key}"
        for key in ("objective", "steps", "epochs", "tokens", "batch_size", "seed", "precision")
    ),
    *(f"training.{key}" for key in ("balance_weight", "fp8_scaling")),
    *(f"lora.{key}" for key in ("rank", "alpha", "targets", "base_bits")),
    *(f"parallel.{key}" for key in ("quantize_weights", "gradient_bits")),
)
_READING = [f"data.{key}" for key in ("train", "long_rows", "columns", "raw_prompts", "encoding")]
_READING += ["data.turns", *_IN_THE_DIGEST]
_TOKENISING = (
    "data.seq_len",
    "model.name",
    "model.new_tokens",
    "training.objective",
    "rl.system_prompt",
)
_EXPORTING = ("lora.merge", "output.dtype")


@dataclass(frozen=True)
class Past:
    settings: RunSettings
    """As last resolved, with the plan that was followed."""
    device: str | None
    """What that plan was for."""
    trained_with: RunSettings | None
    """The settings behind the work that there is to lose, if there is any."""
    digests: dict[str, str]
    architecture: Shape | None
    """Of the checkpoint, if there is one."""
    is_finished: bool
    step: int = 0
    progress: Progress | None = None
    """Both are the checkpoint's."""


def find_past(folder: RunFolder, settings: RunSettings) -> Past | None:
    """A checkpoint speaks for the weights in it, since `run.toml` may have been edited or lost."""
    last = load_settings(folder.settings_file) if folder.holds_run else None
    place = folder.checkpoint_place(settings)
    _require_model_dir_free(folder, settings)
    checkpoint = _newest(place)
    if checkpoint is None and last and folder.checkpoint_place(last) != place and _saved(folder):
        raise UserError(
            f"This run's checkpoints are in {folder.checkpoint_place(last)}, and {place} has none. "
            "Move them there, or set checkpoint.dir as it was."
        )
    plan, is_finished = folder.plan() if last else {}, folder.is_finished
    device = plan.get("cluster", {}).get("device", {}).get("name")
    if checkpoint is None:
        if last is None:
            return None
        trained_with = last if folder.metrics() or is_finished else None
        return Past(last, device, trained_with, plan["digests"], None, is_finished)
    if (state := RunState.of(checkpoint)) is None:
        raise UserError(f"{checkpoint.name} is not of a Paceline run. Set another checkpoint.dir.")
    shape = _shape_of(checkpoint)
    if is_finished and last and checkpoint.step < folder.events("finished")[-1]["step"]:
        return Past(last, device, last, plan["digests"], shape, True, sys.maxsize)
    stored = (state.settings, state.digests, shape)
    return Past(
        last or state.settings, device, *stored, is_finished, checkpoint.step, state.progress
    )


def find_parent(name: str) -> Past:
    """The run that a new one is forked from."""
    checkpoint = find_checkpoint(name)
    if (state := RunState.of(checkpoint)) is None:
        raise UserError(f"{checkpoint.name} is not of a Paceline run, so it cannot be forked.")
    stored = (state.settings, state.digests, _shape_of(checkpoint))
    return Past(state.settings, None, *stored, False, checkpoint.step, state.progress)


def fork_changes(parent: Past, job: Job) -> list[str]:
    if (
        job.settings.lora.rank
        and parent.digests.get("weights", job.digests["weights"]) != job.digests["weights"]
    ):
        raise UserError(
            f"The weights of {job.source.name} are not those that the adapter was trained on."
        )
    found = changes(parent, job)
    for step, count in job.settings.data.skip.items():
        if step <= parent.step and parent.settings.data.skip.get(step) != count:
            raise UserError(
                f"data.skip.{step} comes before the fork's first step, {parent.step + 1:,}. "
                "Skip there, or fork from an earlier --step."
            )
    if job.data.order.steps <= parent.step:
        raise UserError(
            f"The fork starts after step {parent.step:,}, and with that the run is over. "
            "Give it more --steps, or fork from an earlier --step."
        )
    return found


def changes(past: Past, job: Job, *more_names: str) -> list[str]:
    """Each difference that would alter the result, in words."""
    if past.trained_with is None:
        return []
    before, now = (_compared(each, past.step) for each in (past.trained_with, job.settings))
    if past.architecture is not None:
        _require_same_tensors(past.architecture, before, job)
    before |= {name: values_of(past.settings)[name] for name in _EXPORTING}
    other = [name for name, digest in job.digests.items() if past.digests.get(name) != digest]
    names = [*_MATHS, *more_names, *_READING * ("data" in other), *_EXPORTING * past.is_finished]
    changed = [name for name in names if before[name] != now[name]]
    found = [f"{name} was {_shown(before[name])} and is {_shown(now[name])}" for name in changed]
    if "data" in other and not {*changed} & {*_READING, *_TOKENISING}:
        found.append("the data, or its tokenizer or template, is not as it was")
    if "rewards" in other and "rewards" in past.digests:
        found.append("the rewards or the environment are not as they were")
    is_explained = {*changed} & {"model.name", "model.revision", "lora.rank"}
    if "weights" in other and "weights" in past.digests and not is_explained:
        found.append(f"the weights of {job.source.name} are not as they were")
    return found


def _compared(settings: RunSettings, step: int) -> dict[str, Any]:
    """Without what bears only on later steps, and a mixture's paths, which the digest covers."""
    data = settings.data
    weights = {
        name: {1: each.weight} | {at: x for at, x in each.weight_from.items() if at <= step}
        for name, each in data.mixture.items()
    }
    skips = {at: count for at, count in data.skip.items() if at <= step}
    return values_of(settings) | {"data.mixture": weights, "data.skip": skips}


def _shape_of(checkpoint: Checkpoint) -> Shape:
    return trainable_shape(json.loads(model_files(checkpoint)["config.json"]))


def _require_same_tensors(shape: Shape, before: dict[str, Any], job: Job) -> None:
    lora, now = job.settings.lora, job.source.architecture
    are_moved = any(
        before[f"model.{key}"] != getattr(job.settings.model, key) for key in ("rope", "context")
    )
    if (
        (are_moved or job.settings.model.rope)
        and isinstance(shape, Architecture)
        and isinstance(now, Architecture)
    ):
        now = dataclasses.replace(now, rope=shape.rope)  # positions have no weights
    if shape != now:
        other = "a model with another config.json"
    elif before["model.new_tokens"] != job.settings.model.new_tokens:
        other = f"model.new_tokens = {_shown(before['model.new_tokens'])}"
    elif before["optimizer.name"] != job.settings.optimizer.name:
        other = f"optimizer.name = {_shown(before['optimizer.name'])}"
    elif before["lora.rank"] != lora.rank:
        other = f"lora.rank = {before['lora.rank']}"
    elif {*(before["lora.targets"] or shape.adaptable)} != {*(lora.targets or shape.adaptable)}:
        other = f"lora.targets = {_shown(before['lora.targets'])}"
    else:
        return
    raise UserError(
        f"The run so far has {other}, so its checkpoints cannot serve this one. "
        "Start a new run in a new --out; nothing was changed."
    )


def _require_model_dir_free(folder: RunFolder, settings: RunSettings) -> None:
    """The run will replace it."""
    model_dir = folder.model_dir.resolve()
    for name in (settings.model.name, *settings.data.patterns, settings.checkpoint.dir):
        path = Path(name or "/").expanduser().resolve()
        if path.is_relative_to(model_dir) or (
            name == settings.model.name and path == model_dir.parent
        ):
            raise UserError(f"The run's result would replace {name}. Choose another --out.")
    if model_dir.exists() and not folder.events("worker_started"):
        raise UserError(f"{folder.model_dir} is not this run's result. Choose another --out.")


def _newest(place: str) -> Checkpoint | None:
    """Damage is passed over in silence here. Loading names it."""
    storage = open_storage(place)
    try:
        for step in newest_first(storage):
            try:
                return Checkpoint(storage, step)
            except Damaged:
                continue
    except CheckpointError as error:
        raise UserError(str(error)) from None
    return None


def _saved(folder: RunFolder) -> bool:
    return bool(folder.events("checkpoint_saved"))


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
