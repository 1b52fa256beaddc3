"""OpenAI's gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from paceline.spec.model.config import Config, family
from paceline.spec.model.feed_forward import Activation, RouterSpec
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import FULL, SLIDING
from paceline.spec.model.model import ModelSpec

_ATTENTION = {"attention_bias": True, "head_dim": 64, "num_key_value_heads": 8}
_EXPERTS = {"num_experts_per_tok": 4, "num_local_experts": 128}
_ACTIVATION = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
_YARN |= {"truncate": False, "original_max_position_embeddings": 4096}
_ROPE = {"max_position_embeddings": 131072, "rope_parameters": _YARN, "rope_theta": 150000.0}


@family(
    "gpt_oss",
    **_ATTENTION,
    **_EXPERTS,
    **_ACTIVATION,
    **_ROPE,
    rms_norm_eps=1e-5,
    sliding_window=128,
)
def gpt_oss(config: Config) -> ModelSpec:
    config.ignore("experts_per_token", "hidden_act", "initial_context_length")
    bias = config.flag("attention_bias")
    full = config.attention(qkv_bias=bias, output_bias=bias, sinks=True)
    mixers = {FULL: full, SLIDING: full._replace(window=config.get("sliding_window"))}
    clamped = Activation(False, config.positive("swiglu_limit"), config.positive("swiglu_alpha"))
    expert, router = (
        config.mlp(bias=True, activation=clamped),
        RouterSpec(bias=True, module="router"),
    )
    experts = config.moe(expert, router=router, storage="interleaved")
    return config.model(
        LayerSpec(x, experts) for x in config.by_layer(mixers, config.full_every(2))
    )
