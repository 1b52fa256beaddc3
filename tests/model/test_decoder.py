import json
import shutil

import numpy as np
import pytest
import torch

from paceline.data.loading.example import Example
from paceline.model.forward_batch import rotation_for
from paceline.spec.model.source import locate_model
from tests.support import oracle
from tests.support.examples import document, unequal_documents
from tests.support.models import edit_config
from tests.support.training import ALONE, Rank, Setup, logits

TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
MODELS = {
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama, sharded files": ("llama", {"shard_size": "100KB", "dtype": torch.bfloat16}),
    "llama, padding token": ("llama", {"pad_token_id": int(document(64).tokens[3])}),
    "qwen3 moe, some dense layers": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        }
        | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3 | TRAINED | {"rope_theta": 5e5}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "yarn rope": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | TRAINED}),
    "longrope": ("llama", {"rope_parameters": {"rope_type": "longrope"} | LONG | TRAINED}),
    "dynamic rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 48},
    ),
}


@pytest.mark.parametrize(("family", "config"), MODELS.values(), ids=MODELS)
def test_logits_and_gradients_equal_transformers(tiny, family, config):
    folder, examples = tiny(family, **config), [document(64), *unequal_documents()]
    reference = oracle.load(folder)
    assert oracle.error(logits(folder, examples), oracle.logits(reference, examples)) < 1e-5

    loss, norm, gradients = Rank(ALONE, Setup(folder)).gradients(examples)
    expected_loss, expected = oracle.gradients(reference, examples)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-5)
    oracle.assert_equal(gradients, expected)


def test_smollm2_logits_equal_transformers(smollm):
    folder = smollm(weights=True).folder
    tokens = np.random.default_rng(0).integers(0, 49152, 96)
    examples = [Example(tokens, tokens, [70, 26])]
    with torch.no_grad():
        expected = oracle.logits(oracle.load(folder), examples)
    assert oracle.error(logits(folder, examples), expected) < 1e-5


@pytest.mark.parametrize("window", [None, 4])
def test_packed_documents_do_not_see_each_other(tiny, window):
    folder, others = tiny("mistral", sliding_window=window), [document(3), document(8)]
    one, two = (logits(folder, [document(5, seed=seed), *others]) for seed in (1, 2))
    assert not one[:5].allclose(two[:5])
    assert one[5:].equal(two[5:])
    assert oracle.error(one[5:], torch.cat([logits(folder, [each]) for each in others])) < 1e-6


def test_both_spellings_of_rope_give_the_same_logits(tiny, tmp_path):
    newer = tiny("llama", rope_parameters=LLAMA3 | TRAINED | {"rope_theta": 5e5})
    assert "rope_theta" not in json.loads((newer / "config.json").read_text())
    older = shutil.copytree(newer, tmp_path / "older")
    edit_config(older, rope_parameters=..., rope_theta=5e5, rope_scaling=LLAMA3 | TRAINED)
    examples = [document(64)]
    assert logits(older, examples).equal(logits(newer, examples))
    assert oracle.error(logits(tiny(), examples), logits(newer, examples)) > 1e-2


def test_rotary_angles_keep_their_precision_at_long_positions(tiny):
    rope = locate_model(str(tiny()), weights=False).spec.ropes["full_attention"]
    rotation = rotation_for(rope, [32768], ALONE.device)
    exact = 32767 * 10000.0 ** -(torch.arange(0, 16, 2, dtype=torch.float64) / 16)
    assert (rotation.cos[-1] - exact.cos()).abs().max() < 1e-2
    assert (rotation.sin[-1] - exact.sin()).abs().max() < 1e-2


def test_bf16_follows_fp32_past_position_256(tiny):
    folder, examples = tiny(), [document(600)]
    rounded, exact = logits(folder, examples, torch.bfloat16), logits(folder, examples)
    assert 1e-4 < oracle.error(rounded[256:], exact[256:]) < 0.03


def test_bf16_gradients_follow_fp32(tiny):
    examples = unequal_documents()
    *_, rounded = Rank(ALONE, Setup(tiny("qwen3"), dtype=torch.bfloat16)).gradients(examples)
    _, exact = oracle.gradients(oracle.load(tiny("qwen3")), examples)
    oracle.assert_equal(rounded, exact, tolerance=0.08)
