"""Join the other tasks of an `srun` that was given a plain `paceline train`."""

import os
import re
from pathlib import Path

from paceline.runtime import secret
from paceline.spec.settings.run_file import override
from paceline.spec.settings.sections import RunSettings


def join_slurm_step(settings: RunSettings) -> RunSettings:
    """A lone task on each node is its launcher. Otherwise each is a worker, as under torchrun."""
    found = os.environ
    tasks, nodes = (int(found.get(f"SLURM_STEP_NUM_{x}", 1)) for x in ("TASKS", "NODES"))
    if tasks == 1 or settings.parallel.rendezvous or "SLURM_PTY_PORT" in found:  # or in a shell
        return settings
    host = first_host(found["SLURM_STEP_NODELIST"])
    port = 20000 + int(found["SLURM_JOB_ID"]) % 10000
    if tasks == nodes:
        values = {"nodes": settings.parallel.nodes or nodes, "rendezvous": f"{host}:{port}"}
        return override(settings, {f"parallel.{key}": value for key, value in values.items()})
    found.update(RANK=found["SLURM_PROCID"], WORLD_SIZE=str(tasks))
    found.update(LOCAL_RANK=found["SLURM_LOCALID"], LOCAL_WORLD_SIZE=str(-(-tasks // nodes)))
    if nodes > 1:
        found[secret.VARIABLE] = secret.shared_secret(Path.home() / ".paceline-secret")
    found.setdefault("MASTER_ADDR", host)
    found.setdefault("MASTER_PORT", str(port))
    return settings


def first_host(node_list: str) -> str:
    """The first name in a list such as `rack[1-2]-gpu[08-12,20],login`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).partition(",")[0]
