"""Expert parallelism: each rank holds whole experts, and all-to-alls send tokens there and back."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from paceline.kernels.routing import permute, route, unpermute
from paceline.model.forward_batch import MatmulOptions
from paceline.model.moe import Experts, RoutedExperts
from paceline.parallel.collectives import all_to_all, plain_all_to_all
from paceline.runtime.backend import backend_of
from paceline.runtime.compat import disable_compile


def apply_expert_parallel(model: nn.Module, group: ProcessGroup) -> None:
    for routed in [each for each in model.modules() if isinstance(each, RoutedExperts)]:
        experts = routed.experts
        assert isinstance(experts, Experts)
        for layer in (experts.gate_up, experts.down):
            for name, slices in layer.slices.items():
                each = len(slices) // group.size()
                layer.declare(name, slices[group.rank() * each : (group.rank() + 1) * each])
        routed.experts = _Dispatch(experts, group)


class _Dispatch(nn.Module):
    def __init__(self, experts: Experts, group: ProcessGroup) -> None:
        super().__init__()
        self.local, self._group = experts, group

    @disable_compile  # its sizes depend on the data
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, options: MatmulOptions) -> Tensor:
        ranks, local_experts = self._group.size(), self.local.count
        routes = route(chosen, ranks * local_experts)
        outgoing = routes.counts.view(ranks, local_experts)
        incoming = plain_all_to_all(outgoing, self._group)
        sent, received = _split_sizes(outgoing, incoming, routes.rows)
        dispatched = all_to_all(permute(x, routes), self._group, sent, received)

        # They arrive in order of rank and then of expert.
        ids = torch.arange(local_experts, device=x.device).repeat(ranks)
        ids = ids.repeat_interleave(incoming.flatten(), output_size=len(dispatched))
        results = self.local(dispatched, ids[:, None], None, options)
        return unpermute(all_to_all(results, self._group, received, sent), routes, weights)


def _split_sizes(outgoing: Tensor, incoming: Tensor, rows: int) -> list[list[int]]:
    """The rows to send to and receive from each rank. Reading them is a device sync.

    Fixed sizes would either drop tokens, or need room for all ranks' tokens on each rank.
    """
    backend, ranks = backend_of(outgoing.device), len(outgoing)
    (sizes,) = backend.download(torch.stack([outgoing.sum(1), incoming.sum(1)]))
    even = [len(range(rank, rows, ranks)) for rank in range(ranks)]
    return sizes.tolist() if backend.has_values else [even, even]
