import json
import os
import pty
import subprocess
import sys

import pytest

from paceline.cli.main import main
from paceline.measure.local_cluster import local_cluster
from paceline.spec.run.folder import RunFolder
from tests.support.examples import chat, write_chats, write_jsonl
from tests.support.torchrun import torchrun

PACELINE = [sys.executable, "-m", "paceline"]


@pytest.fixture
def flags(tiny, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl")
    return ["train", "--model", str(tiny()), "--data", str(data), "--precision", "fp32"]


def losses(out):
    return [step["loss"] for step in RunFolder(out).metrics()]


def finish(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_json_goes_to_standard_output_and_progress_does_not(flags, tmp_path, capsys):
    assert main([*flags, "--out", str(tmp_path / "run"), "--steps", "3", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["loss"] == losses(tmp_path / "run")[2]
    assert "step 3/3  loss" in printed.err and "MFU" in printed.err and "\x1b" not in printed.err


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["--lr", "fast"], "optimizer.lr = 'fast'"),
        (["--set", "optimizer.shedule=linear"], "Did you mean optimizer.schedule?"),
        (["--data", "missing.jsonl"], "missing.jsonl does not exist"),
        (["--model", "nowhere"], "neither a folder nor a Hub name"),
        (["--from-scratch", "--lora-rank", "4"], "--lora-rank"),
        (["--set", "lora.alpha=4"], "without --lora-rank"),
        (["--set", "data.holdout=0.99"], "leaves none"),
        (
            ["--layout", "tp=3"],
            "tp must divide the model's 4 attention heads. The nearest that can: ",
        ),
        (["--layout", "tp=2", "--devices", "4"], "takes 2 devices, and the job has 4"),
        (["--layout", "tp=2,zp=2"], "no dimension 'zp'"),
        (["--set", "parallel.schedule=zero_bubble"], "needs pp above 1"),
        (["missing.toml"], "missing.toml cannot be read"),
    ],
)
def test_a_mistake_exits_2_in_one_line_and_writes_nothing(flags, tmp_path, capsys, extra, words):
    assert main([*flags, "--out", str(tmp_path / "run"), *extra]) == 2
    assert words in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()
    assert main([*flags, "--dry-run", *extra]) == 2


def test_an_out_folder_that_holds_something_is_left_alone(flags, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/thesis.tex").write_text("mine")
    for out in ("run", "run/thesis.tex"):
        assert main([*flags, "--out", str(tmp_path / out)]) == 2
    assert "holds thesis.tex" in capsys.readouterr().err
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["mine"]


def test_a_dry_run_marks_targets_and_keeps_text_as_text(tiny, tmp_path, capsys):
    rows = [{"messages": chat("[red]\x1b[2J", "Yes :smile:")}, {"messages": chat("q", "")}]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    assert main(["train", "--model", str(tiny()), "--data", str(data), "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert "user:[red]\\x1b[2J<eos>\nassistant:[[Yes :smile:<eos>]]" in out and "1 empty" in out


def test_help_and_a_dry_run_never_load_torch(flags):
    script = (
        "import pkgutil, sys, paceline.data, paceline.planner, paceline.spec\n"
        "for package in (paceline.data, paceline.planner, paceline.spec):\n"
        "    for found in pkgutil.walk_packages(package.__path__, package.__name__ + '.'):\n"
        "        __import__(found.name)\n"
        "from paceline.cli.main import main\n"
        "assert main(sys.argv[1:]) == 0 and 'torch' not in sys.modules"
    )
    result = finish([sys.executable, "-c", script, *flags, "--dry-run"])
    assert result.returncode == 0, result.stderr
    imports = finish([sys.executable, "-X", "importtime", "-m", "paceline", "train", "--help"])
    assert "--lora-rank" in imports.stdout
    assert not any(name in imports.stderr for name in ("torch", "pydantic", "numpy"))


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_workers_equal_one_process(flags, tmp_path):
    assert main([*flags, "--out", str(tmp_path / "one")]) == 0
    ours, theirs = pty.openpty()
    command = [*PACELINE, *flags, "--out", str(tmp_path / "two"), "--devices", "2"]
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as screen:  # noqa: PTH123
        environment = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1"}
        subprocess.run(command, stderr=screen, env=environment, timeout=120, check=True)
        shown = terminal.read(1 << 16).decode(errors="replace")
    assert "━" in shown and "tokens/s" in shown and "step 1/2" not in shown
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    assert len(RunFolder(tmp_path / "two").events("worker_started")) == 2


@pytest.mark.slow
def test_the_same_command_runs_under_torchrun(flags, tmp_path):
    assert main([*flags, "--out", str(tmp_path / "one")]) == 0
    command = [sys.executable, *torchrun(), "-m", "paceline", *flags]
    result = finish([*command, "--out", str(tmp_path / "two"), "--json"])
    assert json.loads(result.stdout)["steps"] == 2, result.stderr
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)


@pytest.mark.slow
def test_a_probed_cluster_gives_the_number_of_devices(flags, tmp_path):
    (tmp_path / "here.toml").write_text(local_cluster(2, 2).to_toml())
    assert main([*flags, f"--cluster={tmp_path / 'here.toml'}", f"--out={tmp_path / 'run'}"]) == 0
    assert len(RunFolder(tmp_path / "run").events("worker_started")) == 2
