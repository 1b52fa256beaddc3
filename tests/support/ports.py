"""Ports for the servers that tests start."""

import socket


def free_port():
    """One on the loopback that nothing listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
