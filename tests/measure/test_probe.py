import itertools
import json
import subprocess
import sys

import pytest

from paceline import api
from paceline.measure import checkup, rates
from paceline.planner import catalogue
from paceline.planner.catalogue.clusters import load_cluster
from paceline.planner.cost.network import Network
from paceline.runtime.heartbeat import Heartbeat
from paceline.spec.run.result import result_of
from tests.support.planning import asking
from tests.support.training import ALONE, train


@pytest.mark.parametrize(
    "name", ["allgather", "allreduce", "alltoall", "broadcast", "reduce", "reducescatter"]
)
def test_each_nccl_test_in_a_node_gives_its_link(shared, name):
    log = shared / f"recordings/nccl/superbench_8xa100/nccl_{name}.log"
    cluster = api.probe(cluster="8xa100", recordings=[log])
    assert cluster.node_link.measured and 220 < cluster.node_link.gb_per_s < 240
    assert cluster.network == load_cluster("a100").network


@pytest.mark.parametrize(
    ("log", "cluster", "size", "seconds"),
    [
        ("superbench_8xa100/nccl_allreduce.log", "8xa100", 1 << 32, 32070e-6),
        ("aws_2xp5_h100/all_reduce_excerpt.log", "16xh100", 1 << 31, 9197.5e-6),
    ],
)
def test_the_calibrated_network_gives_the_logs_time_back(shared, log, cluster, size, seconds):
    found = api.probe(cluster=cluster, recordings=[shared / "recordings/nccl" / log])
    predicted = Network(found, catalogue.fitted().time).all_reduce(size, found.devices, 1)
    assert predicted == pytest.approx(seconds, rel=0.03)


def test_other_text_is_refused(tmp_path):
    (tmp_path / "notes.log").write_text("step 1 loss 2.30 3.14\n")
    with pytest.raises(api.UserError, match=r"notes\.log is neither"):
        api.probe(cluster="h100", recordings=[tmp_path / "notes.log"])
    with pytest.raises(api.UserError, match=r"plan\.json cannot be read"):
        api.probe(recordings=[tmp_path])


def test_a_run_records_its_plan_and_calibrates_the_next(tiny, tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be. " * 99)
    folder = train(tiny(), tmp_path / "text.txt", tmp_path / "run", data__seq_len=64)
    result, plan = result_of(folder), folder.plan()
    assert (plan["format"], plan["layout"], plan["micro_batch_tokens"]) == (1, "dp=1", 512)
    assert result.predicted_step_time_s == plan["step_time_s"] != result.step_time_s

    (tmp_path / "here.toml").write_text(api.probe(recordings=[folder.path]).to_toml())
    again = api.load_settings(
        folder.settings_file, {"parallel.cluster": str(tmp_path / "here.toml")}
    )
    (calibrated,) = api.plan(again).plans
    assert calibrated.step_time_s == pytest.approx(result.step_time_s, rel=1e-3)
    assert calibrated.peak_memory_gib == pytest.approx(result.peak_memory_gib, rel=1e-3)


def test_traced_steps_and_a_jobs_first_do_not_calibrate(tiny, tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be. " * 99)
    values = {"data__seq_len": 64, "training__steps": 6, "training__batch_size": 1}
    folder = train(tiny(), tmp_path / "text.txt", tmp_path / "run", **values)
    steps, plan = folder.metrics(), folder.plan()
    folder.rewind(0)
    for step, slower, fuller in zip(steps, [9, 2, 9, 9, 9, 2], [3, 3, 3, 7, 7, 7], strict=True):
        seconds, gib = slower * step["tokens"] / plan["tokens_per_s"], plan["peak_memory_gib"]
        folder.record_metrics(step | {"step_time_s": seconds, "peak_memory_gib": fuller * gib})
    folder.record_event("resumed", step=2, lost_steps=0)
    folder.record_event("profiled", first_step=4, step=5)
    cluster = api.probe(recordings=[folder.path])
    assert (cluster.time_factor, cluster.memory_factor) == pytest.approx((2, 3), rel=1e-3)

    folder.record_event("profiled", first_step=2, step=6)
    with pytest.raises(api.UserError, match="no step to go by"):
        api.probe(recordings=[folder.path])


@pytest.mark.parametrize("slowed", range(3))
def test_a_burst_of_other_work_does_not_lower_a_rate(monkeypatch, slowed):
    calls = itertools.count()
    monkeypatch.setattr(rates, "time_s", lambda *_: 1.0)
    monkeypatch.setattr(rates, "attention_rate", lambda *_: 1e9 if next(calls) == slowed else 5e9)
    monkeypatch.setattr(rates, "matmul_rate", lambda *_: 1e10)
    assert api.probe().device.attention_share == 0.5


@pytest.mark.slow
@pytest.mark.alone
def test_two_workers_are_measured_and_planned_for(tiny, tmp_path):
    command = [sys.executable, "-m", "paceline", "probe", "--devices=2", "--json"]
    printed = subprocess.check_output([*command, f"--out={tmp_path}/here.toml"], timeout=200)
    cluster = load_cluster(tmp_path / "here.toml")
    assert cluster.model_dump(exclude_none=True) == json.loads(printed)
    assert cluster.devices == 2 and cluster.node_link.measured
    assert api.plan(asking(tiny(), tmp_path / "here.toml")).plans[0].devices == 2


def test_one_low_probe_does_not_keep_a_node_out_and_one_high_probe_does_not_bring_it_back(
    monkeypatch,
):
    rates = iter([2, 2, 9, 2, 2, 2, 9, 2, 9, 9, "unread"])
    monkeypatch.setattr(checkup, "compute_rate", lambda _: next(rates))
    monkeypatch.setattr(checkup, "_BETWEEN_PROBES_S", 0)
    checkup.wait_until_fit(5, ALONE, Heartbeat())
    assert [*rates] == ["unread"]
