"""Llama, and the many models that are published under its `model_type`."""

from paceline.spec.model.config import Config, family
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.model import ModelSpec


@family("llama", max_position_embeddings=2048)
def llama(config: Config) -> ModelSpec:
    bias = config.flag("attention_bias")
    attention = config.attention(qkv_bias=bias, output_bias=bias)
    layer = LayerSpec(attention, config.mlp(bias=config.flag("mlp_bias")))
    return config.model([layer] * config.n_layers)
