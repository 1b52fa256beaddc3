"""What a scheduler's job is told about its machines."""

import os
import socket

NODE_NAME = "PACELINE_NODE"
NEEDS_GPUS = "PACELINE_NEEDS_GPUS"
"""Set for a job that was planned for them, so that it never falls back on the CPU."""


def host_name() -> str:
    """A scheduler's name for it comes first, as that is the one to leave a node out by."""
    return os.environ.get(NODE_NAME) or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
