"""Several launchers in one job."""

import os
import signal
from functools import partial

import pytest

from benchmarks.hosts import ADDRESSES, two_hosts
from tests.support.ports import free_port
from tests.support.stopping import log

pytestmark = [pytest.mark.slow, pytest.mark.alone]

RUN = ("--steps=60", "--save-every=4")
NODES = ("--set=recovery.node_timeout_s=6", "--devices=1")


@pytest.fixture(autouse=True)
def _share_the_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def paced(commands):
    """The job is slow until the test has done all that it wants to."""
    return f"os.path.exists({str(commands.folder.path.with_name('hurry'))!r}) or time.sleep(1)"


def finish(commands, *jobs):
    commands.folder.path.with_name("hurry").touch()
    assert [job.wait(90) for job in jobs] == [0] * len(jobs), [job.shown() for job in jobs]
    whole = commands.unbroken(*RUN)
    assert log(commands.folder, "step", "tokens") == log(whole, "step", "tokens")
    losses = [sum(log(folder, "loss"), ()) for folder in (commands.folder, whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    commands.assert_no_worker_is_left()


def sizes(commands):
    return [each["devices"] for each in commands.folder.events("replanned")]


@pytest.mark.skipif(os.geteuid() != 0, reason="test hosts need root")
def test_a_host_is_cut_off_and_returns_and_the_job_shrinks_and_grows(commands):
    flags = (*RUN, *NODES, "--nodes=1:2", f"--rendezvous={ADDRESSES[0]}", "--layout=fsdp=2")
    with two_hosts() as hosts:
        jobs = [
            commands.start(*flags, fault=paced(commands), popen=partial(hosts.start, host))
            for host in (0, 1)
        ]
        commands.wait_until(lambda: len(commands.pids()) == 2)
        commands.wait_for_steps(6)
        before = sizes(commands)
        hosts.set_link("down")
        commands.wait_until(lambda: sizes(commands) == [*before, 1])
        commands.wait_for_steps(2)
        hosts.set_link("up")
        commands.wait_until(lambda: sizes(commands) == [*before, 1, 2])
        finish(commands, *jobs)
    (lost,) = commands.folder.events("worker_lost")
    assert ADDRESSES[1] in lost["host"] and commands.folder.events("resumed")[-1]["lost_steps"] == 0


def test_spares_take_the_places_of_a_killed_node_and_a_preempted_one(commands):
    flags = (*RUN, *NODES, "--nodes=2", f"--rendezvous=127.0.0.1:{free_port()}")

    def node():
        job = commands.start(*flags, fault=paced(commands))
        commands.wait_until(lambda: "Waiting for a place" in job.shown())
        return job

    def strike(victim, how):
        spare, resumes = node(), len(commands.folder.events("resumed"))
        commands.wait_for_steps(3)
        victim.send_signal(how)
        commands.wait_until(lambda: len(commands.folder.events("resumed")) > resumes)
        return spare

    host = node()
    second = strike(node(), signal.SIGKILL)
    third = strike(second, signal.SIGTERM)
    assert second.wait(10) == 143 and commands.folder.events("resumed")[-1]["lost_steps"] == 0
    finish(commands, host, third, node())
    assert sizes(commands) == []


def test_a_node_whose_imports_are_slow_is_not_taken_for_lost(commands):
    flags = (*NODES, "--nodes=2", f"--rendezvous=127.0.0.1:{free_port()}")
    jobs = [commands.start("--steps=2", *flags, import_s=seconds) for seconds in (0, 20)]
    assert [job.wait(90) for job in jobs] == [0, 0], [job.shown() for job in jobs]
    assert commands.folder.events("worker_lost") == []
