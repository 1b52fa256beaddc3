"""Build Paceline's model and take steps with it, on one rank or on each of several."""

from dataclasses import dataclass, field

import torch

from paceline import api
from paceline.checkpoint.assemble import Assembly
from paceline.data.loading.batches import Batcher, MicroBatch
from paceline.kernels.attention import PackedAttention
from paceline.model.context import Context, rotation_for
from paceline.model.decoder import Decoder
from paceline.model.foreign import ForeignModel
from paceline.model.initialise import initialise
from paceline.model.pieces import Piece, stacks, unstack
from paceline.model.weight_files import WeightFiles
from paceline.parallel.model import ParallelModel
from paceline.parallel.tuning import Tuning
from paceline.planner.cost.flops import FlopCounter
from paceline.planner.layouts import given_layout
from paceline.planner.pipeline.stages import cut_stages
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.model.source import locate_model
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import LoraSettings, OptimizerSettings, ParallelSettings
from paceline.train.objectives import next_token
from paceline.train.optimizer import Optimizer
from paceline.train.step import train_step

ALONE = World(torch.device("cpu"))


@dataclass
class Setup:
    folder: object
    lora: LoraSettings = field(default_factory=LoraSettings)
    budget: int = 48
    dtype: torch.dtype = torch.float32
    from_scratch: bool = False
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    parallel: dict = field(default_factory=dict)
    balance_weight: float = 0.0
    offload: bool = False
    tuning: Tuning = field(default_factory=Tuning)


class Rank:
    def __init__(self, world, setup, fills=True):
        self.world, self.source = world, locate_model(str(setup.folder), weights=True)
        shape = self.source.architecture
        parallel = ParallelSettings(**{"layout": f"fsdp={world.size}"} | setup.parallel)
        layout, self.setup = given_layout(parallel, world.size, shape), setup
        stages = cut_stages([1] * shape.n_layers, 1, layout.pp * parallel.chunks)
        is_own = isinstance(shape, Architecture)
        self.model = ParallelModel(
            shape if is_own else ForeignModel(self.source, setup.dtype, None),
            setup.dtype,
            setup.lora,
            world,
            parallel,
            stages,
            setup.tuning,
        )
        if is_own and fills:
            self.model.fill(lambda piece, into: into.fill_(torch.nan))  # nothing may stay unloaded
            self.model.fill(_first_values(self.source, setup.from_scratch))
        self.batcher = Batcher(FlopCounter(shape, setup.lora), setup.budget, layout, world.rank)
        self.optimizer = Optimizer(self.model.trained, setup.optimizer, setup.offload)

    def objective(self, batch):
        return next_token(batch, self.setup.balance_weight)

    def gradients(self, examples):
        """The loss, the gradient's norm and, on rank 0, every gradient by its name."""
        batch = self.batcher(examples)
        loss = self.model.forward_backward(batch.micro_batches, self.objective(batch)).loss
        norm = self.model.gradient_norm()
        gradients = dict(Assembly(self.model.gradients(), self.world))
        self.model.zero_grad()
        return loss.item(), norm.item(), gradients

    def step(self, examples, lr=1e-3, objective=None):
        batch = self.batcher(examples)
        objective = objective or self.objective(batch)
        return train_step(self.model, self.optimizer, batch, objective, lr)

    def weights(self):
        unpacked = (held for held in self.model.weights() if not held[0].packing)
        return dict(Assembly(unpacked, self.world))

    def state(self):
        moments = [each.clone() for pair in self.optimizer.moments.values() for each in pair]
        return [values.clone() for _, values in self.model.weights()] + moments


def _first_values(source, from_scratch):
    """Unlike a real run's, these adapters start with a B that is not zero."""
    files = WeightFiles(source)

    def write(piece, into):
        if piece.is_adapter:
            initialise(Piece(piece.name, piece.full_shape, piece.region, "normal"), into, 0, 0.1)
        elif from_scratch:
            initialise(piece, into, 0, 0.02)
        else:
            files.read(piece, into)

    return write


def logits(folder, examples, dtype=torch.float32, lora=None):
    """Of all the examples, packed into one run of tokens."""
    source, batch = locate_model(str(folder), weights=True), MicroBatch.pack(examples)
    decoder = Decoder(source.architecture, dtype, lora or LoraSettings()).to_empty(device="cpu")
    write = _first_values(source, from_scratch=False)
    for parameter, pieces in stacks(decoder):
        for held in unstack(pieces, parameter.detach().fill_(torch.nan)):
            write(*held)
    rotation = rotation_for(source.architecture.rope, batch.lengths, ALONE.device)
    attention = PackedAttention(batch.lengths, ALONE.device)
    context = Context(
        rotation, attention, lambda hidden, head: hidden.float() @ head.weight.float().T
    )
    with torch.no_grad():
        return decoder(torch.from_numpy(batch.tokens), context)


def settings(model, data, out="", **values):
    """Keywords are settings with `__` for the dot."""
    given = {"model.name": str(model), "data.train": str(data), "output.dir": str(out)}
    given |= {"training.precision": "fp32"}
    return api.load_settings(None, given | {k.replace("__", "."): v for k, v in values.items()})


def train(model, data, out, **values):
    api.train(settings(model, data, out, **values))
    return RunFolder(out)
