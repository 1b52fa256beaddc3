"""DeepSeek-V3, Kimi K2 and GLM-4.5 to 4.7: shared experts, and routing balanced by a bias."""

from dataclasses import replace

from paceline.spec.errors import UserError
from paceline.spec.model.config import Config, family
from paceline.spec.model.feed_forward import MlpSpec, MoeSpec, RouterSpec
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import FULL, LatentAttentionSpec, MixerSpec
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.rope import Rope

_COMMON = {"n_shared_experts": 1, "norm_topk_prob": True, "router_aux_loss_coef": 0}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True}
_DEEPSEEK = {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "n_group": 8}
_DEEPSEEK |= {"topk_group": 4, "first_k_dense_replace": 3, "max_position_embeddings": 4096}
_GLM = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
_LARGE = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_LITE = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
_LITE |= {"max_position_embeddings": 202752}
# Published configs have keys for their own code, which transformers has since taken in.
_NOT_READ = "auto_map aux_loss_alpha ep_size num_mtp_layers num_nextn_predict_layers seq_aux"


@family("kimi_k2", **_COMMON, **_LATENT, **_DEEPSEEK, routed_scaling_factor=2.5)
@family("deepseek_v3", **_COMMON, **_LATENT, **_DEEPSEEK, routed_scaling_factor=2.5)
def deepseek_v3(config: Config) -> ModelSpec:
    spec = _model(config, *_latent_attention(config), config.get("first_k_dense_replace") or 0)
    return replace(spec, family="deepseek_v3")


@family("glm4_moe", **_COMMON, **_GLM, **_LARGE, partial_rotary_factor=0.5, routed_scaling_factor=1)
def glm4_moe(config: Config) -> ModelSpec:
    qk_norm = "head" if config.flag("use_qk_norm") else None
    attention = config.attention(qkv_bias=config.flag("attention_bias"), qk_norm=qk_norm)
    rope = config.rope(attention.head_dim, partial=True)
    return _model(config, attention, rope, config.get("first_k_dense_replace") or 0)


@family("glm4_moe_lite", **_COMMON, **_LATENT, **_GLM, **_LITE, routed_scaling_factor=1.8)
def glm4_moe_lite(config: Config) -> ModelSpec:
    config.ignore("first_k_dense_replace")
    return _model(config, *_latent_attention(config), 1)


def _latent_attention(config: Config) -> tuple[MixerSpec, Rope]:
    config.ignore("head_dim", "qk_head_dim")  # which transformers derives from the others
    heads, rope = config.size("num_attention_heads"), config.rope(config.size("qk_rope_head_dim"))
    config.require("num_key_value_heads", heads)
    width, v_width = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    ranks = config.size("q_lora_rank", 0), config.size("kv_lora_rank")
    attention = LatentAttentionSpec(heads, width, rope.head_dim, v_width, *ranks)
    return attention._replace(
        bias=config.flag("attention_bias"),
        softmax_scale=rope.latent_sharpening * (width + rope.head_dim) ** -0.5,
        interleaved_rope=config.flag("rope_interleave"),
    ), rope


def _experts(config: Config) -> MoeSpec:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    groups, top = config.size("n_group", 1), config.size("topk_group", 1)
    scale, expert = config.positive("routed_scaling_factor"), config.mlp("moe_intermediate_size")
    router = RouterSpec("sigmoid", config.flag("norm_topk_prob"), scale, groups, top)
    shared = MlpSpec(expert.width * config.size("n_shared_experts"), module="shared_experts")
    moe = config.moe(expert, router=router, shared=shared)
    size, left = divmod(moe.experts, groups)
    if left or size < 2 or top > groups or top * size < moe.top_k:
        raise UserError(
            f"{moe.experts} experts cannot make n_group = {groups} equal groups of two or more, "
            f"of which topk_group = {top} hold {moe.top_k} experts."
        )
    return moe


def _model(config: Config, mixer: MixerSpec, rope: Rope, dense_layers: int) -> ModelSpec:
    config.ignore(*_NOT_READ.split())
    config.require("moe_layer_freq", 1)
    kinds: dict[str, MlpSpec | MoeSpec] = {"dense": config.mlp(), "sparse": _experts(config)}
    usual = ["dense" if n < dense_layers else "sparse" for n in range(config.n_layers)]
    layers = (LayerSpec(mixer, ffn) for ffn in config.by_layer(kinds, usual, "mlp_layer_types"))
    predicting = rf"model\.layers\.{config.n_layers}\."  # the layer that predicts a second token
    return config.model(layers, {FULL: rope}, unused_tensors=(predicting,))
