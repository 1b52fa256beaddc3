"""Real processes on one machine, with real signals."""

import os
import signal

import pytest

from benchmarks.soak import soak
from tests.support.stopping import log, weights
from tests.support.torchrun import torchrun

TWO = ("--layout=fsdp=2", "--steps=12", "--save-every=3")
SLOWLY = "time.sleep(0.05)"


@pytest.mark.slow
def test_a_killed_worker_is_named_with_its_stack_and_the_run_ends_the_same(commands):
    fault = "if (step, rank) == (8, 1) and once(): time.sleep(0.6), os.kill(os.getpid(), 9)"
    job = commands.start(*TWO, fault=fault)
    assert job.wait(120) == 0, job.shown()
    assert (
        "Rank 1 was killed by SIGKILL at step 8" in job.shown() and "Traceback" not in job.shown()
    )
    (lost,), (resumed,) = map(commands.folder.events, ("worker_lost", "resumed"))
    assert lost["rank"] == 1 and "in patched" in lost["stack"][-1] and resumed["step"] == 6
    whole = commands.unbroken(*TWO, ranks=2)
    assert log(commands.folder) == log(whole) and weights(commands.folder) == weights(whole)
    commands.assert_no_worker_is_left()


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(
    ("action", "cause"), [("time.sleep(999)", "hung"), ("os.kill(os.getpid(), 19)", "froze")]
)
def test_the_rank_that_hangs_is_named_and_not_those_that_wait_for_it(commands, action, cause):
    fault = f"if (step, rank) == (5, 1) and once(): {action}"
    job = commands.start(*TWO, "--set=recovery.hang_timeout_s=4", fault=fault)
    assert job.wait(120) == 0 and f"Rank 1 {cause} at step 5" in job.shown(), job.shown()
    assert len(commands.folder.events("worker_lost")) == 1 and len(log(commands.folder)) == 12
    assert ("in patched" in job.shown()) or cause == "froze"
    commands.assert_no_worker_is_left()


@pytest.mark.slow
def test_an_error_that_repeats_ends_all_ranks_and_is_shown_once(commands):
    job = commands.start("--layout=pp=2,tp=2", fault="if (step, rank) == (2, 1): 1 / 0")
    assert job.wait(120) == 1 and "came 2 times in a row" in job.shown()
    assert "Rank 1 failed at step 2" in job.shown() and "Connection" not in job.shown()
    assert job.shown().count("ZeroDivisionError") == 1
    commands.assert_no_worker_is_left()


@pytest.mark.slow
def test_out_of_memory_on_one_rank_restarts_all_with_smaller_micro_batches(commands):
    fault = (
        "if step > 3 and rank and max(len(each.tokens) for each in batch.micro_batches) > 80: "
        "module.model.forward_backward = lambda *_: bytearray(1 << 60)"
    )
    job = commands.start(*TWO, fault=fault)
    assert job.wait(120) == 0 and "Rank 1 ran out of memory at step 4" in job.shown(), job.shown()
    assert commands.folder.plan()["micro_batch_tokens"] <= 80
    expected = sum(log(commands.unbroken(*TWO, ranks=2), "loss"), ())
    assert sum(log(commands.folder, "loss"), ()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how", "status", "words"),
    [
        ("launcher", signal.SIGINT, 130, "Interrupted. Step"),
        ("launcher", signal.SIGTERM, 143, "Stopped by SIGTERM. Step"),
        ("worker", signal.SIGTERM, 143, "Stopped by SIGTERM. Step"),
        ("launcher", signal.SIGKILL, -9, ""),
    ],
)
def test_a_signal_saves_and_leaves(commands, victim, how, status, words):
    job = commands.start("--devices=2", "--steps=99999", fault=SLOWLY)
    commands.wait_for_steps(2)
    os.kill(commands.pids()[1] if victim == "worker" else job.pid, how)
    assert job.wait(15) == status and words in job.shown() and "Traceback" not in job.shown()
    commands.assert_no_worker_is_left()
    saved = [each["step"] for each in commands.folder.events("checkpoint_saved")]
    assert saved == [len(log(commands.folder))] * bool(words)


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("action", ["os.kill(os.getpid(), 9)", "time.sleep(999)"])
def test_torchrun_restarts_a_killed_or_hung_worker_into_a_resume(commands, action):
    fault = f"if (step, rank) == (8, 1) and once(): time.sleep(0.5), {action}"
    launcher = torchrun("--max-restarts=1")
    job = commands.start(*TWO, "--set=recovery.hang_timeout_s=5", fault=fault, launcher=launcher)
    assert job.wait(150) == 0, job.shown()
    assert [each["step"] for each in commands.folder.events("resumed")] == [6]
    assert [step for step, *_ in log(commands.folder)] == [*range(1, 13)]


@pytest.mark.slow
@pytest.mark.alone
def test_a_short_soak_ends_bit_identical(commands, tmp_path):
    flags = [*commands.flags[1:], "--layout=fsdp=2", "--batch-size=64"]
    result = soak(tmp_path, flags, faults=5, seed=0)
    assert result.is_identical and result.moments.total() == 5
