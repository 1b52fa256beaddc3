"""Small configs of each family of Paceline's decoder, with every feature of the real ones on."""

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1 + n / 8 for n in range(6)], "long_factor": [2.0] * 6}
_MULTIPLIERS = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0}
_MULTIPLIERS |= {"residual_multiplier": 0.3, "logits_scaling": 4.0}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}

_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
_DELTA |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 40}

_LOCAL = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = _LOCAL | {"tie_word_embeddings": True, "final_logit_softcapping": 2.0}
_GEMMA_3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_GEMMA_4 = _GEMMA | {"global_head_dim": 32}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 257}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_GEMMA_EXPERTS |= {"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0}

_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_GROUPED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 24, "qk_nope_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8}

ROWS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 moe": ("qwen3_moe", _EXPERTS),
    "phi-3": ("phi3", {"pad_token_id": 200, "sliding_window": 11}),
    "phi-4-mini": (
        "phi3",
        {"pad_token_id": 200, "tie_word_embeddings": True, "rope_parameters": _LONGROPE}
        | {"original_max_position_embeddings": 48},
    ),
    "granite": ("granite", _MULTIPLIERS | {"attention_bias": True, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"pad_token_id": 200, "tie_word_embeddings": True}),
    "olmo 3": ("olmo3", _LOCAL | {"rope_scaling": _YARN}),
    "qwen3.5": ("qwen3_5_text", _DELTA | {"tie_word_embeddings": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED | {"mlp_only_layers": [1]}),
    "gemma 3": (
        "gemma3_text",
        _GEMMA | {"query_pre_attn_scalar": 24, "rope_parameters": _GEMMA_3_ROPES},
    ),
    "gemma 4 e2b": (
        "gemma4_text",
        _GEMMA_4 | _PER_LAYER | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma 4 moe": ("gemma4_text", _GEMMA_4 | _K_AS_V | _GEMMA_EXPERTS),
    "gemma 4 unified": ("gemma4_unified_text", _GEMMA_4 | _K_AS_V),
    "gpt-oss": (
        "gpt_oss",
        _LOCAL
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 0.8}
        | {"rope_parameters": _YARN | {"rope_theta": 150000.0, "truncate": False}},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _GROUPED
        | _LATENT
        | {"q_lora_rank": 32, "v_head_dim": 16, "first_k_dense_replace": 1}
        | {"rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm-4.5": (
        "glm4_moe",
        _GROUPED | {"attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2},
    ),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        _GROUPED | _LATENT | {"q_lora_rank": None, "v_head_dim": 32},
    ),
}
"""By name: the `model_type`, and the changes to `models.SHAPE`."""

VARIED = [*ROWS][[*ROWS].index("smollm3") :]
"""The rows whose layers are unlike Llama's."""
