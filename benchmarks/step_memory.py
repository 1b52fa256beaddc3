"""Count the peak memory of a Llama 3 8B step at 8,192 tokens beside transformers, on fake tensors.

Weights, their copies and gradients exist before the count starts, and there is no optimiser.
transformers has all in bf16 and flash attention, which is its least.
Paceline rehearses for a GPU. Usage:

    python -m benchmarks.step_memory [--layers N]
"""

import argparse
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from benchmarks import synthetic
from benchmarks.harness import print_table
from paceline.parallel.loss import CrossEntropy
from paceline.planner.catalogue.clusters import load_cluster
from paceline.rehearsal.stand_in import rehearsing
from paceline.runtime.dispatch import TorchDispatchMode, tensors_in

TOKENS, CPU = 8192, torch.device("cpu")


class Peak(TorchDispatchMode):
    """Of the storages that operators make."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        held = tensors_in([(each, each.grad) for each in parameters])
        self._known = weakref.WeakSet(each.untyped_storage() for each in held)
        self._now = self.most = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in tensors_in(result)):
            if storage not in self._known:
                self._known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._now += size
        self.most = max(self.most, self._now)


def paceline_bytes(config: dict[str, Any], recompute: str) -> int:
    rows, cluster = synthetic.random_rows(config["vocab_size"], 1, TOKENS), load_cluster("1xgb300")
    values = {"training.precision": "bf16", "training.recompute": recompute}
    job = synthetic.planned(config, values | {"training.cuda_graphs": False}, [rows], cluster)
    with rehearsing(cluster.device) as gpu:
        model, batch = synthetic.paceline_model(job, gpu.device).model, synthetic.as_batch(rows)
        before = gpu.tracer.peak_bytes = gpu.tracer.allocated_bytes
        model.forward_backward(batch, CrossEntropy(batch))
    return gpu.tracer.peak_bytes - before


def transformers_bytes(config: dict[str, Any], recompute: str) -> int:
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Under its own name, it would be given a dense mask whenever the tensors are fake.
    AttentionInterface.register("maskless", sdpa_attention_forward)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = synthetic.transformers_model(config, torch.bfloat16, CPU).train()
        model.config._attn_implementation = "maskless"
        if recompute == "full":
            model.gradient_checkpointing_enable()
        for each in model.parameters():
            each.grad = torch.zeros_like(each)
        tokens = torch.zeros(1, TOKENS, dtype=torch.int64)
        with Peak(model.parameters()) as peak:
            model(input_ids=tokens, labels=tokens).loss.backward()
    return int(peak.most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    config, rows = (
        synthetic.config_of("llama3-8b", num_hidden_layers=parser.parse_args().layers),
        [],
    )
    for recompute in ("none", "selective", "full"):
        ours = paceline_bytes(config, recompute)
        theirs = None if recompute == "selective" else transformers_bytes(config, recompute)
        rows.append(
            {
                "Recomputation": recompute,
                "Paceline, GiB": f"{ours / 2**30:.1f}",
                "transformers, GiB": f"{theirs / 2**30:.1f}" if theirs else "",
                "Less by": f"{1 - ours / theirs:.0%}" if theirs else "",
            }
        )
    print_table(rows, "transformers")


if __name__ == "__main__":
    main()
