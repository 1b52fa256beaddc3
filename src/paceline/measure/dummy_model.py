"""Paceline's decoder with synthetic weights and tokens, to be timed or profiled."""

import numpy as np
import torch
from torch import Tensor

from paceline.data.loading.batches import Batch, MicroBatch
from paceline.data.loading.example import Example
from paceline.kernels.gradients import GradientSink
from paceline.model.causal_lm import ModelArgs
from paceline.model.decoder import Decoder
from paceline.model.forward_batch import MatmulOptions
from paceline.parallel.inputs import prepare_inputs
from paceline.parallel.loss import CrossEntropy, LossHead
from paceline.parallel.mesh import Mesh
from paceline.runtime.world import World
from paceline.spec.cluster.layout import Layout


class DummyModel:
    """A decoder, and one document in which every token is a target."""

    def __init__(self, args: ModelArgs, tokens: int, device: torch.device) -> None:
        self.decoder = Decoder(args)
        self.decoder.allocate(device)
        self.decoder.choose_kernels()
        generator = torch.Generator(device).manual_seed(0)
        for parameter in self.decoder.parameters():
            parameter.detach().uniform_(-0.03, 0.03, generator=generator)
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        for buffer in self.decoder.buffers():
            buffer.fill_(1)
        ids = np.random.default_rng(0).integers(args.spec.vocab_size, size=tokens)
        batch = MicroBatch.pack([Example(ids, np.roll(ids, -1), [tokens])])
        mesh, sink = Mesh(Layout(), World(device)), GradientSink()
        self._inputs = prepare_inputs(self.decoder, batch, mesh, MatmulOptions(sink))
        self._head = LossHead(CrossEntropy(Batch([batch], tokens, tokens, 0)), mesh, sink=sink)

    def loss(self) -> Tensor:
        tokens, batch, targets, _ = self._inputs
        return self._head(self.decoder(tokens, batch), self.decoder.output_layer(), targets)
