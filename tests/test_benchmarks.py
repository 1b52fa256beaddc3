"""The scripts that check a GPU and count memory keep working."""

import subprocess
import sys

import pytest

from benchmarks import gpu_check, made_up, step_memory


@pytest.mark.slow
def test_the_gpu_check_goes_through_all_its_parts_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu_check"]
    done = subprocess.run([*command, "--small"], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "4 of 4 parts passed" in done.stdout, done.stdout
    assert "| Linear cross-entropy |" in done.stdout and "| Paceline, fp8 |" in done.stdout
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1 and "sees no GPU" in refused.stderr


def test_a_failing_part_of_the_gpu_check_is_shown(capsys):
    assert not gpu_check.attempt("A part", lambda: gpu_check.run("no_such_module"))
    assert "FAILED" in (shown := capsys.readouterr().out) and "no_such_module" in shown


@pytest.mark.slow
@pytest.mark.parametrize(("recompute", "less"), [("none", 0.35), ("full", 0.6)])
def test_a_llama_step_takes_less_memory_than_in_transformers(recompute, less):
    job = made_up.config_of("llama3-8b"), recompute
    assert step_memory.paceline_bytes(*job) < (1 - less) * step_memory.transformers_bytes(*job)
