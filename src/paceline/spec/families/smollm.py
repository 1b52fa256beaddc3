"""SmolLM3: Llama in which every fourth layer has no positions."""

from paceline.spec.errors import UserError
from paceline.spec.model.config import Config, family
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import FULL, SLIDING
from paceline.spec.model.model import ModelSpec

_DEFAULTS = {"num_key_value_heads": 4, "pad_token_id": 128004, "tie_word_embeddings": True}


@family("smollm3", **_DEFAULTS, rope_theta=2e6)
def smollm3(config: Config) -> ModelSpec:
    bias, interval = config.flag("attention_bias"), config.size("no_rope_layer_interval", 4)
    attention = config.attention(qkv_bias=bias, output_bias=bias)
    has_rope = config.get("no_rope_layers") or [x != FULL for x in config.full_every(interval)]
    if len(has_rope := has_rope[: config.n_layers]) < config.n_layers:
        raise UserError(f"no_rope_layers must have an entry for {config.n_layers} layers.")
    is_local = config.flag("use_sliding_window")
    usual = [SLIDING if is_local and not each else FULL for each in has_rope]
    windows = config.by_layer({FULL: None, SLIDING: config.get("sliding_window")}, usual)
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    return config.model(
        LayerSpec(attention._replace(window=window, rope=FULL if rotates else None), mlp)
        for window, rotates in zip(windows, has_rope, strict=True)
    )
