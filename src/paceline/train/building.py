"""Build a job's model on this rank, and give it the weights that the job starts from."""

from torch import Tensor

from paceline.data.loading.batches import Batcher
from paceline.model.foreign import ForeignModel
from paceline.model.initialise import initialise
from paceline.model.pieces import Piece
from paceline.parallel.model import ParallelModel
from paceline.planner.cost.flops import FlopCounter
from paceline.runtime.backend import DTYPES, backend_of
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.train.job import Job


def build(job: Job, world: World, is_frozen: bool = False) -> tuple[ParallelModel, Batcher, str]:
    """The model, what makes its batches, and in words whose modules it has.

    A model from transformers comes with its weights. The decoder needs `fill_with_first`.
    """
    settings, shape, training = job.settings, job.source.architecture, job.settings.training
    assert training.micro_batch_tokens is not None
    inner = shape if isinstance(shape, Architecture) else world.agree(lambda: _foreign(job))
    options = (settings.lora, world, settings.parallel, job.stages, job.tuning, is_frozen)
    model = ParallelModel(inner, DTYPES[training.precision], *options)
    can_fork = isinstance(shape, Architecture) and shape.rope.steady_positions >= job.data.seq_len
    batcher = Batcher(
        FlopCounter(job.costs.workload.shape, settings.lora),
        training.micro_batch_tokens,
        job.layout,
        world.rank,
        pads=isinstance(inner, ForeignModel) and not inner.packs,
        forks=can_fork and training.rows != "replies",
    )
    path = inner.describe() if isinstance(inner, ForeignModel) else "Paceline's own decoder"
    if model.attention and backend_of(world.device).kind == "gpu":
        path += f", with attention by {model.attention.name}"
    return model, batcher, path


def fill_with_first(model: ParallelModel, job: Job, only_frozen: bool = False) -> None:
    """Give it the weights that the run started from, or only those that no checkpoint has."""
    settings, shape = job.settings, job.source.architecture
    if not isinstance(shape, Architecture):
        model.fill(_foreign(job).read)
        return

    def write(piece: Piece, into: Tensor) -> None:
        if only_frozen and (piece.is_adapter or not settings.lora.rank):
            return
        if job.weights is None or (piece.is_adapter and not piece.is_new_rows):
            initialise(piece, into, settings.training.seed, shape.init_std)
        else:
            job.weights.read(piece, into)

    model.fill(write)


def _foreign(job: Job) -> ForeignModel:
    training = job.settings.training
    seed = training.seed if job.settings.model.from_scratch else None
    return ForeignModel(job.source, DTYPES[training.precision], seed, bool(training.balance_weight))
