import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import api
from paceline.model.initialize import initialize
from paceline.model.slices import TensorSlice
from paceline.spec.model.params import ParamSpec
from tests.support.examples import document, write_chats
from tests.support.models import edit_config
from tests.support.training import logits, train

NAME = "model.layers.2.mlp.up_proj.weight"


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda **config: shutil.copytree(tiny(**config), tmp_path / "model")


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def refusal(folder, tmp_path):
    with pytest.raises(api.UserError) as caught:
        train(folder, write_chats(tmp_path / "chats.jsonl"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(NAME), f"lack {NAME}"),
        (lambda tensors: tensors.update({"model.extra": torch.ones(1)}), "hold model.extra"),
        (lambda tensors: tensors.update({NAME: torch.ones(3, 64)}), f"{NAME} of"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].char()}), "quantized (torch.int8)"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(copy, tmp_path, change, words):
    folder = copy()
    rewrite(folder, change)
    assert words in refusal(folder, tmp_path)


def test_a_head_that_differs_from_its_tied_embedding_is_refused(copy, tmp_path):
    folder = copy()
    edit_config(folder, tie_word_embeddings=True)
    assert "hold lm_head.weight" in refusal(folder, tmp_path)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_table_may_be_stored_as_the_head(tiny, copy, keep_embedding):
    def move(tensors):
        take = tensors.get if keep_embedding else tensors.pop
        tensors["lm_head.weight"] = take("model.embed_tokens.weight").clone()

    folder = copy(tie_word_embeddings=True)
    rewrite(folder, move)
    assert logits(folder, [document(9)]).equal(
        logits(tiny(tie_word_embeddings=True), [document(9)])
    )


def test_pickled_weights_are_never_opened(copy, tmp_path):
    folder = copy()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "never unpickles" in refusal(folder, tmp_path)


def test_a_cut_or_missing_file_is_named(copy, tmp_path):
    first, second, *_ = sorted(copy(shard_size="100KB").glob("model-*.safetensors"))
    second.write_bytes(second.read_bytes()[:-10])
    assert second.name in refusal(second.parent, tmp_path)
    first.unlink()
    assert first.name in refusal(first.parent, tmp_path)


def test_any_part_of_a_fresh_tensor_is_that_part_of_the_whole():
    def fresh(shard, seed=1):
        values = torch.empty(shard.shape)
        initialize(shard, values, seed, std=0.02)
        return values

    whole = TensorSlice.whole(ParamSpec("a.weight", (3000, 300), "matrix"))
    part = whole.narrow(0, range(850, 1900)).narrow(1, range(7, 99))
    assert fresh(part).equal(fresh(whole)[850:1900, 7:99])
    assert fresh(whole).std().item() == pytest.approx(0.02, rel=0.01)
    assert len(fresh(whole).unique(dim=0)) == 3000
    assert not fresh(whole).equal(fresh(whole, seed=2))
    assert not fresh(whole).equal(fresh(TensorSlice.whole(whole.param._replace(name="b.weight"))))
