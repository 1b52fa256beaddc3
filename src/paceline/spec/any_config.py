"""Read the shape from the `config.json` of any transformer, to plan it or for the fallback."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.spec.architecture import Architecture, has_own_decoder
from paceline.spec.errors import UserError
from paceline.spec.model.rope import TRAINED_LENGTH
from paceline.spec.shape import MAX_LAYERS, ExpertShape, LatentShape, Shape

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


@dataclass(frozen=True, kw_only=True)
class ForeignShape(Shape):
    """A model that transformers implements, and Paceline's decoder does not. Sizes are rough."""

    family: str
    max_positions: int
    parameters: int | None = None
    """Once they have been counted."""


def trainable_shape(config: Mapping[str, Any]) -> Architecture | ForeignShape:
    if has_own_decoder(config):
        return Architecture.from_config(config)
    if not isinstance(family := config.get("model_type"), str):
        raise UserError(f"model_type must name the kind of model, and is {family!r}.")
    if config.get("quantization_config"):
        raise UserError("quantization_config is not supported. Use unquantised weights.")
    flat = _with_guesses(_flattened(config))
    contexts = [flat.get(key) for key in _NAMES["context"].split()]
    rope = flat.get("rope_parameters") or flat.get("rope_scaling")
    if isinstance(rope, dict) and "long_factor" in rope:
        # Past this, one long document would change the positions of all in its micro-batch.
        contexts[:0] = (each.get(TRAINED_LENGTH) for each in (flat, rope))
    context = next((each for each in contexts if type(each) is int and each > 0), 1 << 30)
    return ForeignShape(**vars(_plain_shape(flat, family)), family=family, max_positions=context)


def read_shape(config: Mapping[str, Any]) -> Shape:
    """An `Architecture` if the decoder implements the model, and otherwise a plain `Shape`."""
    try:
        return Architecture.from_config(config)
    except (UserError, TypeError, ValueError, KeyError, AttributeError):
        return _plain_shape(_flattened(config), str(config.get("model_type")))


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(config)
    for section in _SECTIONS:
        flat |= config[section] if isinstance(config.get(section), dict) else {}
    return flat


def _with_guesses(config: Mapping[str, Any]) -> dict[str, Any]:
    """Only the planner needs a fallback's sizes, so a guess at one is better than a refusal."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    layers = len(kinds) if isinstance(kinds, list) else 1
    guesses = {"n_embed": 1024, "num_layers": layers, "num_heads": 1, "experts_per_token": 1}
    # Of a size that is given for each layer, the largest counts.
    return guesses | {
        key: max(value) if isinstance(value, list) and {*map(type, value)} == {int} else value
        for key, value in config.items()
    }


def _plain_shape(config: Mapping[str, Any], family: str) -> Shape:
    def size(name: str, default: int | None = None) -> int:
        keys = _NAMES[name].split()
        key = next((each for each in keys if config.get(each) not in (None, 0)), keys[0])
        value = config.get(key) or default
        if type(value) is not int or not 0 <= value < 1 << 31:
            raise UserError(f"{key} must be a positive whole number, and is {config.get(key)!r}.")
        return value

    hidden, layers, heads = size("hidden"), size("layers"), size("heads")
    if layers > MAX_LAYERS:
        raise UserError(f"{layers:,} layers are past the limit of {MAX_LAYERS:,}.")
    inner, step = size("inner", 4 * hidden), size("expert_step", 1)
    width = size("expert_width", inner)
    experts, weights = None, map(config.get, _NAMES["balance_weight"].split())
    if size("experts", 0) > 1:
        experts = ExpertShape(
            count=size("experts"),
            top_k=min(size("top_k"), size("experts")),
            width=width,
            layers=tuple(range(size("dense_layers", 0) + step - 1, layers, step)),
            shared_width=size("shared_width", size("shared_experts", 0) * width),
            balance_weight=next((x for x in weights if type(x) is float and x > 0), 0.0),
        )
    latent = LatentShape(size("q_rank", 0), size("kv_rank", 0), size("rope_dim", 0))
    kinds = config.get("layer_types")
    if not (isinstance(kinds, list) and len(kinds) == layers):
        kinds = [None] * layers
    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    return Shape(
        vocab_size=size("vocabulary"),
        hidden_size=hidden,
        intermediate_size=inner,
        n_layers=layers,
        n_heads=heads,
        n_kv_heads=1 if is_multi_query else size("kv_heads", heads),
        head_dim=size("head_dim", max(hidden // heads, 1)),
        windows=tuple(
            size("window", 0) or None if kind == "sliding_attention" else None for kind in kinds
        ),
        tied_embeddings=bool(config.get("tie_word_embeddings", family in _TIED_BY_DEFAULT.split())),
        gated=family not in _UNGATED.split(),
        experts=experts if experts and experts.layers else None,
        latent=latent if latent.kv_rank else None,
    )
