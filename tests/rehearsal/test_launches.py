"""A rehearsal takes each kernel's word for its launches. Here they are counted."""

import pytest
import torch

from paceline.kernels.dispatch import KERNELS, Kernel
from paceline.measure.counting import Counting
from paceline.model.tuning import Tuning
from paceline.spec.settings.sections import LoraSettings
from tests.support.examples import unequal_documents
from tests.support.training import ALONE, Rank, Setup
from tests.support.tuning import MODELS

interpreter = pytest.importorskip("triton.runtime.interpreter")


def test_each_kernel_of_a_step_launches_as_many_as_it_says(tiny, monkeypatch):
    calls, launches, family, config = {}, [], *MODELS["experts"]
    folder = tiny(family, vocab_size=384, **config)

    def note(kernel, *given):
        calls[kernel.name, kernel.launches(*given)] = given
        return kernel.plain(*given)

    monkeypatch.setattr(Kernel, "__call__", note)
    for options in ({"tuning": Tuning(float8="row")}, {"lora": LoraSettings(rank=2, base_bits=4)}):
        Rank(ALONE, Setup(folder, dtype=torch.bfloat16, **options)).step(unequal_documents()[:1])
    assert len({name for name, _ in calls}) >= 14

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", lambda *_, **__: launches.append(1))
    monkeypatch.setattr(
        "paceline.kernels.gpu.adamw.on_device", lambda x, _: launches.append(1) or x
    )
    for (name, declared), given in calls.items():
        launches.clear()
        with Counting(lambda *_: launches.append(1)):
            KERNELS[name].triton()(*given)
        assert len(launches) == declared, name
