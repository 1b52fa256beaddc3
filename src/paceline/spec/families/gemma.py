"""Gemma 3 and Gemma 4: local and global layers, each with a norm on both sides."""

from typing import Any

from paceline.spec.errors import Unsupported, UserError
from paceline.spec.model.config import Config, family
from paceline.spec.model.feed_forward import GEGLU, MlpSpec, RouterSpec
from paceline.spec.model.layers import LayerSpec, PerLayerInputSpec
from paceline.spec.model.mixers import FULL, SLIDING, AttentionSpec
from paceline.spec.model.model import ModelSpec

_COMMON = {"head_dim": 256, "hidden_size": 2304, "intermediate_size": 9216, "pad_token_id": 0}
_COMMON |= {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
_COMMON |= {"max_position_embeddings": 131072, "router_aux_loss_coef": 0}
_THIRD = {"num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_THIRD |= {"vocab_size": 262208, "rope_theta": 1_000_000, "rope_local_base_freq": 10_000}
_FOURTH = {"num_hidden_layers": 30, "global_head_dim": 512, "vocab_size": 262144}
_PER_LAYER = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
_UNIFIED = {"sliding_window": 1024, "max_position_embeddings": 262144}
_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_NORMS: dict[str, Any] = {
    "norms": ("input_layernorm", "pre_feedforward_layernorm"),
    "post_norms": ("post_attention_layernorm", "post_feedforward_layernorm"),
}


@family("gemma3_text", "gemma3", **_COMMON, **_THIRD)
def gemma3(config: Config) -> ModelSpec:
    config.ignore("attn_logit_softcapping", "_sliding_window_pattern")
    scale, mlp = config.positive("query_pre_attn_scalar") ** -0.5, config.mlp(activation=GEGLU)
    kinds = config.full_every(config.size("sliding_window_pattern", 6))
    mixers = config.by_layer(_mixers(config, softmax_scale=scale), kinds)
    thetas = {FULL: config.positive("rope_theta"), SLIDING: config.positive("rope_local_base_freq")}
    ropes = config.ropes(dict.fromkeys(thetas, mixers[0].head_dim), thetas)
    layers = (LayerSpec(each, mlp, **_NORMS) for each in mixers)
    return config.model(layers, ropes, norm_offset=1.0, **_scales(config))


@family(
    "gemma4_unified_text", "gemma4_unified", **_COMMON | _UNIFIED, **_FOURTH, rope_parameters=_ROPES
)
@family(
    "gemma4_text",
    "gemma4",
    **_COMMON,
    **_FOURTH,
    **_PER_LAYER,
    sliding_window=512,
    rope_parameters=_ROPES,
)
def gemma4(config: Config) -> ModelSpec:
    mixers = _sharing_kv(_gemma4_mixers(config), config.get("num_kv_shared_layers") or 0)
    width, table = config.get("hidden_size_per_layer_input"), "vocab_size_per_layer_input"
    per_layer = PerLayerInputSpec(config.size("hidden_size_per_layer_input")) if width else None
    layer = LayerSpec(mixers[0], mlp := config.mlp(activation=GEGLU), **_NORMS)
    layer = layer._replace(per_layer_input=per_layer, has_output_scale=True)
    wide = mlp._replace(width=mlp.width * (1 + config.flag("use_double_wide_mlp")))
    layers = [
        _with_ffn(config, layer._replace(mixer=x), wide if x.kv_sharing == "reuse" else mlp)
        for x in mixers
    ]
    widths = {FULL: mixers[-1].head_dim, SLIDING: config.size("head_dim")}
    reusing = "|".join(str(n) for n, each in enumerate(mixers) if each.kv_sharing == "reuse")
    config.ignore(table)
    return config.model(
        layers,
        config.ropes(widths, {FULL: 1e6, SLIDING: 1e4}),
        per_layer_vocab_size=config.size(table) if per_layer else 0,
        unused_tensors=(rf".*layers\.({reusing})\.self_attn\.[kv]_(proj|norm)\.",),
        **_scales(config),
    )


def _mixers(config: Config, **options: Any) -> dict[str, AttentionSpec]:
    bias = config.flag("attention_bias")
    full = config.attention(qkv_bias=bias, output_bias=bias, qk_norm="head", **options)
    return {FULL: full, SLIDING: full._replace(window=config.size("sliding_window"), rope=SLIDING)}


def _scales(config: Config) -> dict[str, Any]:
    config.ignore("hidden_act")
    cap = config.get("final_logit_softcapping") and config.positive("final_logit_softcapping")
    return {"embedding_scale": config.size("hidden_size") ** 0.5, "logit_soft_cap": cap or 0.0}


def _gemma4_mixers(config: Config) -> list[AttentionSpec]:
    """The global layers have wider heads, which a config gives in one of two ways."""
    kinds = _mixers(config, softmax_scale=1.0, v_norm=True)
    kinds[FULL] = kinds[FULL]._replace(k_as_v=config.flag("attention_k_eq_v"))
    mixers = [*config.by_layer(kinds, config.full_every(6))[:-1], kinds[FULL]]
    heads = config.get("num_global_key_value_heads") if kinds[FULL].k_as_v else None
    sizes = {"head_dim": config.size("global_head_dim"), "num_key_value_heads": heads}
    config.ignore("num_global_key_value_heads")
    if (changes := config.get("per_layer_config")) is None:
        changes = {n: sizes for n, each in enumerate(mixers) if each.rope == FULL}
    for number, own in changes.items():
        if unknown := own.keys() - sizes.keys():
            raise Unsupported(f"per_layer_config changes {min(unknown)}.")
        old = mixers[int(number)]
        kv_heads = own.get("num_key_value_heads") or old.kv_heads
        mixers[int(number)] = old._replace(
            head_dim=own.get("head_dim", old.head_dim), kv_heads=kv_heads
        )
    if len({*mixers}) > len({each.rope for each in mixers}):
        raise Unsupported("per_layer_config gives layers of one type different sizes.")
    return mixers


def _sharing_kv(mixers: list[AttentionSpec], count: int) -> list[AttentionSpec]:
    """The last `count` layers reuse the keys and values of the last earlier layer of their type."""
    own, reusing = mixers[: len(mixers) - count], mixers[len(mixers) - count :]
    if not 0 <= count < len(mixers) or not {*reusing} <= {*own}:
        raise UserError(f"num_kv_shared_layers = {count} leaves a type of layer without keys.")
    storing = {each: n for n, each in enumerate(own) if each in reusing}.values()
    own = [x._replace(kv_sharing="store") if n in storing else x for n, x in enumerate(own)]
    return own + [each._replace(kv_sharing="reuse") for each in reusing]


def _with_ffn(config: Config, layer: LayerSpec, mlp: MlpSpec) -> LayerSpec:
    config.ignore("moe_intermediate_size", "num_experts", "top_k_experts")
    if not config.flag("enable_moe_block"):
        return layer._replace(ffn=mlp)
    expert = config.mlp("moe_intermediate_size", activation=GEGLU)
    experts = config.moe(
        expert, "top_k_experts", router=RouterSpec(module="router.proj"), shared=mlp
    )
    experts = experts._replace(branch_norms=True, storage="stacked", module="")
    return layer._replace(ffn=experts, norms=(layer.norms[0], None))
