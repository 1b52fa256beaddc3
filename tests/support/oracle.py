"""What transformers computes, one document at a time, and how to compare with it."""

import torch

from paceline.data.loading.example import NO_TARGET


def load(folder, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def documents(examples):
    for example in examples:
        tokens, labels = torch.from_numpy(example.tokens), torch.from_numpy(example.labels)
        yield from zip(tokens.split(example.lengths), labels.split(example.lengths), strict=True)


def logits(model, examples):
    return torch.cat([model(tokens[None]).logits[0] for tokens, _ in documents(examples)])


def loss(model, examples):
    labels = torch.cat([labels for _, labels in documents(examples)])
    return torch.nn.functional.cross_entropy(
        logits(model, examples), labels, ignore_index=NO_TARGET
    )


def balance_loss(model, examples):
    """transformers' own loss, for one document and layer at a time, weighted by length."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    top_k, total, count = model.config.num_experts_per_tok, 0, 0
    for tokens, _ in documents(examples):
        for layer in model(tokens[None], output_router_logits=True).router_logits:
            total += len(tokens) * load_balancing_loss_func((layer,), layer.shape[1], top_k)
            count += len(tokens)
    return total / count


def gradients(model, examples, balance_weight=0):
    model.zero_grad()
    value = loss(model, examples)
    (value + (balance_weight and balance_weight * balance_loss(model, examples))).backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return value.item(), as_stored(model, trained)


def as_stored(model, tensors):
    """By Paceline's names. transformers merges the experts, and PEFT adds to names."""
    is_mixtral, stored = model.config.model_type == "mixtral", {}
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for name, tensor in tensors.items():
        name = name.removeprefix("base_model.model.").replace(".default", "")
        name = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
        path, _, last = name.rpartition(".")
        if not path.endswith("experts"):
            stored[name] = tensor
            continue
        kind, halves = "bias" if last.endswith("bias") else "weight", tensor.chunk(2, 1)
        if model.config.model_type == "gpt_oss":  # whose gate and up projections alternate
            tensor = tensor.transpose(1, -1)
            halves = tensor[:, ::2], tensor[:, 1::2]
        parts = {down: tensor} if "down" in last else dict(zip((gate, up), halves, strict=True))
        for part, stack in parts.items():
            stored |= {f"{path}.{expert}.{part}.{kind}": each for expert, each in enumerate(stack)}
    return stored


def error(actual, expected):
    """The relative L2 error. Only zero is close to zero."""
    actual, expected = (each.detach().double().cpu() for each in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_equal(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name]) for name in expected}
    assert not {name: each for name, each in errors.items() if not each <= tolerance}
