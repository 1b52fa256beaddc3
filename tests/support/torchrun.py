"""Start workers by PyTorch's own launcher."""

from tests.support.ports import free_port


def torchrun(*flags):
    """Python's arguments for two workers that meet on a free port of the loopback."""
    port = free_port()
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *flags]
