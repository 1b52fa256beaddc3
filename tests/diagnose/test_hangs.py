import json
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import on_ranks
from tests.support.recordings import collective, facts, titles, write_dumps

DONE, STUCK = [collective(1)], [collective(1), collective(2, "scheduled")]


@pytest.mark.parametrize("job", ["nvrx_gpu_error_1st", "nvrx_lock_gil_1st"])
def test_the_injected_ranks_and_no_others_are_named(shared, tmp_path, job):
    folder = shared / "recordings/flight_recorder" / job
    truth = json.loads(re.search(r"\[.*]", (folder / "fault_injection.log").read_text())[0])
    for dump in folder.glob("_dump_*"):
        shutil.copy(dump, tmp_path)
    found = facts(tmp_path)
    assert found["culprit_ranks"] == truth and len(found["waiting_ranks"]) == 14
    assert found["stuck_collective"]["operation"] == "all_to_all"
    for rank in {*range(16)} - {*truth}:  # nor does one lost dump put blame on anybody else
        assert (
            facts(*(x for x in tmp_path.iterdir() if x.name != f"_dump_{rank}"))["culprit_ranks"]
            == truth
        )


@pytest.mark.parametrize(
    ("entries", "culprits", "title"),
    [
        ([STUCK, STUCK, DONE, STUCK], [2], "Rank 2 never called"),
        ([STUCK, None, STUCK, STUCK], [1], "Rank 1 left no dump"),
        ([STUCK] * 3 + [[*DONE, collective(2, "scheduled", size=9)]], [3], "Rank 3 called another"),
        (
            [[collective(2, "started")]] * 2 + [STUCK],
            [2],
            "Rank 2 called the stuck collective, but",
        ),
        ([STUCK] * 4, [], "The job is stuck, and these dumps single out no rank"),
        ([STUCK, None, None, None], [], "The job is stuck, and these dumps single out no rank"),
        ([DONE] * 4, [], "No collective is unfinished"),
        # One that fails in mid-collective can leave some done with it and others not.
        (
            [STUCK, [*DONE, collective(2), collective(3, "scheduled")], [*DONE, collective(2)]],
            [2],
            "Rank 2 never",
        ),
    ],
)
def test_each_kind_of_hang(tmp_path, entries, culprits, title):
    found = facts(write_dumps(tmp_path, entries))
    assert found["culprit_ranks"] == culprits and titles(found)[0].startswith(title)
    assert found["missing_ranks"] == [rank for rank, each in enumerate(entries) if each is None]


def test_a_rank_that_only_waits_for_another_is_not_blamed(tmp_path):
    inner = [collective(1, group="1"), collective(2, "scheduled", group="1")]
    groups = {"0": [0, 1, 2, 3], "1": [2, 3]}
    found = facts(write_dumps(tmp_path, [STUCK, STUCK, DONE + inner, DONE + inner[:1]], groups))
    assert (found["culprit_ranks"], found["waiting_ranks"]) == ([3], [0, 1, 2])


def test_the_fewer_side_of_a_deadlock_is_blamed(tmp_path):
    other, groups = [*DONE, collective(1, "scheduled", group="1")], dict.fromkeys("01", (0, 1, 2))
    found = facts(write_dumps(tmp_path, [STUCK, other, STUCK], groups))
    assert found["culprit_ranks"] == [1] and "another order" in titles(found)[0]


def _skip_a_collective(world, folder):
    group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(4), group=group)
    work = None if world.rank == 1 else dist.all_reduce(torch.ones(4), group=group, async_op=True)
    (folder / f"dump_{world.rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    work.wait() if work else dist.all_reduce(torch.ones(4), group=group)


def test_real_gloo_dumps_in_either_format(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    on_ranks(3, _skip_a_collective, tmp_path)
    found = facts(tmp_path)
    assert (
        found["culprit_ranks"] == [1] and "_skip_a_collective" in found["findings"][0]["evidence"]
    )
    for path in tmp_path.iterdir():
        path.write_text(json.dumps(pickle.loads(path.read_bytes())))
    assert facts(tmp_path)["culprit_ranks"] == [1]


def _message(name, state):
    return collective(0, state, name=f"nccl:{name}") | {"is_p2p": True}


def test_a_finished_batch_of_sends_is_not_stuck_and_nodes_may_have_their_own_folders(tmp_path):
    batch = [_message("send 0->1", "scheduled"), _message("coalesced", "completed")]
    write_dumps(tmp_path, [batch + each for each in (STUCK, STUCK, DONE, STUCK)])
    for rank in range(4):
        (folder := tmp_path / f"node-{rank // 2}").mkdir(exist_ok=True)
        (tmp_path / f"nccl_trace_rank_{rank}").rename(folder / f"rank{rank}_trace.pkl")
    assert [each["culprit_ranks"] for each in facts(tmp_path)["recordings"]] == [[2]]


def test_a_rank_that_alone_has_not_finished_is_blamed(tmp_path):
    ahead = [*DONE, collective(2), collective(3, "scheduled")]
    assert facts(write_dumps(tmp_path, [ahead, ahead, STUCK]))["culprit_ranks"] == [2]
    status = {"7": {"last_enqueued_collective": "2", "last_completed_collective": "2"}}
    for path in write_dumps(tmp_path, [[], [], [STUCK[1] | {"pg_id": 7}]]).iterdir():
        path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()) | {"pg_status": status}))
    assert facts(tmp_path)["culprit_ranks"] == [2]


def test_two_ranks_that_both_receive_first(tmp_path):
    entries = [[_message(name, "started")] for name in ("recv 0<-1", "recv 1<-0")]
    assert facts(write_dumps(tmp_path, entries))["culprit_ranks"] == [0, 1]
