"""Tiny Hugging Face models, with a tokenizer whose ids are bytes."""

import json

import tokenizers
import torch

EOS = 256
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SHAPE = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": EOS,
}


def save_tiny_model(folder, family, shard_size="1GB", dtype=torch.float32, **config):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | config))
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


@torch.no_grad()
def randomize(model):
    """Move every stored tensor from where it starts, and give recurrent layers a long memory."""
    for name, weight in model.named_parameters():
        weight.normal_(*((1, 0.3) if "norm" in name or name.endswith("scale") else (0, 0.08)))
        weight -= 3 * name.endswith("dt_bias")
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.1 * torch.randn_like(buffer)
    return model


def save_tokenizer(folder, template=TEMPLATE, specials=("<eos>",), bos=None):
    """Each byte's id is its value. The special tokens follow, and the first is EOS."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary |= {chr(256 + place): byte for place, byte in enumerate(others)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    config |= {"eos_token": specials[0], "pad_token": specials[0]}
    if bos:
        config["bos_token"] = bos
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_description(folder, **tokenizer):
    """A model without weights, which is enough to read data for."""
    folder.mkdir(exist_ok=True)
    config = SHAPE | {"model_type": "llama", "vocab_size": 512, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, **tokenizer)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
