import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from paceline.checkpoint import tensor_files
from paceline.spec.settings.sections import LoraSettings
from tests.support import oracle
from tests.support.examples import chat, document, unequal_documents, write_chats
from tests.support.models import save_tokenizer
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Setup, logits, train, train_and_export

ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "family", "tied"),
    [
        ("fsdp=2", "llama", False),
        *((f"{name}=2", "llama", True) for name in ("fsdp", "tp", "pp")),
        ("dp=2,ep=2", "mixtral", False),
    ],
)
def test_transformers_loads_what_two_ranks_trained(tiny, tmp_path, layout, family, tied):
    source = tiny(family, tie_word_embeddings=tied)
    setup = Setup(source, parallel={"layout": layout})
    (loss, _, gradients), _ = on_ranks(2, train_and_export, setup, tmp_path / "model", 3)
    model = oracle.load(tmp_path / "model")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    expected_loss, expected = oracle.gradients(model, unequal_documents(9))
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    oracle.assert_equal(gradients, expected)
    assert oracle.error(model.lm_head.weight, oracle.load(source).lm_head.weight) > 0.05


@pytest.mark.parametrize("targets", [(), ("q_proj", "v_proj", "up_proj")])
def test_the_live_model_the_merged_export_and_peft_agree(tiny, tmp_path, targets):
    from peft import AutoPeftModelForCausalLM

    source, examples = tiny("qwen2"), unequal_documents(9)
    lora = LoraSettings(rank=4, alpha=6, targets=targets)
    (*_, gradients), _ = on_ranks(2, train_and_export, Setup(source, lora), tmp_path / "adapter", 0)
    merging = Setup(source, lora.model_copy(update={"merge": True}))
    train_and_export(ALONE, merging, tmp_path / "merged", 0)

    live = logits(source, examples, lora=lora)
    peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    assert oracle.error(oracle.logits(peft, examples), live) < 1e-5
    assert oracle.error(oracle.logits(oracle.load(tmp_path / "merged"), examples), live) < 1e-5
    assert oracle.error(logits(source, examples), live) > 0.1
    oracle.assert_equal(gradients, oracle.gradients(peft, examples)[1])


def test_peft_loads_the_adapter_of_a_model_with_experts(tiny, tmp_path):
    from peft import AutoPeftModelForCausalLM

    source, lora, examples = tiny("mixtral"), LoraSettings(rank=4), unequal_documents()
    train_and_export(ALONE, Setup(source, lora), tmp_path / "adapter", 0)
    peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert oracle.error(oracle.logits(peft, examples), logits(source, examples, lora=lora)) < 1e-5


def test_the_config_keeps_its_keys_and_gains_both_spellings_of_rope(tiny, tmp_path):
    source = tiny(rope_parameters=ROPE | {"rope_theta": 5e5}, _own_note="kept")
    train_and_export(ALONE, Setup(source), tmp_path / "model", 0)
    before, after = (
        json.loads((f / "config.json").read_text()) for f in (source, tmp_path / "model")
    )
    assert before.items() <= after.items()
    assert (after["rope_theta"], after["rope_scaling"]) == (5e5, ROPE)
    exported = oracle.logits(oracle.load(tmp_path / "model"), [document(64)])
    assert exported.equal(oracle.logits(oracle.load(source), [document(64)]))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (tmp_path / "model" / name).read_bytes() == (source / name).read_bytes()


def test_a_large_model_is_cut_into_files_that_the_index_lists(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "MAX_FILE_BYTES", 150_000)
    train_and_export(ALONE, Setup(tiny()), tmp_path / "model", 0)
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())
    files = list((tmp_path / "model").glob("*.safetensors"))
    assert len(files) > 3
    assert index["weight_map"] == {name: file.name for file in files for name in load_file(file)}
    loaded, original = (oracle.load(each).state_dict() for each in (tmp_path / "model", tiny()))
    oracle.assert_equal(loaded, original, tolerance=0)


def test_a_base_model_is_saved_with_the_template_that_it_learned(tiny, tmp_path):
    from transformers import AutoTokenizer

    source = shutil.copytree(tiny(), tmp_path / "base")
    save_tokenizer(source, template=None)
    run = train(
        source, write_chats(tmp_path / "c.jsonl"), tmp_path / "run", training__precision="bf16"
    )
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    text = tokenizer.apply_chat_template(chat("Hi"), add_generation_prompt=True, tokenize=False)
    assert text == "User: Hi\n\nAssistant:"
    assert oracle.load(run.model_dir, dtype="auto").dtype == torch.bfloat16
