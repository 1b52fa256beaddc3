"""Paceline's checkpointer in a plain PyTorch loop. Stop it at any time, and start it again.

python examples/own_loop.py runs/own
torchrun --nproc-per-node 2 examples/own_loop.py runs/own    # goes on from there, sharded
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from paceline import api


def main(folder: str, steps: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)

    with api.Checkpointer(folder, model, optimizer, {"schedule": schedule}) as checkpoints:
        for step in range(checkpoints.load() + 1, steps + 1):
            x = torch.randn(64, 16, generator=torch.Generator().manual_seed(step))
            loss = (model(x) - x.sin()).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % 50 == 0:
                checkpoints.save(step)  # returns at once
                if os.environ.get("RANK", "0") == "0":
                    print(f"step {step}: loss {loss.item():.6f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1000)
