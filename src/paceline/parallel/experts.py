"""Expert parallelism: each rank has some whole experts, and tokens travel to them and back."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from paceline.model.context import Context
from paceline.model.decoder import Decoder
from paceline.model.experts import Experts, Mixture
from paceline.parallel.collectives import all_to_all, plain_all_to_all
from paceline.runtime.compat import outside_compiler


def spread_experts(decoder: Decoder, group: ProcessGroup) -> None:
    for mixture in [each for each in decoder.modules() if isinstance(each, Mixture)]:
        experts = mixture.experts
        assert isinstance(experts, Experts)
        for name, pieces in experts.pieces.items():
            each = len(pieces) // group.size()
            experts.declare(name, pieces[group.rank() * each : (group.rank() + 1) * each])
        mixture.experts = _Dispatch(experts, group)


class _Dispatch(nn.Module):
    def __init__(self, experts: Experts, group: ProcessGroup) -> None:
        super().__init__()
        self.local, self._group = experts, group

    @outside_compiler  # its sizes depend on the data
    def forward(self, x: Tensor, counts: Tensor, context: Context) -> Tensor:
        outgoing = counts.view(self._group.size(), -1)
        incoming = plain_all_to_all(outgoing, self._group)
        sent, received = rows_for_each_rank(outgoing, incoming)
        arrived = all_to_all(x, self._group, sent, received)

        # They arrive by rank and then by expert, and are needed by expert.
        ids = torch.arange(incoming.shape[1], device=x.device).repeat(len(incoming))
        ids = ids.repeat_interleave(incoming.flatten(), output_size=len(arrived))
        order = ids.argsort(stable=True)
        results = self.local(arrived.index_select(0, order), incoming.sum(0), context)
        return all_to_all(results.index_select(0, order.argsort()), self._group, received, sent)


def rows_for_each_rank(outgoing: Tensor, incoming: Tensor) -> list[list[int]]:
    """An all-to-all takes its sizes on the host, so here a layer waits for the device."""
    sizes: list[list[int]] = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
    return sizes
