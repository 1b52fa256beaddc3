"""Paceline's decoder with made-up weights and tokens, to be timed or profiled."""

import numpy as np
import torch
from torch import Tensor

from paceline.data.loading.batches import MicroBatch
from paceline.kernels.flash_attention import choose_attention
from paceline.kernels.gradients import GradientSink
from paceline.kernels.loss import negative_log_likelihood
from paceline.model.decoder import Decoder
from paceline.parallel.inputs import Inputs, Objective
from paceline.parallel.mesh import Mesh
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.cluster.layout import Layout
from paceline.spec.settings.sections import LoraSettings


def specimen(
    shape: Architecture, dtype: torch.dtype, lora: LoraSettings, tokens: int, device: torch.device
) -> tuple[Decoder, tuple[Tensor, object]]:
    """The model, and its inputs for one document in which every token is a target."""
    decoder = Decoder(shape, dtype, lora).to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)
    for parameter in decoder.parameters():
        parameter.detach().uniform_(-0.03, 0.03, generator=generator)
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    ids = np.random.default_rng(0).integers(shape.vocab_size, size=tokens)
    batch = MicroBatch(ids, [tokens], np.arange(tokens), np.roll(ids, -1), filler=0)
    heads = (shape.n_heads, shape.n_kv_heads, shape.head_dim)
    attention = choose_attention(device, dtype, heads, shape.windows)
    inputs = Inputs(shape, Mesh(Layout(), World(device)), None, attention=attention)
    return decoder, inputs(
        batch, Objective(lambda _: negative_log_likelihood(1 / tokens)), GradientSink()
    )
