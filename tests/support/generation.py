"""transformers and PEFT as the oracles of generation."""

import pytest
import torch

from paceline import api

SMALL = {"precision": "fp32", "cache_gib": 0.02}


def engine_for(folder, **settings):
    return api.Engine(folder, api.EngineSettings(**SMALL | settings))


def reference(folder, adapter=None):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def logits_after(model, completion):
    """Those from which each of its tokens was drawn, in one pass without a cache."""
    with torch.no_grad():
        ids = torch.tensor([completion.prompt + completion.tokens[:-1]])
        return model(ids).logits[0, len(completion.prompt) - 1 :]


def assert_follows(model, completions, tolerance=1e-4):
    for each in completions:
        expected = logits_after(model, each).log_softmax(1)[range(len(each.tokens)), each.tokens]
        assert each.tokens and each.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def save_adapter(base, folder, rank, targets="all-linear", **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(rank)
    config = LoraConfig(
        r=rank, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options
    )
    get_peft_model(reference(base), config).save_pretrained(folder)
    return folder


def prompts(*lengths, prefix=0):
    generator = torch.Generator().manual_seed(sum(lengths))
    shared, *own = (
        torch.randint(256, (n,), generator=generator).tolist() for n in (prefix, *lengths)
    )
    return [shared + each for each in own]


def flat(results):
    return [each for some in results for each in some]
