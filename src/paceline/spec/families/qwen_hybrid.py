"""Qwen3.5 and Qwen3-Next: three layers of Gated DeltaNet for each one of gated attention."""

from collections.abc import Sequence

from paceline.spec.errors import UserError
from paceline.spec.model.config import Config, family
from paceline.spec.model.feed_forward import MlpSpec, MoeSpec, RouterSpec
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import FULL, GatedDeltaSpec, MixerSpec
from paceline.spec.model.model import ModelSpec

_LINEAR = "linear_attention"
_SIZES = {"num_key_heads": 16, "key_head_dim": 128, "num_value_heads": 32, "value_head_dim": 128}
_DELTA = {f"linear_{name}": size for name, size in (_SIZES | {"conv_kernel_dim": 4}).items()}
_DEFAULTS = {**_DELTA, "head_dim": 256, "partial_rotary_factor": 0.25}
_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_EXPERTS |= {"num_key_value_heads": 2, "num_local_experts": 256, "num_experts_per_tok": 8}
_NEXT = {"num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}


@family("qwen3_5_text", "qwen3_5", **_DEFAULTS, num_key_value_heads=4)
def qwen3_5(config: Config) -> ModelSpec:
    return _model(config, [config.mlp()] * config.n_layers)


@family("qwen3_5_moe_text", "qwen3_5_moe", **_DEFAULTS, **_EXPERTS)
def qwen3_5_moe(config: Config) -> ModelSpec:
    config.ignore("intermediate_size")
    return _model(config, [_experts(config)._replace(storage="stacked")] * config.n_layers)


@family("qwen3_next", **_DEFAULTS, **_EXPERTS | _NEXT, intermediate_size=5632)
def qwen3_next(config: Config) -> ModelSpec:
    router = RouterSpec(renormalize=config.flag("norm_topk_prob"))
    experts, mlp = _experts(config)._replace(router=router), config.mlp()
    every, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    ffns = [mlp if (n + 1) % every or n in dense else experts for n in range(config.n_layers)]
    return _model(config, ffns, is_interleaved=True)


def _experts(config: Config) -> MoeSpec:
    shared = config.mlp("shared_expert_intermediate_size", module="shared_expert")
    return config.moe(config.mlp("moe_intermediate_size"), shared=shared, shared_gate=True)


def _model(
    config: Config, ffns: Sequence[MlpSpec | MoeSpec], is_interleaved: bool = False
) -> ModelSpec:
    config.require("attn_output_gate", True)
    config.ignore("mamba_ssm_dtype", "mlp_only_layers", "use_sliding_window")
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    bias, (heads, width, v_heads, v_width, conv) = (
        config.flag("attention_bias"),
        map(config.size, _DELTA),
    )
    if v_heads % heads:
        raise UserError("linear_num_key_heads must divide linear_num_value_heads.")
    full = config.attention(qkv_bias=bias, output_bias=bias, qk_norm="head", output_gate=True)
    delta = GatedDeltaSpec(heads, width, v_heads, v_width, conv, is_interleaved)
    kinds: dict[str, MixerSpec] = {FULL: full, _LINEAR: delta}
    usual = config.full_every(config.size("full_attention_interval", 4), _LINEAR)
    layers = map(LayerSpec, config.by_layer(kinds, usual), ffns)
    ropes = {FULL: config.rope(full.head_dim, partial=True)}
    return config.model(layers, ropes, norm_offset=1.0, unused_tensors=(r"mtp\.",))
