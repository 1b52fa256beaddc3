"""IBM's dense Granite models: Llama with four constant multipliers."""

from paceline.spec.model.config import Config, family
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.model import ModelSpec

_MULTIPLIERS = dict.fromkeys(
    ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0
)


@family("granite", **_MULTIPLIERS, max_position_embeddings=2048)
def granite(config: Config) -> ModelSpec:
    bias, scale = config.flag("attention_bias"), config.positive("attention_multiplier")
    attention = config.attention(qkv_bias=bias, output_bias=bias, softmax_scale=scale)
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    layer = LayerSpec(attention, mlp, residual_scale=config.positive("residual_multiplier"))
    return config.model(
        [layer] * config.n_layers,
        embedding_scale=config.positive("embedding_multiplier"),
        logit_scale=1 / config.positive("logits_scaling"),
    )
