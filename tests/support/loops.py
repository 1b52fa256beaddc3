"""A plain PyTorch loop, with the awkward kinds of state."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from paceline import api


class Loop:
    """It has buffers that `forward` changes, and a frozen, an unused and a bf16 tensor."""

    def __init__(self, seed=0, mesh=None):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Linear(13, 2))
        self.model[0].bias.requires_grad_(False)
        self.model.unused = nn.Parameter(torch.randn(5))
        self.model.register_buffer("strided", torch.randn(3, 4).bfloat16().T)
        self.model.register_buffer("empty", torch.ones(0, 3))
        if mesh:
            names = ("replicas", "shards")[-len(mesh) :]
            fully_shard(self.model, mesh=dist.init_device_mesh("cpu", mesh, mesh_dim_names=names))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=20)

    def checkpointer(self, place, **options):
        others = {"schedule": self.schedule}
        return api.Checkpointer(place, self.model, self.optimizer, others, **options)

    def step(self, step):
        self.optimizer.zero_grad()
        x = torch.randn(4, 7, generator=torch.Generator().manual_seed(step))
        self.model(x).square().sum().backward()
        self.optimizer.step()
        self.schedule.step()

    def state(self):
        def whole(tensors):
            return {
                name: (each.full_tensor() if isinstance(each, DTensor) else each).clone()
                for name, each in tensors.items()
            }

        state, group = self.optimizer.state, self.optimizer.param_groups[0]
        return {
            "model": whole(self.model.state_dict()),
            "moments": {n: whole(state[p]) for n, p in self.model.named_parameters() if p in state},
            "group": {key: group[key] for key in ("lr", "betas")},
            "schedule": copy.deepcopy(self.schedule.state_dict()),
        }


def assert_same(actual, expected):
    """Bit for bit, through any nesting."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, tuple):
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)))
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected
