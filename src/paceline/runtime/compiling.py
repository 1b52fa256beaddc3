"""Run a module under torch.compile."""

from torch import nn

# Modules share their code, but differ by shape, by window, and in evaluation.
_MOST_VERSIONS = 64


def compile_forward(module: nn.Module) -> None:
    """Its own hooks, such as FSDP's, stay outside the graph."""
    import torch._dynamo

    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _MOST_VERSIONS)
    module.forward = torch.compile(module.forward)
