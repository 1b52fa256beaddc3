import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from paceline.planner.catalogue.clusters import datasheet_flops
from paceline.planner.cost.flops import FlopCounter
from paceline.runtime import cpu
from paceline.spec.model.source import locate_model
from paceline.spec.settings.sections import LoraSettings
from tests.support.examples import document
from tests.support.training import ALONE, Rank, Setup


def in_place_addmm(_, a, b, **options):
    return 2 * a[0] * a[1] * b[1]


@pytest.mark.parametrize(
    "lora", [LoraSettings(), LoraSettings(rank=4, targets=("q_proj", "up_proj"))]
)
@pytest.mark.parametrize("window", [None, 6])
def test_the_formula_equals_a_counter(tiny, monkeypatch, lora, window):
    monkeypatch.setattr(cpu, "prefers_onednn", lambda _: False)  # which the counter does not know
    rank = Rank(ALONE, Setup(tiny("mistral", sliding_window=window), lora))
    lengths = [30, 25, 4]
    examples = [document(length, prompt=3) for length in lengths]
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.addmm_: in_place_addmm}
    ) as mode:
        rank.gradients(examples)
    counts = mode.get_flop_counts()["Global"]
    matmuls = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm_]

    pairs = sum(min(place + 1, window or 99) for length in lengths for place in range(length))
    attention = pairs * 4 * 6 * 2 * 64  # layers, matmuls, operations a product, channels
    assert FlopCounter(rank.source.spec, lora)(lengths, 50) == matmuls + attention


def test_only_the_chosen_experts_are_counted(tiny):
    folders = tiny("mixtral", num_local_experts=8), tiny("mistral", intermediate_size=2 * 96)
    sparse, dense = (
        FlopCounter(locate_model(str(each), weights=False).spec, LoraSettings())([10], 5)
        for each in folders
    )
    assert sparse - dense == 10 * 4 * 6 * 8 * 64  # the routers


def test_mfu_uses_the_dense_peak_of_the_very_device_or_none():
    assert datasheet_flops("NVIDIA H100 80GB HBM3", "bf16") == 989e12
    assert datasheet_flops("NVIDIA H100 PCIe", "bf16") == 756e12
    assert datasheet_flops("NVIDIA A100-SXM4-80GB", "bf16") == 312e12
    for unknown in ("NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"):
        assert datasheet_flops(unknown, "bf16") is None
    assert datasheet_flops("NVIDIA H100 80GB HBM3", "fp32") == 67e12
