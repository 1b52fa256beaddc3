"""This machine's name."""

import os
import socket

NODE_NAME = "PACELINE_NODE"


def host_name() -> str:
    """A scheduler's name for it comes first, as that is the one to leave a node out by."""
    return os.environ.get(NODE_NAME) or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
