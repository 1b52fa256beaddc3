"""LoRA on experts and on the vocabulary's tables, and runs that start from an adapter."""

import pytest
import torch
from safetensors.torch import load_file

from paceline import api
from paceline.checkpoint.export import Description, Origin, export
from paceline.data.loading.loader import load_data
from paceline.model.weight_files import WeightFiles
from paceline.spec.model.source import locate_model
from paceline.spec.settings.sections import LoraSettings
from tests.support import oracle
from tests.support.examples import chat, unequal_documents, write_chats, write_jsonl
from tests.support.families import ROWS
from tests.support.generation import (
    assert_follows,
    engine_for,
    flat,
    prompts,
    reference,
    save_adapter,
)
from tests.support.post_training import rl_settings
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Rank, Setup, settings, train, train_and_export

EXAMPLES = unequal_documents(9)
TABLES = ("o_proj", "embed_tokens", "lm_head")
CASES = {
    "llama": TABLES,
    "gemma 3": TABLES,
    "mixtral": ("experts", "gate"),
    "qwen3.5 moe": ("experts", "up_proj"),
    "gemma 4 moe": ("experts", "up_proj"),
    "gpt-oss": ("experts", "q_proj"),
    "deepseek-v3": ("experts", "down_proj"),
}
SAMPLING = api.Sampling(max_tokens=6, seed=1, ignore_eos=True)


def setup_for(tiny, row, **parallel):
    lora = LoraSettings(rank=2, alpha=3, targets=CASES[row])
    return Setup(tiny(ROWS[row][0], **ROWS[row][1]), lora, 999, parallel=parallel)


@pytest.mark.slow
@pytest.mark.parametrize("row", CASES)
def test_peft_has_the_same_gradients_and_merges_and_generates_alike(tiny, tmp_path, row):
    from peft import PeftModel

    setup, adapter = setup_for(tiny, row), tmp_path / "adapter"
    loss, *_ = train_and_export(ALONE, setup, adapter, 0)
    peft = PeftModel.from_pretrained(oracle.load(setup.folder), adapter, is_trainable=True)
    (expected := oracle.loss(peft, EXAMPLES)).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)

    rank = Rank(ALONE, setup)  # whose gradients are exported in the place of its weights
    rank.model.forward_backward(batch := rank.batcher(EXAMPLES), rank.loss(batch))
    about = Description.of(rank.source), setup.lora, torch.float32, Origin(WeightFiles(rank.source))
    export(rank.model.gradients(), ALONE, tmp_path / "gradients", *about)
    theirs = {x.replace(".default", ""): y.grad for x, y in peft.named_parameters() if "lora" in x}
    oracle.assert_equal(load_file(tmp_path / "gradients/adapter_model.safetensors"), theirs, 1e-4)

    assert_follows(peft, flat(engine_for(adapter).generate(prompts(3, 20), SAMPLING)))
    setup.lora = setup.lora.model_copy(update={"merge": True})
    train_and_export(ALONE, setup, tmp_path / "merged", 0)
    merged = oracle.logits(oracle.load(tmp_path / "merged"), EXAMPLES)
    assert oracle.error(merged, oracle.logits(peft, EXAMPLES)) < 1e-5


def gradients_of(world, setups):
    return [Rank(world, each).gradients(EXAMPLES)[2] for each in setups]


@pytest.mark.slow
def test_two_ranks_give_the_gradients_of_one(tiny):
    cases = [("gemma 3", x) for x in ("fsdp=2", "tp=2", "pp=2")]
    cases += [("gpt-oss", x) for x in ("fsdp=2", "tp=2", "dp=2,ep=2")]
    together = on_ranks(2, gradients_of, [setup_for(tiny, row, layout=x) for row, x in cases])[0]
    alone = gradients_of(ALONE, [setup_for(tiny, row) for row, _ in cases])
    for actual, expected in zip(together, alone, strict=True):
        oracle.assert_equal(actual, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_run_starts_where_an_adapter_of_peft_is(tiny, tmp_path, family):
    options = {"rank_pattern": {"q_proj": 2, "c_fc": 2}, "use_rslora": True}
    adapter = save_adapter(tiny(family), tmp_path / "adapter", 4, **options)
    data, values = write_chats(tmp_path / "chats.jsonl"), {"training__steps": 2}
    source = locate_model(str(tiny(family)), weights=False)
    examples = load_data(settings(tiny(family), data, **values), source).step(1)
    run = train(adapter, data, tmp_path / "run", **values)
    expected = oracle.loss(reference(tiny(family), adapter), examples).item()
    assert run.metrics()[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert oracle.loss(reference(tiny(family), run.model_dir), examples) < expected
    with pytest.raises(api.UserError, match="has rank 4, which --lora-rank leaves no room for"):
        train(adapter, data, tmp_path / "other", lora__rank=2)


def test_sft_dpo_and_rl_chain_without_a_merge(terse, tmp_path):
    data, fast = write_chats(tmp_path / "chats.jsonl"), {"optimizer__lr": 0.01}
    sft = train(terse, data, tmp_path / "sft", lora__rank=4, training__steps=2, **fast)
    pairs = [
        {"chosen": chat(f"Say {n}", str(n)), "rejected": chat(f"Say {n}", "No")} for n in range(8)
    ]
    values = {"training__objective": "dpo", "training__steps": 2, **fast}
    dpo = train(sft.path, write_jsonl(tmp_path / "pairs.jsonl", pairs), tmp_path / "dpo", **values)
    first, second = (each["loss"] for each in dpo.metrics())
    assert first == pytest.approx(0.693147, abs=1e-5) and second < first  # its reference is SFT's

    api.rl(rl_settings(dpo.path, tmp_path / "rl", training__steps=1, optimizer__lr=1e-7))
    results = (sft.model_dir, dpo.model_dir, tmp_path / "rl/model")
    base, *logits = (oracle.logits(reference(terse, x), EXAMPLES) for x in (None, *results))
    assert oracle.error(logits[2], logits[1]) < 1e-4 < oracle.error(logits[1], logits[0])
    assert oracle.error(logits[1], logits[0]) < oracle.error(logits[1], base)
    with pytest.raises(api.UserError, match="result would replace"):
        train(sft.path, data, sft.path)
