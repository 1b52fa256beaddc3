"""What every family of Paceline's decoder must do. A new family adds a row to `ROWS`."""

import functools

import pytest
import torch

from paceline import api
from paceline.planner.cost.weights import count_parameters
from paceline.spec.families import read_spec
from paceline.spec.model.config import FAMILIES
from paceline.spec.model.source import locate_model
from paceline.spec.settings.sections import LoraSettings, OptimizerSettings
from tests.support import oracle
from tests.support.examples import document, unequal_documents
from tests.support.generation import (
    assert_follows,
    engine_for,
    flat,
    prompts,
    reference,
    save_adapter,
)
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Rank, Setup, logits, train_and_export

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + n / 8 for n in range(6)], "long_factor": [2.0] * 6}
MULTIPLIERS = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0}
MULTIPLIERS |= {"residual_multiplier": 0.3, "logits_scaling": 4.0}
ROWS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 moe": ("qwen3_moe", EXPERTS),
    "phi-3": ("phi3", {"pad_token_id": 200, "sliding_window": 11}),
    "phi-4-mini": (
        "phi3",
        {"pad_token_id": 200, "tie_word_embeddings": True, "rope_parameters": LONGROPE}
        | {"original_max_position_embeddings": 48},
    ),
    "granite": ("granite", MULTIPLIERS | {"attention_bias": True, "tie_word_embeddings": True}),
}
LAYOUTS = ("fsdp=2", "tp=2", "pp=2", "cp=2")
EXAMPLES = [document(64), *unequal_documents()]
LORA = LoraSettings(rank=4, alpha=6)


@pytest.fixture(scope="module")
def folders(tiny):
    return {name: tiny(family, **config) for name, (family, config) in ROWS.items()}


@pytest.fixture(params=ROWS)
def folder(request, folders):
    return folders[request.param]


@functools.cache
def expected_gradients(folder):
    return oracle.gradients(oracle.load(folder), EXAMPLES)


def gradients_of(world, setups):
    return {key: Rank(world, setup).gradients(EXAMPLES) for key, setup in setups.items()}


@pytest.fixture(scope="module")
def on_two_ranks(folders):
    setups = {}
    for folder in folders.values():
        setups |= {(folder, x): Setup(folder, budget=999, parallel={"layout": x}) for x in LAYOUTS}
        setups[folder, "lora"] = Setup(folder, LORA, budget=999, parallel={"layout": "tp=2"})
    return on_ranks(2, gradients_of, setups)[0]


def test_each_family_has_a_row():
    assert {family for family, _ in ROWS.values()} == FAMILIES.keys()


def test_logits_and_gradients_equal_transformers(folder):
    assert locate_model(str(folder), weights=False).spec.is_native
    expected = oracle.logits(oracle.load(folder), EXAMPLES)
    assert oracle.error(logits(folder, EXAMPLES), expected) < 1e-5
    loss, _, gradients = Rank(ALONE, Setup(folder)).gradients(EXAMPLES)
    assert loss == pytest.approx(expected_gradients(folder)[0], rel=1e-6)
    oracle.assert_equal(gradients, expected_gradients(folder)[1])


@pytest.mark.slow
def test_each_layout_has_the_gradients_of_transformers(folder, on_two_ranks):
    for layout in LAYOUTS:
        oracle.assert_equal(on_two_ranks[folder, layout][2], expected_gradients(folder)[1])
    alone = Rank(ALONE, Setup(folder, LORA, budget=999)).gradients(EXAMPLES)
    oracle.assert_equal(on_two_ranks[folder, "lora"][2], alone[2])


def test_transformers_loads_what_was_trained(folder, tmp_path):
    setup = Setup(folder, budget=999, optimizer=OptimizerSettings(name="muon"))
    loss, _, _ = train_and_export(ALONE, setup, tmp_path / "model", 1)
    trained, untrained = (
        oracle.loss(oracle.load(each), unequal_documents(9)).item()
        for each in (tmp_path / "model", folder)
    )
    assert loss == pytest.approx(trained, rel=1e-6) != untrained


def test_peft_loads_the_adapter_and_agrees_with_the_merged_model(folder, tmp_path):
    from peft import AutoPeftModelForCausalLM

    *_, gradients = train_and_export(ALONE, Setup(folder, LORA, 999), tmp_path / "adapter", 0)
    merging = Setup(folder, LORA.model_copy(update={"merge": True}), 999)
    train_and_export(ALONE, merging, tmp_path / "merged", 0)
    peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    examples = unequal_documents(9)
    oracle.assert_equal(gradients, oracle.gradients(peft, examples)[1])
    merged = oracle.logits(oracle.load(tmp_path / "merged"), examples)
    assert oracle.error(merged, oracle.logits(peft, examples)) < 1e-5


def test_a_lora_target_that_the_model_lacks_is_refused_with_those_that_it_has(folders):
    for row, target, own in (("llama", "qproj", "q_proj"), ("phi-3", "q_proj", "qkv_proj")):
        values = {"model.name": str(folders[row]), "lora.rank": 4, "lora.targets": target}
        with pytest.raises(api.UserError, match=rf"lora\.targets names {target}, .* only {own},"):
            api.plan(api.load_settings(None, values))


def test_the_engine_follows_transformers_and_peft(folder, tmp_path):
    is_dense = not locate_model(str(folder), weights=False).spec.moe
    adapter = save_adapter(
        folder, tmp_path / "adapter", 3, "all-linear" if is_dense else ["v_proj"]
    )
    sampling, some = api.Sampling(max_tokens=8, seed=1, ignore_eos=True), prompts(1, 17, prefix=20)
    assert_follows(reference(folder), flat(engine_for(folder).generate(some, sampling)))
    assert_follows(reference(folder, adapter), flat(engine_for(adapter).generate(some, sampling)))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_planner_counts_the_weights_that_transformers_builds(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, num_hidden_layers=2)
    with torch.device("meta"):
        built = sum(p.numel() for p in AutoModelForCausalLM.from_config(config).parameters())
    assert count_parameters(read_spec(config.to_dict())) == built


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_is_left_out_has_the_default_of_transformers(family):
    from transformers import AutoConfig

    full = AutoConfig.for_model(family).to_dict()
    endings = ("_size", "_heads", "num_hidden_layers", "_experts", "_per_tok", "model_type")
    sizes = {key: value for key, value in full.items() if key.endswith(endings)}
    spec, expected = read_spec(sizes), read_spec(full)
    assert vars(spec) | {"notices": ()} == vars(expected) | {"notices": ()}
