"""Rehearse a step of a small model for a GPU."""

import json

from paceline import api
from paceline.planner.catalogue.clusters import load_cluster
from tests.support.families import ROWS, VARIED
from tests.support.models import SHAPE

H100 = load_cluster("1xh100").device

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 80}
CONFIGS = {
    "dense": {"model_type": "qwen3", "tie_word_embeddings": True, "attention_bias": True},
    "windowed": {"model_type": "mistral", "sliding_window": 7},
    "experts": {"model_type": "qwen3_moe", **_EXPERTS},
}
_WIDTHS = {"num_hidden_layers": 4, "moe_intermediate_size": 32}  # float8 needs multiples of 16
CONFIGS |= {x: {"model_type": ROWS[x][0], **ROWS[x][1], **_WIDTHS} for x in VARIED}


def write_config(folder, model="dense", **changes):
    """A model without weights or a tokenizer."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(SHAPE | sizes | CONFIGS[model] | changes))
    return folder


def settings_for(model, cluster="1xh100", **values):
    """Keywords are settings with `__` for the dot."""
    given = {"model.name": str(model), "parallel.cluster": cluster, "data.seq_len": 40}
    return api.load_settings(None, given | {k.replace("__", "."): v for k, v in values.items()})


def launches_of(profile, name):
    return sum(each.launches for each in profile.operators if each.name == name)
