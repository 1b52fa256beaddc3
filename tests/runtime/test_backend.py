import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import paceline
from paceline.runtime.backend import HOST, backend_of

HELD_BYTES = 1 << 30

_REPORT = """
import torch
from paceline.runtime.backend import backend_of
print(backend_of(torch.device("cpu")).peak_memory_bytes())
"""
_HOLD_AND_THEN_REPORT = f"""
import os, sys
held = b"x" * {HELD_BYTES}
os.execv(sys.executable, [sys.executable, "-c", {_REPORT!r}])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands the peak on")
def test_peak_memory_is_not_that_of_the_program_that_started_this_one():
    peak = int(subprocess.check_output([sys.executable, "-c", _HOLD_AND_THEN_REPORT]))
    assert HELD_BYTES / 20 < peak < HELD_BYTES


def test_only_the_backend_asks_what_type_a_device_is():
    """The planner's `is_cpu` is of a described cluster, and advice to users may name CUDA."""
    asks = re.compile(
        r"\.is_cuda|\.is_cpu|torch\.cuda\.|torch\.accelerator|device\.type\b *(==|!=|in) *[\"(]"
    )
    root = Path(paceline.__file__).parent
    found = {str(x.relative_to(root)) for x in root.rglob("*.py") if asks.search(x.read_text())}
    assert {x for x in found if not x.startswith(("planner/", "diagnose/"))} == {
        "runtime/backend.py"
    }


def test_a_recorded_graph_follows_its_inputs_and_refuses_to_read_them():
    x, total = torch.arange(4), torch.zeros(4, dtype=torch.int64)
    pool = backend_of(HOST).graph_pool()

    def work():
        total.add_(x >> 1)
        return x.sort(descending=True).values

    graph, result = pool.capture(work)
    graph.release()
    x.mul_(4)
    graph.replay()
    assert result.tolist() == [12, 8, 4, 0] and total.tolist() == [0, 2, 5, 7]
    for reading in (lambda: x.sum().item(), lambda: x[x > 0]):
        with pytest.raises(RuntimeError, match="reads a tensor's values"):
            pool.capture(reading)
