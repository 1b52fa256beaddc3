"""What a scheduler's job is told about its machines."""

import os
import socket

NODE_NAME = "PACELINE_NODE"
NEEDS_GPUS = "PACELINE_NEEDS_GPUS"
"""Set for a job that was planned for GPUs, so that it never falls back on the CPU."""


def host_name() -> str:
    """This node's name. The scheduler's name comes first, since nodes are excluded by that."""
    return os.environ.get(NODE_NAME) or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
