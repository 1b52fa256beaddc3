"""Run a module under torch.compile."""

from torch import nn

# Blocks share their code, but differ by what they recompute, by window, and in evaluation.
_MOST_VERSIONS = 64


def compile_forward(module: nn.Module, is_whole: bool) -> None:
    """Its own hooks, such as FSDP's, stay outside. If `is_whole`, it must make one graph."""
    import torch._dynamo

    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _MOST_VERSIONS)
    module.forward = torch.compile(module.forward, fullgraph=is_whole)
