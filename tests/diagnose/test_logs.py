import contextlib
import datetime
import json
import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.recorded import SLOW_STRETCHES
from paceline import api
from paceline.diagnose.explain import Inputs
from paceline.diagnose.logs.anomalies import find_slowdowns, find_spikes
from tests.support.recordings import facts, megatron_log, titles

STEPS = range(1, 201)
TIMES = [3.0 if 81 <= step <= 120 else 2.0 for step in STEPS]
CLOCK = np.cumsum(TIMES).tolist()
LOSSES = [9.0 if step in (50, 51) else 2 + 3 / step for step in STEPS]
ROWS = list(zip(STEPS, TIMES, CLOCK, LOSSES, strict=True))


def _titan(step, seconds, clock, loss):
    when = datetime.datetime(2026, 1, 1, 23, 58) + datetime.timedelta(seconds=clock)
    line = f"[titan] {when},000 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:8.5f}  "
    line += (
        f"grad_norm:  0.8319  memory:  9.46GiB(64.99%)  tps: {16384 / seconds:,.0f}  mfu: 30.17%\n"
    )
    return f"[rank0]:{line}[rank1]:{line}"


def _transformers(step, seconds, clock, loss):
    elapsed = f"{int(clock) // 60:02}:{int(clock) % 60:02}"
    bar = f"\r 12%|#    | {step}/200 [{elapsed}<01:00,  {seconds:.2f}s/it]"
    evaluation = "\r100%|#####| 7/7 [00:01<00:00,  5.00it/s]\n" * (step % 60 == 0)
    return f"{bar}\r    \r{{'loss': '{loss}', 'grad_norm': 0.5, 'epoch': 0.1}}\n{bar}{evaluation}"


FORMATS = {
    "megatron": lambda: megatron_log(TIMES, LOSSES),
    "torchtitan": lambda: "".join(_titan(*row) for row in ROWS),
    "transformers": lambda: "".join(_transformers(*row) for row in ROWS),
    "own loop": lambda: "".join(f"iter {n}: loss {x}, time {s * 1e3}ms\n" for n, s, _, x in ROWS),
    "csv": lambda: "step,loss,step_time_s\n" + "".join(f"{n},{x},{s}\n" for n, s, _, x in ROWS),
    "spreadsheet": lambda: (
        "\ufeffMy run\r\nStep;Loss;Step time (ms)\r\n"
        + "".join(f"{n};{x};{s * 1e3}\r\n".replace(".", ",") for n, s, _, x in ROWS)
    ),
    "running total": lambda: (
        "step,loss,time,tokens\n"
        + "".join(f"{n},{x},{s + n % 2 * 1e-9},{n * 64}\n" for n, s, _, x in ROWS)
    ),
    "wandb": lambda: (
        '"Step","run - train/loss","_runtime"\n'
        + "".join(f'"{n}","{x}","{c}"\n' for n, _, c, x in ROWS)
    ),
    "json lines": lambda: "".join(
        json.dumps({"step": n, "loss": x, "time": c}) + "\n" for n, _, c, x in ROWS
    ),
    "trainer state": lambda: json.dumps(
        {"log_history": [{"step": n, "loss": x, "train_runtime": c} for n, _, c, x in ROWS]},
        indent=2,
    ),
}


def _check(found):
    assert found["slow_periods"] == [
        {"first_step": 81, "last_step": 120, "slowdown": 1.5, "lost_s": 40}
    ]
    assert [(x["first_step"], x["last_step"], x["peak"]) for x in found["loss_spikes"]] == [
        (50, 51, 9)
    ]
    assert found["step_time_s"] == pytest.approx(2)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_stretch_and_spike(tmp_path, name):
    (tmp_path / "log").write_text(FORMATS[name](), newline="")
    _check(facts(tmp_path / "log"))


def test_tensorboards_own_files_of_a_run_that_was_resumed(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for part, rows in enumerate((ROWS[:100], ROWS[100:])):
        with SummaryWriter(tmp_path, filename_suffix=f".{part}") as writer:
            for step, _, clock, loss in rows:
                writer.add_scalar("train/loss", loss, step, 1.7e9 + clock, new_style=bool(part))
                writer.add_scalar("train/learning_rate", 0.1, step)
    _check(facts(tmp_path))


def test_what_transformers_really_prints(tmp_path, tiny, capsys):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    options = transformers.TrainingArguments(
        tmp_path / "out",
        max_steps=6,
        logging_steps=2,
        save_steps=6,
        use_cpu=True,
        report_to=[],
        disable_tqdm=False,
    )
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 48
    with contextlib.redirect_stderr(sys.stdout):
        (trainer := transformers.Trainer(model, options, train_dataset=rows)).train()
    (tmp_path / "log").write_text(capsys.readouterr().out, newline="")
    logged = {x["step"]: x["loss"] for x in trainer.state.log_history if "loss" in x}
    for path in (tmp_path / "log", tmp_path / "out"):
        ((log, _),) = Inputs([path]).logs.values()
        assert log.values["loss"] == pytest.approx(logged, rel=1e-3) and len(logged) == 3


@pytest.mark.slow
def test_real_logs_open_and_their_slow_stretches_are_found(shared):
    folder = shared / "recordings/steptimes"
    found = {path: facts(path) for path in folder.glob("*/*")}
    assert all(each["step_time_s"] > 0 for each in found.values())
    for pattern, (first, last) in SLOW_STRETCHES.items():
        (periods,) = (
            x["slow_periods"] for path, x in found.items() if path.match(f"{pattern}.json.gz")
        )
        worst = max(periods, key=lambda each: each["lost_s"])
        assert [worst["first_step"], worst["last_step"]] == pytest.approx([first, last], abs=20)
    for path in folder.glob("nanogpt_8xh100/*"):  # whose steps grow by design
        assert not found[path]["slow_periods"] and found[path]["lasting_rises"]
    assert sum(bool(each["slow_periods"]) for each in found.values()) <= len(SLOW_STRETCHES) + 2
    assert "Stages wait for each other" in titles(found[next(folder.glob("*/*ds-off*"))])


def test_nccl_tests_output_opens(shared):
    assert facts(shared / "recordings/nccl/aws_2xp5_h100")["peak_bus_gb_per_s"] == 437.79


@pytest.mark.parametrize(("hosts", "is_fallback"), [(("a", "b"), True), (("a", "a"), False)])
def test_sockets_count_only_between_hosts(tmp_path, hosts, is_fallback):
    messages = ("NET/IB : No device found.", "Using network Socket")
    (tmp_path / "log").write_text(
        "".join(f"{h}:92:114 [1] NCCL INFO {x}\n" for h in hosts for x in messages)
    )
    found = facts(tmp_path)
    assert found["uses_sockets"] == is_fallback == ("No device found" in str(found["findings"]))


def test_two_logs_differ_in_settings_versions_hosts_and_timers(tmp_path):
    for name, overlaps, version, seconds in (("a", True, "2.21.5", 2), ("b", False, "2.18.1", 2.5)):
        head = f"  overlap_grad_reduce ......... {overlaps}\n  seq_length .................. 4096\n"
        head += f"NCCL version {version}+cuda12.4\n{name}:9:1 [0] NCCL INFO Using network IB"
        (tmp_path / name).write_text(megatron_log([seconds] * 9, None, head, seconds * 1e3 - 1900))
    found = json.loads(json.dumps(facts(tmp_path)))
    assert found["comparison"] == {
        "step_time_s": [2, 2.5],
        "settings": {"overlap_grad_reduce": ["True", "False"]},
        "versions": {"nccl": ["2.21.5+cuda12.4", "2.18.1+cuda12.4"]},
        "hosts": [["a"], ["b"]],
        "timers_ms": {"all-grads-sync": [100, 600]},
    }
    assert "A step is 25.0% longer in the second run" in titles(found)


def test_a_cell_that_is_no_number_is_named(tmp_path):
    (tmp_path / "log").write_text("step,loss\n1,2.5\n2,two\n")
    with pytest.raises(api.UserError, match="log:3: loss is 'two'"):
        api.diagnose(tmp_path / "log")


def test_a_loss_that_diverges_never_came_back():
    losses = np.array([3.0, 2.9, 2.8, math.nan, math.inf])
    (spike,) = find_spikes(np.arange(5.0), losses)
    assert (spike.first_step, spike.last_step, spike.peak) == (3, None, None)


@given(st.integers(0, 999), st.integers(60, 600), st.integers(25, 300), st.floats(1.3, 4))
def test_a_stretch_in_noise_is_found_and_nothing_else(seed, first, length, factor):
    times, steps = np.random.default_rng(seed).lognormal(0, 0.03, 1000), np.arange(1000.0)
    assert not find_slowdowns(steps, times, np.ones(1000)).periods
    times[first : first + length] *= factor
    (period,) = find_slowdowns(steps, times, np.ones(1000)).periods
    assert [period.first_step, period.last_step] == pytest.approx([first, first + length], abs=8)
    assert period.slowdown == pytest.approx(factor, rel=0.05)


@pytest.mark.parametrize(
    ("interval", "first", "last"),
    [(1, 1, 300), (1, 980, 1000), (1, 700, 1000), (50, 400, 650), (100, 400, 600)],
)
def test_a_stretch_at_either_end_or_in_a_sparse_log(interval, first, last):
    steps = np.arange(interval, 1001.0, interval)
    times = np.where((first <= steps) & (steps <= last), 2.0, 1.0)
    (period,) = find_slowdowns(steps, times, np.ones(len(steps))).periods
    assert (period.first_step, period.last_step, period.lost) == (
        first,
        last,
        last - first + interval,
    )


def test_a_restart_and_the_error_that_ended_the_job(tmp_path):
    lines = megatron_log([1.0] * 100).splitlines(keepends=True)
    error = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
    (tmp_path / "log").write_text("".join(lines[: 1 + 3 * 60] + lines[1 + 3 * 29 :]) + error)
    found = facts(tmp_path)
    assert found["steps_taken_again"] == 30 and error in found["findings"][0]["evidence"]


def test_a_warm_up_is_not_the_start_of_a_later_rise():
    times = np.array([2.0] * 3 + [1.0] * 17 + [2.0] * 380)
    (rise,) = find_slowdowns(np.arange(1.0, 401), times, np.ones(400)).rises
    assert rise.first_step == 21


@pytest.mark.parametrize(("later_steps", "again"), [(60, 0), (300, 199)])
def test_a_log_that_begins_again_is_of_another_job_unless_it_gets_as_far(
    tmp_path, later_steps, again
):
    first = megatron_log([1.0] * 30 + [3.0] * 20 + [1.0] * 150)
    (tmp_path / "log").write_text(first + megatron_log([1.0] * later_steps))
    found = facts(tmp_path)
    slow = [(each["first_step"], each["last_step"]) for each in found["slow_periods"]]
    assert (found["steps_taken_again"], slow) == (again, [] if again else [(31, 50)])
    assert any("another job" in each for each in found["warnings"]) == (not again)
