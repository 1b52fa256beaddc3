import contextlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import replaying
from benchmarks.harness import write_small_model
from paceline import api
from paceline.spec.run.folder import RunFolder
from tests.support.examples import write_chats
from tests.support.recordings import facts, titles
from tests.support.training import train


@pytest.fixture(scope="module")
def traced(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    values = {"training__steps": 8, "parallel__layout": "pp=2", "output__profile": "3-4,8-20"}
    return train(
        tiny(),
        write_chats(folder / "chats.jsonl"),
        folder / "run",
        training__micro_batch_tokens=64,
        **values,
    )


@pytest.fixture
def made_up(traced, tmp_path):
    """`made_up(layout, change)` has 30 even steps of 1 s, which `change(step, phases)` edits."""

    def write(layout, change=lambda *_: None):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        (folder := RunFolder(tmp_path / "run")).path.mkdir()
        parts = {"matmuls": 0.8, "data traffic": 0.1, "optimizer": 0.05, "between steps": 0.05}
        plan = {"layout": layout, "step_time_s": 1, "tokens_per_s": 100, "time_parts_s": parts}
        folder.record_start(
            traced.settings_file.read_text(), traced.plan() | plan | {"micro_batches": 8}
        )
        for step in range(1, 31):
            seconds = {"data": 0.05, "forward": 0.3, "backward": 0.5, "optimizer": 0.05, "gc": 0}
            phases = {name: np.full(4, each * 1e6) for name, each in seconds.items()} | {
                "flops": np.full(4, 1e9)
            }
            change(step, phases)
            flops, busy = phases.pop("flops"), sum(phases.values())
            phases["wait"] = busy.max() + 1e5 - busy
            folder.record_phases(
                {"step": step, "flops": flops.tolist()}
                | {f"{k}_us": x.tolist() for k, x in phases.items()}
            )
            folder.record_metrics(
                {
                    "step": step,
                    "loss": 2,
                    "tokens": 100,
                    "step_time_s": busy.max() / 1e6 + 0.1,
                    "peak_memory_gib": 0.1,
                }
            )
        return folder

    return write


@pytest.mark.slow
def test_chosen_steps_are_traced_on_every_rank_and_the_report_has_them(traced):
    paths = sorted(str(x.relative_to(traced.traces_dir)) for x in traced.traces_dir.glob("*/*"))
    assert paths == [f"steps-{x}/rank-{rank}.json.gz" for x in ("3-4", "8-8") for rank in (0, 1)]
    found = facts(traced.path)
    run, first, second = found["recordings"]
    assert run["state"] == "finished" and [x["replay"]["steps"] for x in (first, second)] == [2, 1]
    logged_us = np.mean([each["step_time_s"] for each in traced.metrics()[2:4]]) * 1e6
    assert first["replay"]["measured_us"] == pytest.approx(logged_us, rel=0.15)
    terms = [
        x["measured"]
        for name, x in run["plan"].items()
        if name not in ("step_time_s", "peak_memory_gib")
    ]
    assert sum(terms) == pytest.approx(run["plan"]["step_time_s"]["measured"], rel=0.05)
    page = traced.report_file.read_text()
    assert all(
        f">{each}<" in page for each in ("The pipeline", "Against the plan", "Top operators")
    )


def test_the_command_needs_no_torch(traced, tmp_path):
    code = "from paceline.cli.main import main; import sys; assert main() == 0"
    code += " and 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "diagnose", traced.path, f"--html={tmp_path / 'page'}"]
    assert "Against the plan" in subprocess.check_output(command, text=True, timeout=60)
    assert json.loads(subprocess.check_output([*command, "--json"], timeout=60))["ranks"]


def _scale(ranks, factor, *names):
    def change(step, phases):
        for name in names:
            phases[name][ranks] *= factor

    return change


def _pause(step, phases):
    phases["gc"][step % 4] = 4e5


@pytest.mark.parametrize(
    ("layout", "change", "cause", "slowdown", "title"),
    [
        ("dp=4", _scale(2, 1.5, "forward", "backward"), "worker", 1.4, "Rank 2 is slow"),
        ("dp=4", _scale(1, 9, "data"), "worker", 1.4, "Rank 1 is slow in reading its data"),
        (
            "dp=4",
            _scale(3, 2, "forward", "backward", "flops"),
            "sequence_lengths",
            1.5,
            "Ranks get",
        ),
        ("dp=4", _pause, "gc", 1.4, "Ranks take different times"),
        (
            "dp=2,pp=2",
            _scale([2, 3], 2, "forward", "backward", "flops"),
            "stage",
            1.24,
            "Stage 1 has",
        ),
    ],
)
def test_the_cause_of_a_slow_run(made_up, layout, change, cause, slowdown, title):
    found = facts(made_up(layout, change).path)
    assert (found["cause"], found["slowdown"]) == (cause, pytest.approx(slowdown, abs=0.01))
    assert any(each.startswith(title) for each in titles(found))


def test_the_term_that_misses_its_plan_is_named(made_up):
    assert not facts(made_up("dp=4").path)["findings"]
    found = facts(made_up("dp=4", _scale(slice(None), 11, "optimizer")).path)
    assert titles(found) == ["More time goes to the optimiser than was planned"]
    assert found["plan"]["optimizer_s"] == pytest.approx({"planned": 0.05, "measured": 0.55})


def test_a_live_run_with_half_a_line_a_lost_worker_and_then_silence(made_up):
    folder = made_up("dp=4")
    folder.record_event("worker_lost", rank=3, step=9, host="n1", cause="was killed", stack=[])
    folder.record_event("resumed", step=5, lost_steps=3)
    with (folder.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 31, "lo')
    found = facts(folder.path)
    assert found["state"] == "running" and found["findings"][0]["share"] == pytest.approx(
        0.1, abs=0.01
    )
    assert found["findings"][0]["evidence"].startswith("Rank 3 on n1, at step 9: was killed.")
    for path in folder.path.iterdir():
        os.utime(path, (1e9, 1e9))
    assert titles(facts(folder.path))[0] == "The run is stuck, or was killed"


def test_an_event_without_a_name_is_passed_over(made_up):
    folder = made_up("dp=4")
    (folder.path / "events.jsonl").write_text('{"time": 1, "evnt": "evaluated"}\n')
    assert facts(folder.path)["step_time_s"] == pytest.approx(1)


def test_a_long_file_of_phases_is_sampled_from_end_to_end(tmp_path):
    folder = RunFolder(tmp_path)
    for step in range(5000):
        folder.record_phases({"step": step})
    steps = [each["step"] for each in folder.phases(100)]
    assert 95 <= len({*steps}) == len(steps) <= 101 and steps[0] < 60 and steps[-1] > 4900


@given(st.data())
def test_a_damaged_folder_gives_a_result_or_a_clear_error(traced, tmp_path, data):
    for name in ("plan.json", "run.toml", "metrics.jsonl", "events.jsonl", "phases.jsonl"):
        content = bytearray((traced.path / name).read_bytes())
        place = data.draw(st.integers(0, len(content)))
        content[place : place + data.draw(st.sampled_from([0, 1, 10**6]))] = data.draw(
            st.sampled_from([b"", b"-", b"0", b"e99", b"x"])
        )
        (tmp_path / name).write_bytes(
            content if name != "plan.json" or place % 4 == 1 else (traced.path / name).read_bytes()
        )
    with contextlib.suppress(api.UserError):
        json.dumps(facts(tmp_path), allow_nan=False)


@pytest.mark.parametrize("steps", ["0", "5-3", "1-500", "run.toml"])
def test_steps_that_cannot_be_traced_are_refused(steps):
    with pytest.raises(api.UserError, match=r"output.profile.*as in 10-12"):
        api.load_settings(None, {"output.profile": steps})


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("tc"), reason="test hosts need root and tc"
)
def test_a_run_on_a_slower_link_takes_what_was_predicted(shared, tmp_path):
    """The link sets the pace here, so the machine's own noise hardly shows."""
    write_small_model(tmp_path, data := shared / "text/shakespeare.txt")
    fast, slow = (replaying.trace(tmp_path, data, "fsdp=2", mbit) for mbit in (200, 100))
    predicted, measured_us = replaying.replay(fast, 0.5), replaying.replay(slow)["measured_us"]
    assert predicted["what_if"][0]["step_us"] == pytest.approx(measured_us, rel=0.1)
    assert measured_us > 1.4 * predicted["measured_us"]


def test_a_slowdown_ends_with_the_workers_that_had_it(made_up):
    folder = made_up("dp=4")
    folder.record_event("slow_rank", rank=1, host="a", step=8, first_step=5, factor=2.0)
    folder.record_event("worker_started", rank=1, host="b", pid=1)
    folder.record_event("resumed", step=12)
    (found,) = [x for x in api.diagnose(folder.path).findings if x.title.startswith("Rank 1 on a")]
    assert found.evidence.startswith("From step 5 until step 12")


def test_a_slowdown_is_not_held_against_the_pace_of_a_later_layout(made_up):
    def slow_down(step, phases):
        phases["forward"] += 1e6 * (5 <= step <= 8) + 3e6 * (step > 12)

    folder = made_up("dp=4", slow_down)
    folder.record_event("slow_rank", rank=1, host="a", step=6, first_step=5, factor=3.0)
    folder.record_event("worker_started", rank=1, host="a", pid=1)
    folder.record_event("resumed", step=12)
    folder.record_event("replanned", step=12)
    (found,) = [x for x in api.diagnose(folder.path).findings if x.title.startswith("Rank 1 on a")]
    assert "which cost 4" in found.evidence
