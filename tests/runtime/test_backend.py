import subprocess
import sys

import pytest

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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands the peak on")
def test_peak_memory_is_not_that_of_the_program_that_started_this_one():
    peak = int(subprocess.check_output([sys.executable, "-c", _HOLD_AND_THEN_REPORT]))
    assert HELD_BYTES / 20 < peak < HELD_BYTES
