"""Estimate the spec of a model that has no family here, from the usual names of its sizes."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from paceline.spec.errors import UserError
from paceline.spec.model.feed_forward import SWIGLU, MlpSpec, MoeSpec
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import SLIDING, AttentionSpec, LatentAttentionSpec
from paceline.spec.model.model import MAX_LAYERS, ModelSpec
from paceline.spec.model.rope import TRAINED_LENGTH

# What the families in transformers call each size. The first name that is there counts.
_NAMES = {
    "hidden": "hidden_size d_model n_embd n_embed",
    "layers": "num_hidden_layers n_layers n_layer num_layers",
    "heads": "num_attention_heads n_heads n_head num_heads",
    "kv_heads": "num_key_value_heads kv_n_heads num_kv_heads multi_query_group_num",
    "head_dim": "v_head_dim head_dim kv_channels",
    "inner": "intermediate_size ffn_hidden_size ffn_dim n_inner",
    "vocabulary": "vocab_size padded_vocab_size",
    "experts": "n_routed_experts num_local_experts num_experts moe_num_experts",
    "top_k": "num_experts_per_tok moe_top_k moe_topk moe_k experts_per_token",
    "balance_weight": "router_aux_loss_coef moe_loss_weight aux_loss_coef",
    "expert_width": "moe_intermediate_size",
    "shared_experts": "n_shared_experts num_shared_experts",
    "shared_width": "shared_expert_intermediate_size shared_intermediate_size",
    "dense_layers": "first_k_dense_replace",
    "expert_step": "decoder_sparse_step interleave_moe_layer_step expert_layer_period",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "rope_dim": "qk_rope_head_dim",
    "window": "sliding_window",
    "context": "max_position_embeddings n_positions max_seq_len max_sequence_length",
}
_SECTIONS = ("text_config", "attn_config", "ffn_config")
_UNGATED = (
    "apertus arcee bloom codegen falcon gpt2 gpt_bigcode gpt_neo gpt_neox gptj mpt nemotron opt "
    "persimmon phi starcoder2"
)
_TIED_BY_DEFAULT = "bloom falcon gemma gemma2 gemma3 gemma3_text gpt2 gpt_bigcode gpt_neo mpt opt"


def has_mtp_layers(config: Mapping[str, Any]) -> bool:
    """Whether the config has multi-token prediction layers, which Paceline does not train."""
    flat = {**config, **(config.get("text_config") or {})}
    return any(x for key, x in flat.items() if re.fullmatch(r"\w*(nextn|mtp)\w*layers", key))


def estimate_spec(
    config: Mapping[str, Any], implementation: Literal["transformers"] | None
) -> ModelSpec:
    """Every layer is taken for attention with a feed-forward layer or experts."""
    flat, family = dict(config), str(config.get("model_type"))
    for section in _SECTIONS:
        flat |= config[section] if isinstance(config.get(section), dict) else {}
    flat = _with_guesses(flat) if implementation else flat

    def size(name: str, default: int | None = None) -> int:
        keys = _NAMES[name].split()
        key = next((each for each in keys if flat.get(each) not in (None, 0)), keys[0])
        value = flat.get(key) or default
        if type(value) is not int or not 0 <= value < 1 << 31:
            raise UserError(f"{key} must be a positive whole number, and is {flat.get(key)!r}.")
        return value

    hidden, count, heads = size("hidden"), size("layers"), size("heads")
    if count > MAX_LAYERS:
        raise UserError(f"{count:,} layers are past the limit of {MAX_LAYERS:,}.")
    is_multi_query = flat.get("multi_query") and not flat.get("new_decoder_architecture")
    kv_heads = 1 if is_multi_query else size("kv_heads", heads)
    width = size("head_dim", max(hidden // heads, 1))
    mixer: AttentionSpec | LatentAttentionSpec = AttentionSpec(heads, kv_heads, width)
    if kv_rank := size("kv_rank", 0):
        mixer = LatentAttentionSpec(
            heads, width, size("rope_dim", 0), width, size("q_rank", 0), kv_rank
        )
    mixers = [mixer] * count
    if isinstance(kinds := flat.get("layer_types"), list) and len(kinds) == count:
        for n in (n for n, kind in enumerate(kinds) if kind == SLIDING):
            mixers[n] = mixer._replace(window=size("window", 0) or None)

    mlp = MlpSpec(
        size("inner", 4 * hidden), activation=None if family in _UNGATED.split() else SWIGLU
    )
    ffns: list[MlpSpec | MoeSpec] = [mlp] * count
    if (experts := size("experts", 0)) > 1:
        expert, every = mlp._replace(width=size("expert_width", mlp.width)), size("expert_step", 1)
        width = size("shared_width", size("shared_experts", 0) * expert.width)
        shared = mlp._replace(width=width) if width else None
        for n in range(size("dense_layers", 0) + every - 1, count, every):
            ffns[n] = MoeSpec(experts, min(size("top_k"), experts), expert, shared=shared)
    weights = map(flat.get, _NAMES["balance_weight"].split())
    return ModelSpec(
        family=family,
        implementation=implementation,
        vocab_size=size("vocabulary"),
        hidden_size=hidden,
        layers=tuple(map(LayerSpec, mixers, ffns)),
        max_positions=_context(flat if implementation else {}),
        tied_embeddings=bool(flat.get("tie_word_embeddings", family in _TIED_BY_DEFAULT.split())),
        balance_weight=next((x for x in weights if type(x) is float and x > 0), 0.0),
    )


def _context(config: Mapping[str, Any]) -> int:
    contexts = [config.get(key) for key in _NAMES["context"].split()]
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, dict) and "long_factor" in rope:
        # Past this, one long document would change the positions of all in its micro-batch.
        contexts[:0] = (each.get(TRAINED_LENGTH) for each in (config, rope))
    return next((each for each in contexts if type(each) is int and each > 0), 1 << 30)


def _with_guesses(config: Mapping[str, Any]) -> dict[str, Any]:
    """Only the planner needs the sizes of a transformers model, so a guess beats a refusal."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    layers = len(kinds) if isinstance(kinds, list) else 1
    guesses = {"n_embed": 1024, "num_layers": layers, "num_heads": 1, "experts_per_token": 1}
    # Of a size that is given for each layer, the largest counts.
    return guesses | {
        key: max(value) if isinstance(value, list) and {*map(type, value)} == {int} else value
        for key, value in config.items()
    }
