import json
import subprocess
import sys

import pytest

from paceline import api
from paceline.cli.main import main


def plan(capsys, line, *more):
    status = main(["plan", *line.split(), *map(str, more)])
    return status, *capsys.readouterr()


def test_the_largest_search_loads_no_torch_and_lists_the_best_first():
    code = (
        "from paceline.cli.main import main; import sys; main(); assert 'torch' not in sys.modules"
    )
    flags = ["plan", "--model=llama3-405b", "--cluster=16384xh100", "--seq-len=8192", "--json"]
    plans = json.loads(subprocess.check_output([sys.executable, "-c", code, *flags]))["plans"]
    times = [each["step_time_s"] for each in plans]
    assert len(plans) == 5 and times == sorted(times)
    assert all(each["fits"] and each["peak_memory_gib"] < 80 for each in plans)
    assert 0.3 < plans[0]["mfu"] < 0.5  # Meta reports 38% to 43%


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("--model qwen3-8b --cluster 8xh100 --tokens 1.5B --price 2 --scale", "1.5B tokens in all"),
        ("--model llama3-8b --cluster 8xh100 --seq-len 4194304", "Nothing fits"),
        ("--model llama3-8b --cluster 8xh100 --recompute 0.25", "25%"),
        ("--model llama3-70b --cluster 2x4090", "It would fit with"),
        ("--model Qwen/Qwen3-8B --cluster h100 --layout fsdp=4,tp=2", "fsdp=4,tp=2: a step takes"),
        ("--model llama3-70b --cluster 2xh100 --serve", "does not fit"),
        ("--model qwen3-4b --cluster 8xh100 --framework megatrn", "Did you mean megatron?"),
    ],
)
def test_it_answers_in_words(capsys, line, shown):
    status, out, _ = plan(capsys, line)
    assert status == 0 and shown in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model qwen3-8b --cluster 8xa100-40", "'40' is no part of a device's name"),
        ("--model qwen3-8b --cluster clusters/h100.tml", "is not a file"),
        ("--model qwen3-8b --cluster h100 --serve --layout tp=2", "Drop --layout"),
        ("--model llama3-7b --cluster h100", "Did you mean llama3-70b or llama3-8b"),
        ("--model qwen3-8b --cluster 8xh10", "Did you mean h100"),
        ("--model qwen3-8b --cluster 8xa100 --precision fp8", "a100 has no fp8 rate"),
        ("--model qwen3-8b --cluster 8xh100 --layout tp=3", "The nearest that can"),
        ("--model qwen3-8b --cluster 8xh100 --tokens=-5", "training.tokens"),
        ("--cluster 8xh100", "Give --model"),
    ],
)
def test_a_mistake_exits_2_with_the_way_out(capsys, line, message):
    status, _, err = plan(capsys, line)
    assert status == 2 and message in err


def test_the_run_file_follows_the_plan_and_is_never_overwritten(capsys, tmp_path):
    line, path = (
        "--model qwen3-8b --cluster 16xh100 --tokens 1B --json --write",
        tmp_path / "run.toml",
    )
    best, settings = json.loads(plan(capsys, line, path)[1])["plans"][0], api.load_settings(path)
    assert (settings.model.name, settings.training.tokens) == ("Qwen/Qwen3-8B", 10**9)
    assert [each.step_time_s for each in api.plan(settings).plans] == [best["step_time_s"]]
    assert plan(capsys, line, path)[0] == 2 and api.load_settings(path) == settings


def test_the_profile_sums_the_blocks(capsys, tiny):
    assert main(["profile", f"--model={tiny()}", "--seq-len=16", "--layers=2"]) == 0
    (row,) = [line.split() for line in capsys.readouterr().out.splitlines() if "gate_up" in line]
    assert row[1:4] == ["24.6k", "2.36", "MF"]
