"""What the tests of recomputation, float8 and quantized weights share."""

import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from paceline.kernels.quantization import LEVELS as QUANTIZED_LEVELS
from paceline.parallel.loss import LossHead
from tests.support import oracle

LEVELS = ["norms", "feed_forward", "block"]
MODELS = {
    "dense": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    "windowed": ("mistral", {"sliding_window": 7}),
    "experts": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "mlp_only_layers": [1],
        },
    ),
}
FOREIGN = {
    "gpt2": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "sliding_window": 6},
    "phi": {},
    "cohere": {"logit_scale": 0.25},
    "bloom": {},
    "mamba": {},
}


def whole_error(actual, expected):
    """Of all the tensors as one."""
    assert actual.keys() == expected.keys()
    return oracle.error(
        *(torch.cat([each[n].flatten() for n in expected]) for each in (actual, expected))
    )


def nearest_levels(matrix, bits):
    """By trying each level of each block."""
    levels, blocks = torch.tensor(QUANTIZED_LEVELS[bits], device=matrix.device), []
    for block in matrix.split(64, 1):
        options = block.abs().amax(1, keepdim=True).bfloat16() * levels
        blocks.append(options.gather(1, (block[..., None] - options[:, None]).abs().argmin(2)))
    return torch.cat(blocks, 1)


def rounded(x, dtype, by_row):
    """To float8, and back to float64."""
    x = x.detach().double().cpu()
    largest = x.abs().amax(1 if by_row else (0, 1), keepdim=True)
    scale = 2 ** (largest / torch.finfo(dtype).max).log2().ceil()
    return (x / scale).to(dtype).double() * scale


def rounded_copy(folder, into, bits):
    shutil.copytree(folder, into, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    rounded = {n: nearest_levels(x, bits) for n, x in tensors.items() if n.endswith("_proj.weight")}
    save_file(tensors | rounded, into / "model.safetensors", {"format": "pt"})
    return into


def quantized_oracle(rank, folder):
    """PEFT on the rounded weights, with the adapters that `rank` has."""
    from peft import LoraConfig, get_peft_model

    lora, ours = rank.setup.lora, rank.weights()
    base = oracle.load(rounded_copy(rank.setup.folder, folder, lora.base_bits))
    targets = list(rank.source.spec.default_lora_targets)
    model = get_peft_model(
        base, LoraConfig(r=lora.rank, lora_alpha=2 * lora.rank, target_modules=targets)
    )
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for name, weight in oracle.as_stored(model, trained).items():
        weight.detach().copy_(ours[name])
    return model


def kept_bytes(rank, examples):
    """What is allocated between the first block's start and the loss, and not freed."""
    first, loss = rank.model.stages[0].blocks[0], LossHead.__call__
    kinds = [torch.profiler.ProfilerActivity.CPU]
    profiler = torch.profiler.profile(activities=kinds, profile_memory=True)
    rank.gradients(examples)  # anything that is made only once
    with (
        first.register_forward_pre_hook(lambda *_: profiler.start()),
        mock.patch.object(LossHead, "__call__", lambda *given: profiler.stop() or loss(*given)),
    ):
        rank.gradients(examples)
    # By address, as the profiler reports some frees of older memory too, with a stale size.
    events, live = profiler.profiler.kineto_results.experimental_event_tree(), {}
    for event in sorted(_allocations(events), key=lambda each: each.start_time_ns):
        live[event.extra_fields.ptr] = max(event.extra_fields.alloc_size, 0)
    return sum(live.values())


def _allocations(events):
    for event in events:
        yield from [event] if event.name == "[memory]" else _allocations(event.children)
