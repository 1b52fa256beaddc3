"""Mistral, which adds a sliding window to Llama, and Mixtral, which adds experts to that."""

from paceline.spec.model.config import Config, family
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.model import ModelSpec

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


@family("mistral", **_DEFAULTS, sliding_window=4096)
def mistral(config: Config) -> ModelSpec:
    layer = LayerSpec(config.attention(window=config.get("sliding_window")), config.mlp())
    return config.model([layer] * config.n_layers)


@family("mixtral", **_DEFAULTS, **_EXPERTS, rms_norm_eps=1e-5, rope_theta=1e6)
def mixtral(config: Config) -> ModelSpec:
    experts = config.moe(config.mlp(modules=("w1", "w3", "w2")), module="block_sparse_moe")
    layer = LayerSpec(config.attention(window=config.get("sliding_window")), experts)
    return config.model([layer] * config.n_layers)
