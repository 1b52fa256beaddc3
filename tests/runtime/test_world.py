import subprocess
import sys

import pytest

from tests.support.torchrun import torchrun

_LEAVE = """
import time
from pathlib import Path
import torch.distributed as dist
from paceline.runtime.joining import join_world

def threads():
    return set(Path("/proc/self/task").glob("*/comm"))

def has_gloo(some):
    return any("gloo" in each.read_text() for each in some)

def join_and_leave():
    before = threads()
    with join_world() as world:
        assert world.first(lambda: 7) == 7 and has_gloo(threads() - before)
    time.sleep(0.3)  # Linux may list a thread for a moment after it was joined
    assert not has_gloo(threads() - before), "gloo's threads outlive the world"

join_and_leave()
dist.init_process_group("gloo")  # as a user's own program may have
join_and_leave()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_leaving_a_world_ends_the_threads_that_could_abort_the_exit(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (script := tmp_path / "leave.py").write_text(_LEAVE)
    result = subprocess.run(
        [sys.executable, *torchrun(), script], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
