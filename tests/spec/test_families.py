import re

import pytest

from paceline.spec.errors import UserError
from paceline.spec.families import read_spec
from paceline.spec.model.source import locate_model
from tests.support.families import ROWS
from tests.support.models import SHAPE, edit_config, save_description


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": 7}, "model_type must name the kind of model"),
        ({"rope_scaling": {"type": "linear"}}, "needs factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor above 0"),
        ({"rms_norm_eps": None}, "rms_norm_eps must be"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "never runs"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": ...}, "hidden_size must be"),
    ],
)
def test_what_the_decoder_cannot_do_is_refused_by_name(tmp_path, change, words):
    edit_config(save_description(tmp_path), **change)
    with pytest.raises(UserError, match=re.escape(words)):
        locate_model(str(tmp_path), weights=False)


def test_dropout_and_unread_keys_get_a_notice():
    assert not read_spec(SHAPE | {"model_type": "llama", "attention_dropout": 0.0}).notices
    dropout, unread = read_spec(
        SHAPE | {"model_type": "llama", "attention_dropout": 0.1, "x": 1}
    ).notices
    assert "attention_dropout = 0.1" in dropout and unread.endswith(": x.")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "RoPE scaling 'spiral'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 9}, "sliding_window = 9"),
    ],
)
def test_a_key_that_changes_the_maths_sends_it_to_transformers_modules(change, words):
    spec = read_spec(SHAPE | {"model_type": "llama"} | change)
    assert spec.implementation == "transformers" and words in spec.notices[0]


def test_kimi_k2_is_read_as_deepseek_v3():
    family, changes = ROWS["deepseek-v3"]
    kimi, deepseek = (read_spec(SHAPE | changes | {"model_type": x}) for x in ("kimi_k2", family))
    assert kimi == deepseek and kimi.is_native
