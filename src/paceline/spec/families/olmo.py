"""OLMo 3, whose norms come after attention and the feed-forward layer instead of before."""

from paceline.spec.model.config import Config, family
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import FULL, SLIDING
from paceline.spec.model.model import ModelSpec

_DEFAULTS = {"max_position_embeddings": 2048, "pad_token_id": 1, "sliding_window": 4096}
_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


@family("olmo3", **_DEFAULTS, rms_norm_eps=1e-5, rope_theta=5e5)
def olmo3(config: Config) -> ModelSpec:
    bias, mlp = config.flag("attention_bias"), config.mlp()
    full = config.attention(qkv_bias=bias, output_bias=bias, qk_norm="projection")
    local = full._replace(window=config.get("sliding_window"), rope=SLIDING)
    mixers = config.by_layer({FULL: full, SLIDING: local}, config.full_every(4))
    thetas = {FULL: config.positive("rope_theta"), SLIDING: 5e5}
    ropes = config.ropes(dict.fromkeys(thetas, full.head_dim), thetas)
    layers = (LayerSpec(x, mlp, norms=(None, None), post_norms=_POST_NORMS) for x in mixers)
    return config.model(layers, ropes)
