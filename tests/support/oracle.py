"""What transformers computes, one document at a time, and how to compare with it."""

import torch

from paceline.data.shards import NO_TARGET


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


def gradients(model, examples):
    model.zero_grad()
    value = loss(model, examples)
    value.backward()
    return value.item(), {name: w.grad for name, w in model.named_parameters() if w.requires_grad}


def error(actual, expected):
    """The relative L2 error. Only zero is close to zero."""
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_equal(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name]) for name in expected}
    assert not {name: each for name, each in errors.items() if not each <= tolerance}
