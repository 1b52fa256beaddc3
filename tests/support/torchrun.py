"""Start workers by PyTorch's own launcher."""

import socket


def torchrun(*flags):
    """Python's arguments for two workers that meet on a free port of the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *flags]
