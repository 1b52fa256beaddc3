"""A decoder's shape, read from a Hugging Face `config.json`. Families differ only in fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.spec.errors import UserError
from paceline.spec.model.rope import Rope
from paceline.spec.shape import MAX_LAYERS, ExpertShape, Shape

_REQUIRED = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)

# What transformers assumes for a key that a config leaves out. A family reads only these keys.
_SHARED: dict[str, Any] = {
    "head_dim": None,
    "initializer_range": 0.02,
    "max_position_embeddings": 32768,
    "original_max_position_embeddings": None,
    "pad_token_id": None,
    "rms_norm_eps": 1e-6,
    "rope_parameters": None,
    "rope_scaling": None,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_QWEN = _SHARED | {
    "layer_types": None,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
_ROUTER = {"num_experts": None, "num_local_experts": None, "router_aux_loss_coef": 0.001}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _SHARED
    | {
        "attention_bias": False,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "num_key_value_heads": None,
    },
    "mistral": _SHARED
    | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": _SHARED
    | _ROUTER
    | {
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"attention_bias": False, "head_dim": 128},
    "qwen3_moe": _SHARED
    | _ROUTER
    | {
        "attention_bias": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "use_sliding_window": False,
    },
}

# Settings that the decoder does not implement, unless the family reads them, with the values
# that leave them off. A null always does.
_OFF_WHEN: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "layer_types": (),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "use_mrope": (False,),
}
_NOISE = ("attention_dropout", "router_jitter_noise")
_NO_BEARING_ON_THE_MATHS = {
    "architectures",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "is_llama_config",
    "max_window_layers",
    "model_type",
    "output_router_logits",
    "pretraining_tp",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "use_cache",
}


@dataclass(frozen=True, kw_only=True)
class Architecture(Shape):
    """A shape that the decoder implements, with the rest of its maths."""

    family: str
    rope: Rope
    norm_eps: float
    init_std: float
    pad_token_id: int | None
    """As in transformers, looking this token up sends no gradient to its embedding."""
    new_tokens: range = field(default=range(0), compare=False)
    """The ids that this run adds."""

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        family = _family(config)
        _refuse_unsupported(config, _FAMILIES[family])
        given = {key: config.get(key, default) for key, default in _FAMILIES[family].items()}
        given |= {key: config.get(key) for key in _REQUIRED}
        n_heads, n_layers = _size(given, "num_attention_heads"), _size(given, "num_hidden_layers")
        n_kv_heads = _size(given, "num_key_value_heads", n_heads)
        head_dim = _size(given, "head_dim", _size(given, "hidden_size") // n_heads)
        vocab_size, pad = _size(given, "vocab_size"), given["pad_token_id"]
        if n_layers > MAX_LAYERS:
            raise UserError(f"{n_layers:,} layers are past the limit of {MAX_LAYERS:,}.")
        if n_heads % n_kv_heads:
            raise UserError(
                f"num_key_value_heads ({n_kv_heads}) must divide num_attention_heads ({n_heads})."
            )
        if head_dim % 2 or not head_dim:
            raise UserError(f"head_dim must be even for rotary positions, and is {head_dim}.")
        return cls(
            family=family,
            vocab_size=vocab_size,
            hidden_size=_size(given, "hidden_size"),
            intermediate_size=_size(given, "intermediate_size"),
            n_layers=n_layers,
            n_heads=n_heads,
            n_kv_heads=n_kv_heads,
            head_dim=head_dim,
            rope=Rope.from_config({k: v for k, v in given.items() if v is not None}, head_dim),
            norm_eps=_number(given, "rms_norm_eps"),
            init_std=_number(given, "initializer_range"),
            tied_embeddings=bool(given["tie_word_embeddings"]),
            qkv_bias=family == "qwen2" or bool(given.get("attention_bias")),
            output_bias=bool(given.get("attention_bias")),
            mlp_bias=bool(given.get("mlp_bias")),
            qk_norm=family.startswith("qwen3"),
            windows=_windows(given, n_layers),
            pad_token_id=None if pad is None else pad % vocab_size,
            experts=_experts(given, config, n_layers) if "num_experts" in given else None,
        )


def has_own_decoder(config: Mapping[str, Any]) -> bool:
    """Whether it is of a family that Paceline implements."""
    family = config.get("model_type")
    return isinstance(family, str) and family in _FAMILIES


def config_notices(config: Mapping[str, Any]) -> list[str]:
    """What a supported config asks for that training will not do."""
    notices = [
        f"config.json sets {key} = {config[key]}. Paceline trains with it off, "
        "so that results do not depend on the layout."
        for key in _NOISE
        if config.get(key)
    ]
    known = {*_FAMILIES[_family(config)], *_REQUIRED, *_OFF_WHEN, *_NOISE}
    unread = sorted(config.keys() - known - _NO_BEARING_ON_THE_MATHS)
    if unread := [key for key in unread if not key.startswith("_")]:
        notices.append(f"These keys of config.json have no effect: {', '.join(unread)}.")
    return notices


def _family(config: Mapping[str, Any]) -> str:
    family: str = config.get("model_type", "")
    if not has_own_decoder(config):
        raise UserError(f"model_type {family!r} is not among {', '.join(_FAMILIES)}.")
    return family


def _refuse_unsupported(config: Mapping[str, Any], read: Mapping[str, Any]) -> None:
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise UserError("auto_map points to the model's own code, which Paceline never runs.")
    for key, off in _OFF_WHEN.items():
        if key not in read and config.get(key) is not None and config[key] not in off:
            raise UserError(f"{key} = {config[key]!r} is not supported for {config['model_type']}.")


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = config.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not int or value < 1:
        raise UserError(f"{key} must be a positive whole number, and is {value!r}.")
    return value


def _number(config: Mapping[str, Any], key: str) -> float:
    if not isinstance(value := config[key], int | float) or not value >= 0:
        raise UserError(f"{key} must be a number from 0 up, and is {value!r}.")
    return float(value)


def _experts(
    given: Mapping[str, Any], config: Mapping[str, Any], n_layers: int
) -> ExpertShape | None:
    names = ("num_local_experts", "num_experts")  # transformers takes either
    name = next((n for n in names if n in config), None) or next(n for n in names if given[n])
    count, top_k = _size(given, name), _size(given, "num_experts_per_tok")
    if top_k > count:
        raise UserError(f"num_experts_per_tok ({top_k}) is more than {name} ({count}).")
    step, dense = _size(given, "decoder_sparse_step", 1), given.get("mlp_only_layers") or ()
    layers = tuple(layer for layer in range(step - 1, n_layers, step) if layer not in dense)
    is_mixtral = config["model_type"] == "mixtral"
    shape = ExpertShape(
        count=count,
        top_k=top_k,
        width=_size(given, "intermediate_size" if is_mixtral else "moe_intermediate_size"),
        renormalize=is_mixtral or bool(given["norm_topk_prob"]),
        layers=layers,
        balance_weight=_number(given, "router_aux_loss_coef"),
        module_name="block_sparse_moe" if is_mixtral else "mlp",
        projection_names=("w1", "w3", "w2")
        if is_mixtral
        else ("gate_proj", "up_proj", "down_proj"),
    )
    return shape if layers else None


def _windows(config: Mapping[str, Any], n_layers: int) -> tuple[int | None, ...]:
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    kinds = config.get("layer_types")
    if kinds is None:
        first = config.get("max_window_layers") or 0
        return tuple(window if layer >= first else None for layer in range(n_layers))
    if len(kinds) != n_layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise UserError(
            f"layer_types must give full_attention or sliding_attention for {n_layers} layers."
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
