"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama with fused projections and partial RoPE."""

from paceline.spec.model.config import Config, family
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import FULL
from paceline.spec.model.model import ModelSpec

_CONTEXT = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}


@family("phi3", **_CONTEXT, pad_token_id=32000, rms_norm_eps=1e-5)
def phi3(config: Config) -> ModelSpec:
    # Published configs point to their own code, which transformers has since taken in.
    config.ignore("auto_map", "full_attn_mod", "interpolate_factor", "lm_head_bias")
    attention = config.attention(qkv_modules=("qkv_proj",) * 3, window=config.get("sliding_window"))
    mlp = config.mlp(modules=("gate_up_proj", "gate_up_proj", "down_proj"))
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # LongRoPE's early names
        scaling["rope_type"] = "longrope"
    rope = config.rope(attention.head_dim, partial=True, rope_scaling=scaling)
    return config.model([LayerSpec(attention, mlp)] * config.n_layers, {FULL: rope})
