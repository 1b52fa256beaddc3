"""Each response to a slowdown that is made from outside. No timing is held to a target here."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import pytest

from benchmarks.hogs import sharing_cores_with
from benchmarks.hosts import ADDRESSES, two_hosts
from paceline.cli.main import main
from paceline.spec.run.folder import RunFolder
from tests.launch.conftest import Commands
from tests.support.ports import free_port
from tests.support.stopping import before_step

CORES = sorted(os.sched_getaffinity(0))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.alone,
    pytest.mark.timeout(900),
    pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores"),
]

PATIENCE_S = 300  # the machine's own noise can put a recovery off
RUN = ("--seq-len=64", "--steps=9999", "--set=optimizer.warmup_steps=0", "--lr=1e-5")


@pytest.fixture
def commands(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    model = tiny(hidden_size=128, intermediate_size=384, num_hidden_layers=6)
    (text := tmp_path / "text.txt").write_text(" ".join(str(n**3) for n in range(9999)))
    commands = Commands(model, tmp_path)
    commands.flags[2:] = [f"--data={text}", "--precision=fp32"]
    yield commands
    commands.close()


def wait_for(commands, name, condition=lambda _: True, after=0):
    def found():
        return [
            e for e in commands.folder.events(name) if e.get("step", 1) > after and condition(e)
        ]

    commands.wait_until(found, PATIENCE_S)
    return found()[0]


def gain_of(commands, decision):
    return wait_for(commands, "gain_measured", lambda e: e["decision_step"] == decision["step"])


def assert_losses_are_those_of_one_process(commands, flags, *jobs):
    for job in jobs:
        job.terminate()
    assert [job.wait(60) for job in jobs] == [143] * len(jobs), [job.shown() for job in jobs]
    commands.assert_no_worker_is_left()
    steps = commands.folder.metrics()
    assert [each["step"] for each in steps] == [e["step"] for e in commands.folder.phases()]
    alone = RunFolder(commands.folder.path.with_name("alone"))
    with before_step(len(steps), lambda: os.kill(os.getpid(), signal.SIGTERM)):
        assert main([*commands.flags, *flags, f"--out={alone.path}"]) == 143
    expected = [each["loss"] for each in alone.metrics()]
    assert [each["loss"] for each in steps] == pytest.approx(expected, rel=1e-5)


def share_of_rank_1(commands):
    flops = commands.folder.phases()[-1]["flops"]
    return flops[1] / sum(flops)


def test_a_slow_rank_is_waited_for_then_dealt_less_and_then_evenly_again(commands):
    flags = (*RUN, "--batch-size=24")
    job = commands.start(*flags, "--layout=fsdp=2")
    commands.wait_for_steps(4)
    pids, start = commands.pids(), len(commands.folder.metrics())
    assert not os.sched_getaffinity(pids[0]) & os.sched_getaffinity(pids[1])
    with sharing_cores_with(pids[1]):
        slow = wait_for(commands, "slow_rank", lambda e: e["rank"] == 1, start)
        decision = wait_for(commands, "rebalanced", lambda e: e["shares"][1] < 0.45, start)
        assert gain_of(commands, decision)["measured_gain"] > 0
        assert share_of_rank_1(commands) < 0.45
        end = len(commands.folder.metrics())
    wait_for(commands, "rebalanced", lambda e: e["shares"] == [0.5, 0.5], end)
    wait_for(commands, "rank_recovered", after=start)
    commands.wait_until(lambda: share_of_rank_1(commands) == pytest.approx(0.5), PATIENCE_S)

    assert slow["cause"] == "compute" and slow["host"] == socket.gethostname()
    assert slow["node"]["cores"] == sorted(os.sched_getaffinity(pids[1]))
    first = commands.folder.events("rebalanced")[0]
    assert first["lost_s"] >= first["price_s"] > 0 and first["expected_gain"] > 1
    assert 1 in [each["rank"] for each in decision["evidence"]["slow_ranks"]]
    assert "Rank 1 on" in job.shown()
    assert_losses_are_those_of_one_process(commands, flags, job)


@pytest.mark.parametrize(
    ("cause", "stall"),
    [
        ("data", "time.sleep(0.3)"),
        ("gc", "[__import__('gc').collect() for _ in range(12) if heap]"),
    ],
)
def test_a_stall_is_named_by_its_cause_and_only_reported_if_so_asked(commands, cause, stall):
    heap = (
        "heap = globals().get('kept') or globals().setdefault('kept', [[] for _ in range(10**6)])"
    )
    flags = (*RUN, "--batch-size=8", "--layout=dp=2", "--set=health.respond=false")
    commands.start(*flags, fault=f"{heap}; rank == 0 and {stall}")
    slow = wait_for(commands, "slow_rank", lambda e: e["rank"] == 0)
    commands.wait_for_steps(8)
    assert slow["cause"] == cause and slow["first_step"] <= 3
    assert not commands.folder.events("rebalanced")


def test_layers_move_off_a_slow_stage_and_back(commands):
    flags = (*RUN, "--batch-size=16", "--set=training.micro_batch_tokens=128")
    job = commands.start(*flags, "--layout=pp=2", "--set=parallel.schedule=1f1b")
    commands.wait_for_steps(8)
    with sharing_cores_with(commands.pids()[1], count=2):
        moved = wait_for(commands, "layers_moved", lambda e: e["layers"][0] > 3)
        gain_of(commands, moved)
        assert share_of_rank_1(commands) < 0.45 and moved["lost_s"] >= moved["price_s"]
    wait_for(commands, "layers_moved", lambda e: e["layers"] == [3, 3], moved["step"])
    commands.wait_for_steps(2)
    assert_losses_are_those_of_one_process(commands, flags, job)


def on_core(core, start):
    return lambda command, **options: start(["taskset", "-c", str(core), *command], **options)


@pytest.mark.skipif(os.geteuid() != 0, reason="test hosts need root")
def test_a_pipeline_runs_further_ahead_while_its_link_is_slow(commands):
    flags = (*RUN, "--batch-size=16", "--set=training.micro_batch_tokens=64")
    nodes = (
        "--nodes=2",
        f"--rendezvous={ADDRESSES[0]}",
        "--layout=pp=2",
        "--set=parallel.schedule=1f1b",
    )
    with two_hosts() as hosts:
        starts = [on_core(CORES[host], partial(hosts.start, host)) for host in (0, 1)]
        jobs = [commands.start(*flags, *nodes, popen=start) for start in starts]
        commands.wait_for_steps(10)
        start = len(commands.folder.metrics())
        hosts.limit_rate("25mbit", burst="4kb")
        link = wait_for(commands, "slow_link", after=start)
        decision = wait_for(commands, "rescheduled", lambda e: e["most_held"], start)
        gain_of(commands, decision)
        hosts.lift_limit()
        wait_for(commands, "rescheduled", lambda e: e["most_held"] is None, decision["step"])
        commands.wait_for_steps(2)
        assert link["ranks"] == [0, 1] and decision["most_held"] > 2
        assert commands.folder.events("link_recovered")
        assert_losses_are_those_of_one_process(commands, flags, *jobs)


def test_a_slow_node_is_left_out_and_returns_once_it_is_fit(commands):
    """With two examples a step, there are none to take from it."""
    flags = (*RUN, "--batch-size=2", "--seq-len=256")
    nodes = ("--nodes=1:2", f"--rendezvous=127.0.0.1:{free_port()}", "--layout=dp=2")
    # On a busy host the probes may stay low, and the node then returns after half of `wait_s`.
    nodes += ("--devices=1", "--set=recovery.node_timeout_s=5", "--set=recovery.wait_s=200")
    jobs = [
        commands.start(*flags, *nodes, popen=on_core(core, subprocess.Popen)) for core in CORES[:2]
    ]
    commands.wait_until(lambda: len(commands.pids()) == 2)
    commands.wait_for_steps(4)
    with sharing_cores_with(jobs[1].pid, count=4):
        decision = wait_for(commands, "node_left_out")
        smaller = wait_for(commands, "replanned", lambda e: e["devices"] == 1, decision["step"] - 1)
        # One disturbed probe can let it back too soon. It must then be left out again, for longer.
        *mistaken, decision = commands.folder.events("node_left_out")
        gain_of(commands, decision)
        assert len(commands.folder.events("node_returned")) == len(mistaken) <= 1
    wait_for(commands, "replanned", lambda e: e["devices"] == 2, smaller["step"])
    commands.wait_for_steps(2)
    assert smaller["step"] == decision["step"] and decision["lost_s"] >= decision["price_s"]
    assert "goes on without it" in jobs[1].shown() and not commands.folder.events("worker_lost")
    assert_losses_are_those_of_one_process(commands, flags, *jobs)


def test_probe_names_a_slow_node_before_a_job():
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command, pipes = [sys.executable, "-m", "paceline", "probe", "--json"], subprocess.PIPE
    with ExitStack() as cleanup:
        ranks = []
        for rank in (0, 1):
            start, environment = (
                on_core(CORES[rank], subprocess.Popen),
                os.environ | job | {"RANK": str(rank)},
            )
            ranks.append(
                cleanup.enter_context(
                    start(command, env=environment, stdout=pipes, stderr=pipes, text=True)
                )
            )
            cleanup.callback(ranks[-1].kill)
        while len(os.sched_getaffinity(ranks[1].pid)) > 1:
            time.sleep(0.01)
        with sharing_cores_with(ranks[1].pid):
            found, warned = ranks[0].communicate(timeout=120)
    assert json.loads(found)["bad_nodes"] == [socket.gethostname()]
    assert "Rank 1 on" in warned and "Rank 0 on" not in warned
