"""Build a model with transformers if it has no native family. Remote code is never run."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from paceline.planner.cost.weights import with_parameters
from paceline.spec.errors import UserError
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.source import ModelSource


def with_true_size(spec: ModelSpec, name: str, config: Mapping[str, Any]) -> ModelSpec:
    """Fit an estimated spec to the number of parameters that transformers builds."""
    _require_causal_model(name, config)
    count = sum(each.numel() for each in empty_model(config).parameters())
    return with_parameters(spec, count)


def _require_causal_model(name: str, config: Mapping[str, Any]) -> None:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family = config["model_type"]
    if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.get("is_encoder_decoder"):
        own_code = " Paceline never runs a model's own code." * ("auto_map" in config)
        raise UserError(
            f"config.json of {name}: model_type {family!r} is not a causal language model "
            f"that Paceline or transformers {transformers.__version__} implements.{own_code}"
        )


def build_model(source: ModelSource, seed: int | None) -> Any:
    """Build the model in fp32 on the host. With a `seed`, its weights are random."""
    from transformers import AutoConfig

    kind, options = _auto_class(source.config), {"trust_remote_code": False, "dtype": torch.float32}
    with as_user_error(f"transformers cannot build {source.name}"), torch.random.fork_rng([]):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            config = AutoConfig.from_pretrained(source.weights_folder, trust_remote_code=False)
            return kind.from_config(config, **options)
        model, report = kind.from_pretrained(
            source.weights_folder,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    unread = [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
    if unread:
        raise UserError(f"The weights of {source.name} lack {min(unread)}, as config.json has it.")
    return model


def empty_model(config: Mapping[str, Any]) -> Any:
    """Build the model of a config on the meta device."""
    from transformers import AutoConfig

    with (
        as_user_error(f"transformers cannot build a {config['model_type']} model"),
        torch.device("meta"),
    ):
        described = AutoConfig.for_model(**copy.deepcopy(dict(config)))
        return _auto_class(config).from_config(described, trust_remote_code=False)


def stays_in_fp32(model: Any, name: str) -> bool:
    """Whether transformers keeps this tensor in fp32 in a bf16 model, such as a router's bias."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(each.replace("*", ".*"), name) for each in patterns)


def _auto_class(config: Mapping[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    # As a causal model, some would lose their vision tower, and no longer match their config.
    sees = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config["model_type"])
    is_whole = [sees] == config.get("architectures")
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


@contextmanager
def as_user_error(failure: str) -> Iterator[None]:
    """Turn any error into a `UserError`, and silence transformers' logs on every rank."""
    from transformers.utils import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Exception as error:
        raise UserError(f"{failure}: {error}") from None
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
