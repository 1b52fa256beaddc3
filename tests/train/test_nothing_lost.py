"""A result, a checkpoint place and a disk are checked before any work could be lost."""

import shutil
from types import SimpleNamespace

import pytest

from paceline import api
from paceline.cli.main import main
from paceline.spec.run.folder import RunFolder
from tests.support.examples import write_chats
from tests.support.stopping import train_until, weights
from tests.support.training import settings, train

STEPS = {"training__steps": 4, "training__batch_size": 2}


@pytest.fixture
def data(tmp_path):
    return write_chats(tmp_path / "chats.jsonl")


@pytest.mark.parametrize("every", [2, 4])
def test_a_result_is_not_replaced_by_a_run_that_cannot_continue_it(tiny, data, tmp_path, every):
    values = STEPS | {"checkpoint__every": every}
    run = train(tiny(), data, tmp_path / "run", **values)
    before = weights(run), run.settings_file.read_text(), run.metrics()
    largest = max(run.path.glob("checkpoints/*4/**/*"), key=lambda each: each.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    longer = settings(tiny(), data, run.path, **values | {"training__steps": 6})
    for _ in range(2):  # the first sets the damaged checkpoint aside
        with pytest.raises(api.UserError, match="finished at step 4, and has no checkpoint"):
            api.train(longer, accept_changes=True)
    assert (weights(run), run.settings_file.read_text(), run.metrics()) == before
    assert run.is_finished and train(run.path, data, tmp_path / "further", **STEPS).is_finished


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_checkpoint_place_has_one_run_which_may_move_or_be_lost(tiny, data, tmp_path, scheme):
    values = STEPS | {"checkpoint__dir": f"{scheme}{tmp_path}/store"}
    train_until(2, settings(tiny(), data, tmp_path / "first", **values))
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    for name in ("second", "copy"):
        with pytest.raises(api.UserError, match=r"checkpoints of the run in .*first"):
            train(tiny(), data, tmp_path / name, **values)
    assert not (tmp_path / "second").exists()
    (tmp_path / "first").rename(tmp_path / "moved")
    train_until(3, settings(tiny(), data, tmp_path / "moved", **values))
    shutil.rmtree(tmp_path / "moved")
    assert [x["step"] for x in train(tiny(), data, tmp_path / "anew", **values).metrics()] == [4]


def test_a_place_is_taken_before_it_has_a_checkpoint(tiny, data, tmp_path, monkeypatch):
    values = STEPS | {"checkpoint__dir": str(tmp_path / "store"), "checkpoint__every": 0}
    train(tiny(), data, tmp_path / "first", **values)
    shutil.rmtree(tmp_path / "first")
    monkeypatch.setattr("paceline.checkpoint.owner.host_name", lambda: "elsewhere")
    second = settings(tiny(), data, tmp_path / "second", **values)
    with pytest.raises(api.UserError, match="--accept-changes goes on with it here"):
        api.train(second)
    assert api.train(second, accept_changes=True).steps == 4


def test_another_runs_own_folder_is_no_place_for_checkpoints(tiny, data, tmp_path):
    first = train(tiny(), data, tmp_path / "first", **STEPS)
    with pytest.raises(api.UserError, match="checkpoints of the run in"):
        train(
            tiny(), data, tmp_path / "b", checkpoint__dir=str(first.path / "checkpoints"), **STEPS
        )


def test_a_full_fine_tune_notices_that_its_first_model_has_changed(tiny, data, tmp_path):
    stage = train(tiny(), data, tmp_path / "stage", **STEPS).path
    train(stage, data, tmp_path / "run", **STEPS)
    shutil.rmtree(stage)
    train(tiny(), data, stage, training__seed=1, **STEPS)
    with pytest.raises(api.UserError, match=r"the weights of .* are not as they were"):
        train(stage, data, tmp_path / "run", **STEPS)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_disk_that_is_too_small_is_refused_with_the_size(tiny, data, tmp_path, monkeypatch, rank):
    values = STEPS | {"checkpoint__every": 1, "checkpoint__keep": 2, "lora__rank": rank}
    run = train(tiny(), data, tmp_path / "whole", **values)

    def size(folder):
        return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())

    checkpoint = size(run.path / "checkpoints") // 2
    peak = 3 * checkpoint + size(run.model_dir)
    for free, fits in ((int(0.95 * peak), False), (peak + (1 << 20), True)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        if fits:
            assert train(tiny(), data, tmp_path / "run", **values).is_finished
            continue
        with pytest.raises(api.UserError, match=r"needs [\d.]+ MB .* up to 3 checkpoints"):
            train(tiny(), data, tmp_path / "run", **values)
        assert not RunFolder(tmp_path / "run").metrics()


def test_an_adapter_as_the_model_goes_on_where_its_merged_model_does(tiny, data, tmp_path):
    run = train(tiny(), data, tmp_path / "run", lora__rank=2, optimizer__lr=0.01, **STEPS)
    assert main(["export", "--merge", str(run.path), f"--out={tmp_path}/whole"]) == 0
    sources = run.path, tmp_path / "whole"
    first, second = (train(x, data, tmp_path / f"{x.name}-next").metrics()[0] for x in sources)
    assert first["loss"] == pytest.approx(second["loss"], rel=1e-5) != run.metrics()[0]["loss"]


def test_a_result_is_not_replaced_by_going_on_from_another_runs_checkpoint(tiny, data, tmp_path):
    store = {"checkpoint__dir": str(tmp_path / "store")}
    shutil.rmtree(train(tiny(), data, tmp_path / "lost", **STEPS | store).path)
    run = train(tiny(), data, tmp_path / "run", optimizer__lr=0.01, **STEPS)
    longer = settings(tiny(), data, run.path, **STEPS | store | {"training__steps": 8})
    with pytest.raises(api.UserError, match="The result was not changed"):
        api.train(longer, accept_changes=True)


def test_a_dry_run_refuses_the_places_that_the_run_would(tiny, data, tmp_path):
    store = {"checkpoint__dir": str(tmp_path / "store")}
    train(tiny(), data, tmp_path / "first", **STEPS | store)
    cases = {"is not empty": (tmp_path, {}), "checkpoints of the run in": (tmp_path / "b", store)}
    cases["is not a checkpoint"] = (tmp_path / "b", {"checkpoint__fork_from": str(tmp_path / "c")})
    for words, (out, values) in cases.items():
        with pytest.raises(api.UserError, match=words):
            api.preview(settings(tiny(), data, out, **values))
