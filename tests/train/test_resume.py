"""The same command again, against the run that was never broken."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from paceline import api
from paceline.cli.main import main
from paceline.data.loading.loader import DataLoader
from paceline.model.decoder import Decoder
from paceline.spec.run.folder import RunFolder
from paceline.spec.run.lock import claim
from tests.support import oracle
from tests.support.examples import write_chats
from tests.support.ranks import on_ranks
from tests.support.stopping import before_step, log, train_until, weights
from tests.support.training import settings

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def job(tiny, tmp_path):
    """`job(**values)` gives the settings of a run of three epochs, each of four steps."""
    chats = write_chats(tmp_path / "chats.jsonl")
    usual = {"training__epochs": 3, "training__batch_size": 3, "optimizer__warmup_steps": 4}

    def make(out="run", model=None, **values):
        return settings(model or tiny(), chats, tmp_path / out, **usual | values)

    return make


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


def unbroken(job, **values):
    return RunFolder(api.train(job("unbroken", **values)).run_dir)


def tensors(checkpoint):
    """As PyTorch's own tool reads them."""
    dcp_to_torch_save(checkpoint, path := checkpoint.parents[1] / "whole.pt")
    whole = torch.load(path)
    moments = whole["optimizer"]["state"]
    return whole["model"] | {f"{n}.{k}": v for n in moments for k, v in moments[n].items()}


@pytest.mark.parametrize("values", [{}, {"lora__rank": 2, "data__holdout": 0.1}])
def test_stops_in_an_epoch_and_at_its_end_change_no_bit(job, run, values):
    whole = unbroken(job, **values)
    for step in (2, 6, 8):
        train_until(step, job(**values))
    result = api.train(job(**values))
    assert log(run) == log(whole) and weights(run) == weights(whole)
    assert [event["step"] for event in run.events("resumed")] == [2, 6, 8]
    assert (result.resumes, result.lost_steps) == (3, 0) and 0 < result.goodput < 1
    assert len(run.events("evaluated")) == len(whole.events("evaluated"))
    stored = tensors(sorted(run.path.glob("checkpoints/*"))[-1])
    assert all(".lora_" in name for name in stored) == bool(values)


def test_a_crash_takes_the_lost_steps_again_and_logs_each_once(job, run):
    values = {"checkpoint__every": 3, "checkpoint__snapshot": False, "output__tensorboard": True}
    with before_step(9, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        api.train(job(**values))
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert api.train(job(**values)).lost_steps == 2
    assert log(run) == log(whole := unbroken(job)) and weights(run) == weights(whole)
    saves = run.events("checkpoint_saved")
    assert [each["step"] for each in saves] == [3, 6, 9, 12] and all(e["stall_s"] for e in saves)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scalars = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [each.step for each in scalars] == [*range(1, 13)]


def stop_at(world, step, run_settings):
    train_until(step, run_settings, is_victim=world.rank == world.size - 1)


def finish(world, run_settings):
    return api.train(run_settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "layouts"),
    [
        ({"tie_word_embeddings": True}, {4: "dp=4", 2: "fsdp=2", 3: "fsdp=3", -4: "tp=2,pp=2"}),
        ({"family": "mixtral"}, {4: "dp=2,fsdp=2,ep=2", -4: "tp=4", 2: "cp=2"}),
    ],
)
def test_each_resume_on_another_layout_has_the_same_samples_and_moments(
    job, run, tiny, config, layouts
):
    values = {"model": tiny(**config), "training__batch_size": 12, "training__epochs": 6}
    whole = unbroken(job, checkpoint__keep_every=1, **values)
    for step, (size, layout) in enumerate(layouts.items(), 1):
        on_ranks(abs(size), stop_at, step, job(parallel__layout=layout, **values))
        name = f"checkpoints/step-{step:08d}"
        oracle.assert_equal(tensors(run.path / name), tensors(whole.path / name), 1e-4)
    api.train(job(**values))
    assert log(run, "step", "tokens", "lr") == log(whole, "step", "tokens", "lr")
    for name in ("loss", "grad_norm"):
        assert sum(log(run, name), ()) == pytest.approx(sum(log(whole, name), ()), rel=1e-5)
    assert [each["devices"] for each in run.events("replanned")] == [*map(abs, layouts), 1][1:]


def test_the_plan_is_kept_on_the_same_devices_and_not_forced_on_others(job, run):
    chosen = {"parallel__layout": "pp=2", "training__micro_batch_tokens": 17}
    on_ranks(2, stop_at, 1, job(**chosen))
    on_ranks(2, stop_at, 2, job())
    assert (run.plan()["layout"], run.plan()["micro_batch_tokens"]) == ("pp=2", 17)
    assert not run.events("replanned")
    assert api.train(api.load_settings(run.settings_file, {"parallel.devices": 1})).resumes == 2


def test_a_change_to_the_maths_is_named_and_needs_consent(job, run, tmp_path):
    train_until(3, job())
    before = {path: path.read_bytes() for path in run.path.glob("*.*l")}
    for values, words in [
        (
            {"optimizer__lr": 0.5, "training__seed": 1},
            r"optimizer\.lr was 0.0002 and is 0.5; .*seed",
        ),
        ({"training__batch_size": 2}, "training.batch_size was 3 and is 2"),
        ({"data__train": str(write_chats(tmp_path / "more.jsonl", 13))}, r"data\.train was"),
    ]:
        with pytest.raises(api.UserError, match=f"{words}.*--accept-changes"):
            api.train(job(**values))
    with pytest.raises(api.UserError, match=r"has lora\.rank = 0"):
        api.train(job(lora__rank=2), accept_changes=True)
    text = (chats := tmp_path / "chats.jsonl").read_text()
    chats.write_text(text.replace("Say 7", "Say 8"))
    with pytest.raises(api.UserError, match="the data, or its tokenizer or template"):
        api.train(job())
    assert before == {path: path.read_bytes() for path in before}

    (tmp_path / "moved.jsonl").write_text(text)
    harmless = {"data__train": str(tmp_path / "moved.jsonl"), "checkpoint__every": 1}
    assert api.train(job(training__micro_batch_tokens=9, **harmless)).steps == 12


def test_with_another_batch_size_it_goes_on_with_the_examples_that_were_next(job, monkeypatch):
    seen, real = [], DataLoader.step
    monkeypatch.setattr(
        DataLoader,
        "step",
        lambda data, n: seen.extend(data.sampler.order.examples(n)) or real(data, n),
    )
    unbroken(job)
    expected, seen[:] = seen[:], []
    train_until(3, job())
    train_until(5, job(training__batch_size=5), accept_changes=True)
    assert api.train(job(training__batch_size=5)).steps == 9
    assert seen == expected


def test_a_finished_run_is_left_alone_unless_it_is_made_longer(job, run):
    first = api.train(job())
    model, events = weights(run), run.events()
    assert api.train(job()) == first and run.events() == events
    with pytest.raises(api.UserError, match=r"training\.epochs was 3\.0 and is 4\.0"):
        api.train(job(training__epochs=4))
    assert api.train(job(training__epochs=4), accept_changes=True).steps == 16
    assert weights(run) != model and run.events("resumed")[0]["step"] == 12


@pytest.mark.parametrize(("damaged", "resumed"), [([6], 4), ([6, 4], 0)])
def test_a_run_passes_over_damaged_checkpoints(job, run, caplog, damaged, resumed):
    train_until(6, job(checkpoint__every=2))
    for step in damaged:
        path = run.path / f"checkpoints/step-{step:08d}/__0_0.distcp"
        path.write_bytes(path.read_bytes()[:-5000] + bytes(5000))
    api.train(job(checkpoint__every=2))
    assert [each["step"] for each in run.events("checkpoint_damaged")] == damaged
    assert run.events("resumed")[0]["step"] == resumed and "00006 is damaged" in caplog.text
    assert weights(run) == weights(unbroken(job))


def test_checkpoints_kept_elsewhere_outlive_the_run_folder(job, run, tmp_path):
    elsewhere = {
        "checkpoint__dir": str(tmp_path / "safe"),
        "checkpoint__fast_dir": str(tmp_path / "ram"),
    }
    train_until(5, job(**elsewhere))
    assert any((tmp_path / "ram").iterdir())
    with pytest.raises(api.UserError, match=r"checkpoints are in .*safe"):
        api.train(job())
    for resumed in (5, 12):
        shutil.rmtree(run.path)
        assert api.train(job(**elsewhere)).steps == 12
        assert run.events("resumed")[0]["step"] == resumed
    assert weights(run) == weights(unbroken(job)) and not any((tmp_path / "ram").iterdir())


def test_a_second_job_is_refused_and_a_users_own_run_file_is_no_run(job, run, tmp_path):
    def second():
        with pytest.raises(api.UserError, match="in use by another job"):
            api.train(job(optimizer__lr=0.5))

    with before_step(2, second):
        api.train(job())
    with claim(run, "one job") as first, claim(run, "one job") as later:
        assert first and not later
    (tmp_path / "run.toml").write_text("# mine")
    with pytest.raises(api.UserError, match="is not empty"):
        api.train(job("."))


def test_the_automatic_interval_saves_by_the_clock(job, run, monkeypatch):
    api.train(job("short"))
    assert len(RunFolder(run.path.with_name("short")).events("checkpoint_saved")) == 1
    monkeypatch.setattr("paceline.planner.save_interval._MOST_S_BETWEEN_FAULTS", 1e-3)
    api.train(job(training__epochs=5))
    saves = run.events("checkpoint_saved")
    assert len(saves) > 1 and all(each["next_in_s"] > each["write_s"] for each in saves)


def limit_memory(monkeypatch, tokens):
    """A real failed allocation, in any micro-batch that is larger."""
    real = Decoder.forward

    def forward(decoder, ids, context):
        torch.empty(1 << 60 if len(ids) > tokens else 0, dtype=torch.uint8)
        return real(decoder, ids, context)

    monkeypatch.setattr(Decoder, "forward", forward)


def test_out_of_memory_retries_with_smaller_micro_batches(job, run, monkeypatch, caplog):
    whole = unbroken(job, training__batch_size=12)
    with before_step(2, lambda: limit_memory(monkeypatch, 100)):
        result = api.train(job(training__batch_size=12))
    assert sum(log(run, "loss"), ()) == pytest.approx(sum(log(whole, "loss"), ()), rel=1e-5)
    assert 50 < run.plan()["micro_batch_tokens"] <= 100 and result.lost_steps == 0
    assert "ran out of memory at step 2. It held, in GiB: weights" in caplog.text
    held = run.events("out_of_memory")[0]["held_gib"]
    parameters = sum(
        each.numel() for each in load_file(run.model_dir / "model.safetensors").values()
    )
    assert held["optimizer"] * 2**30 == 8 * parameters

    limit_memory(monkeypatch, 5)
    with pytest.raises(api.RunError, match="cannot be made smaller"):
        api.train(job("hopeless"))


def test_export_gives_what_a_run_that_ended_there_would(job, run, tmp_path, capsys):
    api.train(job(checkpoint__keep_every=5))
    assert main(["export", str(run.path), "--out", str(tmp_path / "last"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 12
    files = {path.name: path.read_bytes() for path in run.model_dir.iterdir()}
    assert files == {path.name: path.read_bytes() for path in (tmp_path / "last").iterdir()}

    api.export(checkpoint := run.path / "checkpoints/step-00000005", tmp_path / "5")
    stored = {name: each for name, each in tensors(checkpoint).items() if "exp_avg" not in name}
    oracle.assert_equal(oracle.load(tmp_path / "5").state_dict(), stored, 0)

    (run.path / "checkpoints/step-00000012/index.json").write_text("[]")
    assert api.export(run.path, tmp_path / "older", dtype="bf16").step == 10
    for source, out, words in [
        (run.path, "last", "is not empty"),
        (run.path / "checkpoints/step-00000012", "new", "is damaged"),
        (tmp_path / "missing", "new", "is not a checkpoint"),
    ]:
        assert main(["export", str(source), "--out", str(tmp_path / out)]) == 2
        assert words in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_an_adapters_checkpoint_exports_alone_or_merged(job, run, tiny, tmp_path):
    api.train(job(lora__rank=2))
    merged = unbroken(job, lora__rank=2, lora__merge=True)
    for name, merge, expected in (("adapter", False, run), ("merged", True, merged)):
        (path,) = api.export(run.path, tmp_path / name, merge=merge).model_dir.glob("*.safetensors")
        assert path.read_bytes() == weights(expected)
    with pytest.raises(api.UserError, match="not those that the adapter was trained on"):
        api.export(run.path, tmp_path / "wrong", merge=True, model=str(merged.model_dir))


def test_a_checkpoint_of_a_transformers_loop_exports_with_its_model_named(tiny, tmp_path):
    model = oracle.load(tiny())
    model.lm_head.weight.detach().mul_(2)
    api.Checkpointer(tmp_path / "own", model).save(1).result()
    with pytest.raises(api.UserError, match="--model"):
        api.export(tmp_path / "own", tmp_path / "out")
    api.export(tmp_path / "own", tmp_path / "out", model=str(tiny()))
    oracle.assert_equal(oracle.load(tmp_path / "out").state_dict(), model.state_dict(), 0)


def test_a_checkpoint_of_format_1_exports_and_resumes(tmp_path):
    """Two ranks saved step 2 of 4, and the losses are their unbroken run's. Never remake it."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "fixture")
    expected = json.loads((folder / "expected.json").read_text())
    model = api.export(folder / "checkpoints", tmp_path / "model").model_dir
    total = sum(each.double().abs().sum() for each in oracle.load(model).parameters())
    assert total.item() == pytest.approx(expected["sum_of_absolute_weights"], rel=1e-12)

    values = {"model__from_scratch": True, "training__steps": 4, "training__batch_size": 3}
    values["checkpoint__dir"] = str(folder / "checkpoints")
    resumed = settings(model, write_chats(tmp_path / "chats.jsonl"), tmp_path / "run", **values)
    api.train(resumed, accept_changes=True)
    run = RunFolder(tmp_path / "run")
    assert [each.split()[0] for each in run.events("changes_accepted")[0]["changes"]] == [
        "model.name"
    ]
    assert sum(log(run, "loss"), ()) == pytest.approx(expected["losses"][2:], rel=1e-5)


def test_no_model_is_replaced_but_the_runs_own_from_its_checkpoint(job, run, tmp_path):
    api.train(job())
    (run.model_dir / "README.md").write_text("mine")
    model, copied = weights(run), RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    api.train(api.load_settings(copied.settings_file, {"training.steps": 13}), accept_changes=True)
    assert weights(copied) != model and (copied.model_dir / "README.md").read_text() == "mine"

    best = (run.path / "checkpoints/step-00000012").rename(tmp_path / "best")
    assert api.export(best, tmp_path / "exported").step == 12
    for values, words in [
        ({"optimizer__lr": 0.5}, "has no checkpoint to go on from"),
        ({"model": run.model_dir}, "would replace"),
        ({"checkpoint__dir": str(run.model_dir / "saved")}, "would replace"),
    ]:
        with pytest.raises(api.UserError, match=words):
            api.train(job(**values), accept_changes=True)
    (run.path / "metrics.jsonl").unlink()
    assert api.train(job()).steps == 12 and weights(run) == model
