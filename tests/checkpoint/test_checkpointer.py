"""The public checkpointer, in loops that know nothing else of Paceline."""

import copy
import errno
import json
import os
import pickle
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from paceline import api
from paceline.checkpoint import chunks, format, storage, writer
from paceline.checkpoint.reader import Checkpoint
from tests.support.loops import Loop, assert_same
from tests.support.ranks import on_ranks


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def loaded(folder, **options):
    loop = Loop(seed=1)
    return loop.checkpointer(folder, **options).load(), loop.state()


def save_steps(folder, last, **options):
    """The state after each step."""
    loop, states = Loop(), {}
    with loop.checkpointer(folder, **options) as checkpoints:
        for step in range(checkpoints.load() + 1, last + 1):
            loop.step(step)
            checkpoints.save(step)
            states[step] = loop.state()
    return states


def test_a_fresh_loop_with_live_gradients_goes_on_exactly(tmp_path):
    states = save_steps(tmp_path, 3)
    fresh = Loop(seed=1)
    fresh.model(torch.ones(2, 7)).sum().backward()
    assert fresh.checkpointer(tmp_path).load() == 3
    assert_same(fresh.state(), states[3])
    assert len(fresh.optimizer.state) == 5  # neither the frozen parameter nor the unused one
    fresh.step(4)
    assert_same(fresh.state(), save_steps(tmp_path / "unbroken", 4)[4])


def test_nothing_saved_is_step_0_and_an_old_step_is_refused(tmp_path):
    assert loaded(tmp_path / "new")[0] == 0
    save_steps(tmp_path, 2)
    with pytest.raises(api.UserError, match="not past step 2"):
        Loop().checkpointer(tmp_path).save(1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.register_buffer("more", torch.ones(1)), "has no model.more"),
        (lambda model: delattr(model, "unused"), "has model.unused, and the model has not"),
        (
            lambda model: setattr(model, "unused", torch.nn.Parameter(torch.ones(9))),
            r"shape \(9,\)",
        ),
    ],
)
def test_a_model_that_differs_is_an_error(tmp_path, change, words):
    save_steps(tmp_path, 1)
    change((loop := Loop()).model)
    with pytest.raises(api.UserError, match=words):
        api.Checkpointer(tmp_path, loop.model).load()
    with pytest.raises(api.UserError, match="has no loader"):
        api.Checkpointer(tmp_path, Loop().model, others={"loader": loop.schedule}).load()


def sharded_steps(world, folder, mesh, last):
    chunks.MAX_CHUNK_BYTES = 64
    loop = Loop(seed=last, mesh=mesh)
    with loop.checkpointer(folder) as checkpoints:
        done = checkpoints.load()
        before = loop.state()
        for step in range(done + 1, last + 1):
            loop.step(step)
        checkpoints.save(last)
    return before, loop.state()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_shards_load_bit_for_bit_on_other_meshes_and_in_pytorchs_tools(tmp_path):
    (_, saved), *_ = on_ranks(4, sharded_steps, tmp_path, (2, 2), 2)
    sizes = [path.stat().st_size for path in tmp_path.glob("step-*/*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 1.2 * min(sizes)  # replicas share the writing
    assert_same(loaded(tmp_path)[1], saved)

    dcp_to_torch_save(tmp_path / "step-00000002", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert_same(whole["model"], saved["model"])
    assert_same(whole["optimizer"]["state"], saved["moments"])
    assert whole["state"]["others"]["schedule"] == saved["schedule"]
    dcp.load(
        theirs := {"model": Loop(seed=5).model.state_dict()},
        checkpoint_id=tmp_path / "step-00000002",
    )
    assert_same(theirs["model"], saved["model"])

    (before, _), *_ = on_ranks(3, sharded_steps, tmp_path, (3,), 3)
    assert_same(before, saved)


def test_with_a_slow_snapshot_and_writer_each_file_holds_its_own_step(tmp_path, monkeypatch):
    def slowly(function):
        return lambda *arguments: (time.sleep(0.05), function(*arguments))[1]

    monkeypatch.setattr(writer.Snapshot, "take", slowly(writer.Snapshot.take))
    monkeypatch.setattr(writer.Writer, "write", slowly(writer.Writer.write))
    plans = []
    monkeypatch.setattr(
        writer, "plan_records", lambda held, real=writer.plan_records: plans.append(1) or real(held)
    )
    states = save_steps(tmp_path, 4, keep=9)
    assert len(plans) == 1
    for step in (4, 3, 2, 1):
        assert_same(loaded(tmp_path), (step, states[step]))
        storage.open_storage(tmp_path).remove(step)


@pytest.mark.parametrize("has_room", [True, False])
def test_the_stall_counts_the_optimisers_wait(tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(writer.Snapshot, "has_room", lambda *_: has_room)
    real = writer.Writer.write
    monkeypatch.setattr(writer.Writer, "write", lambda *each: (time.sleep(1), real(*each))[1])
    (loop := Loop()).step(1)
    before, pending = loop.state(), loop.checkpointer(tmp_path).save(1)
    loop.step(2)
    assert (pending.result().stall_s < 0.5) == has_room and pending.result().write_s > 1
    assert_same(loaded(tmp_path)[1], before)


def test_a_weight_that_is_changed_behind_the_optimisers_back_fails_the_save(tmp_path, monkeypatch):
    real = writer.Snapshot.take
    monkeypatch.setattr(writer.Snapshot, "take", lambda *each: (time.sleep(0.2), real(*each))[1])
    loop = Loop()
    checkpoints, before = loop.checkpointer(tmp_path), copy.deepcopy(loop.model.state_dict())
    checkpoints.save(1)
    loop.model.unused.detach().add_(1)
    with pytest.raises(api.CheckpointError, match=r"model\.unused changed"):
        checkpoints.wait()
    assert names(tmp_path) == []

    loop.model.load_state_dict(before)
    with api.Checkpointer(tmp_path, loop.model) as alone:
        alone.save(1)
        loop.model.unused.detach().add_(1)
    api.Checkpointer(tmp_path, loop.model).load()
    assert_same(dict(loop.model.state_dict()), dict(before))


def fill_the_disk_of_rank_1(world, folder):
    loop, real = Loop(mesh=(2,)), storage.Folder.write

    def write(self, step, *rest):
        real(self, step, *rest)
        if (step, world.rank) == (2, 1):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    storage.Folder.write = write
    checkpoints = loop.checkpointer(folder, keep=1)
    for step in (1, 2):
        loop.step(step)
        checkpoints.save(step)
    with pytest.raises(api.CheckpointError) as raised:
        checkpoints.wait()
    dist.barrier()
    left = names(folder)
    dist.barrier()
    return str(raised.value), left, checkpoints.save(3).result().step


def test_a_write_error_on_one_rank_reaches_all_and_spares_the_last_checkpoint(tmp_path):
    for message, left, next_step in on_ranks(2, fill_the_disk_of_rank_1, tmp_path):
        assert "Rank 1" in message and "No space left" in message and "are whole" in message
        assert (left, next_step) == (["step-00000001"], 3)


def die_at_each_phase(world, root):
    """Each fork saves step 2, and is killed at one more of its calls on the file system."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    states, results = save_steps(root / "unbroken", 2), []
    for phase in range(100):
        save_steps(folder := root / str(phase), 1)
        if (pid := os.fork()) == 0:
            signal.alarm(30)
            (loop := Loop()).step(1)
            checkpoints, calls = loop.checkpointer(folder, keep=1), iter(range(phase))
            for name in ("fsync", "rename", "unlink", "rmdir"):
                real = getattr(os, name)

                def counted(*given, real=real, calls=calls, **named):
                    if next(calls, None) is None:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*given, **named)

                setattr(os, name, counted)
            loop.step(2)
            checkpoints.save(2).result()
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        step, state = loaded(folder)
        assert_same(state, states[step])
        save_steps(folder, 3)
        assert all(name.startswith("step-") for name in names(folder))
        results.append(step)
        if status == 0:
            return results
    raise AssertionError("the save never ended")


def test_a_writer_killed_at_any_phase_leaves_a_whole_checkpoint(tmp_path):
    (steps,) = on_ranks(1, die_at_each_phase, tmp_path, timeout_s=60)
    assert steps == sorted(steps) and steps.count(1) > 5 and steps.count(2) > 5


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    states = save_steps(folder, 2)
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*")}, states


def unpack(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@given(data=st.data(), how=st.sampled_from(["flip", "cut", "delete"]))
def test_any_damage_is_named_and_the_one_before_is_used(
    two_steps, tmp_path_factory, caplog, data, how
):
    files, states = two_steps
    folder = unpack(files, tmp_path_factory.mktemp("damaged"))
    path = data.draw(st.sampled_from(sorted((folder / "step-00000002").iterdir())))
    content = bytearray(path.read_bytes())
    at = data.draw(st.integers(16 * (path.name == "manifest.json"), len(content) - 1))
    content[at] ^= 1 << data.draw(st.integers(0, 7))
    path.unlink() if how == "delete" else path.write_bytes(content[: at if how == "cut" else None])
    caplog.clear()
    assert_same(loaded(folder), (1, states[1]))
    assert "step-00000002 is damaged" in caplog.text and path.name in caplog.text
    assert names(folder) == ["damaged-step-00000002", "step-00000001"]


def test_if_all_are_damaged_the_loop_does_not_start_afresh_unawares(two_steps, tmp_path):
    for path in unpack(two_steps[0], tmp_path).glob("*/*.distcp"):
        path.write_bytes(b"")
    with pytest.raises(api.CheckpointError, match="Every checkpoint"):
        loaded(tmp_path)


def test_a_newer_format_is_refused_and_left_alone(two_steps, tmp_path):
    manifest = unpack(two_steps[0], tmp_path) / "step-00000002/manifest.json"
    manifest.write_text(json.dumps({"format": 2, "anything": "else"}))
    with pytest.raises(api.UserError, match=r"has format 2.*up to format 1"):
        loaded(tmp_path)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)

    def state_dict(self):
        return {"trap": self}


@pytest.mark.parametrize(("file", "step"), [(".metadata", 2), ("state.pt", 1)])
def test_loading_runs_no_code_even_with_valid_checksums(two_steps, tmp_path, file, step):
    folder, trap = unpack(two_steps[0], tmp_path) / "step-00000002", Trap(tmp_path / "ran")
    content = pickle.dumps(trap) if file == ".metadata" else format.dump_state({"x": trap})
    (folder / file).write_bytes(content)
    manifest = format.Manifest.parse((folder / "manifest.json").read_bytes(), "")
    manifest.files[file] = format.checksum([content])
    (folder / "manifest.json").write_bytes(manifest.dump())
    assert loaded(tmp_path)[0] == step and not trap.path.exists()
    with pytest.raises(api.UserError, match="only tensors and plain values"):
        api.Checkpointer(tmp_path, Loop().model, others={"trap": trap}).save(3)


def test_it_keeps_the_last_n_and_every_kth(tmp_path):
    save_steps(tmp_path, 8, keep=2, keep_every=3)
    assert [int(name[5:]) for name in names(tmp_path)] == [3, 6, 7, 8]


def test_the_fast_tier_is_read_first_and_never_trusted(tmp_path, monkeypatch):
    folder, options = tmp_path / "series", {"fast_dir": tmp_path / "fast"}
    states, read, real = save_steps(folder, 3, **options), [], storage.Folder.read
    (copied,) = (tmp_path / "fast").glob("*/*/*")
    monkeypatch.setattr(storage.Folder, "read", lambda *each: read.append(each[2]) or real(*each))
    assert_same(loaded(folder, **options), (3, states[3]))
    assert copied.name not in read
    copied.write_bytes(bytes(2000))
    assert_same(loaded(folder, **options), (3, states[3]))
    assert copied.name in read

    (tmp_path / "file").touch()
    save_steps(folder, 4, fast_dir=tmp_path / "file")
    assert Checkpoint(storage.open_storage(folder), 4).step == loaded(folder)[0] == 4


def test_a_reader_sees_later_saves_and_an_error_does_not_drop_one(tmp_path):
    loop, reader = Loop(), Loop(seed=1)
    evaluator = api.Checkpointer(tmp_path, reader.model)
    with pytest.raises(ZeroDivisionError), loop.checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1).result()
        loop.optimizer.param_groups[0]["lr"] = np.float64(0.25)
        checkpoints.save(2)
        raise ZeroDivisionError
    assert evaluator.load() == 2 and loaded(tmp_path)[1]["group"]["lr"] == 0.25
    with pytest.raises(api.UserError, match="is AdamW"):
        api.Checkpointer(tmp_path, loop.model, torch.optim.SGD(loop.model.parameters())).load()


def save_wrapped(world, folder):
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(Loop().model), backend="eager")
    api.Checkpointer(folder, model).save(1).result()


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    on_ranks(2, save_wrapped, tmp_path)
    api.Checkpointer(tmp_path, (loop := Loop(seed=1)).model).load()
    assert_same(loop.state()["model"], Loop().state()["model"])
