"""Paceline's generation engine as a sampler, on one rank."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from paceline.data.tokenization.changed_model import open_model
from paceline.inference.batching import Batching
from paceline.inference.completion import Completion, Progress
from paceline.inference.options import EngineSettings, Sampling
from paceline.inference.runner import Runner
from paceline.inference.vocabulary import Vocabulary
from paceline.model.weight_files import WeightFiles
from paceline.rl.sampler import Report, Request, Sampled
from paceline.runtime.backend import DTYPES, backend_of
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.errors import RunError
from paceline.spec.settings.sections import RunSettings
from paceline.train.job import Job

MOST_AT_ONCE = 256
_STEPS_BETWEEN_REPORTS = 4


class Demand(NamedTuple):
    """What an engine is made from. It is small enough to send anywhere."""

    settings: RunSettings
    max_len: int
    max_batch: int

    @classmethod
    def of(cls, job: Job, engines: int) -> "Demand":
        data, rl = job.data, job.settings.rl
        longest = max(each.summary.longest_prompt for each in (data.train, data.held_out_part[0]))
        max_len = data.seq_len if rl.environment else min(longest + rl.max_tokens, data.seq_len)
        groups = int(data.order.batch_size * (1 + rl.tail_batching)) // engines + 1
        return cls(job.settings, max_len, min(max(groups * rl.group_size, 64), MOST_AT_ONCE))


class EngineSampler:
    def __init__(
        self, demand: Demand, world: World, tp: int = 1, shared: Mapping[str, Tensor] | None = None
    ) -> None:
        """It runs on the trainer's own weights if they are `shared`, and else needs `load`."""
        settings, lora = demand.settings, demand.settings.lora
        source = open_model(settings, weights=bool(lora.rank))
        shape = source.architecture
        assert isinstance(shape, Architecture)
        dtype = DTYPES[settings.training.precision]
        self._runner = Runner(shape, dtype, lora.base_bits, world, tp, lora, shared)
        if lora.rank and shared is None:
            self._runner.load(WeightFiles(source))
        backend_of(world.device).empty_cache()
        sizes = EngineSettings(max_len=demand.max_len, max_batch=demand.max_batch)
        self._batching = Batching(self._runner, shape, sizes, batches_kept=1)
        self._vocabulary, self._device = Vocabulary(source), world.device
        self._sampling = Sampling(temperature=settings.rl.temperature)
        self._numbers: dict[Completion, int] = {}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Some of the weights, by their Hugging Face names. The cache is emptied."""
        self._runner.load(tensors)
        self._batching.scheduler.forget()

    @contextmanager
    def with_cache(self) -> Iterator[None]:
        """Outside this, the cache's memory is the trainer's."""
        backend_of(self._device).empty_cache()
        self._runner.make_cache(self._batching.sizes.pages)
        try:
            yield
        finally:
            self._batching.cancel(self._numbers)
            self._numbers.clear()
            self._batching.scheduler.forget()
            self._runner.make_cache(0)
            backend_of(self._device).empty_cache()

    def advance(self, new: Sequence[Request], dropped: Collection[int]) -> list[Report]:
        batching, numbers = self._batching, self._numbers
        batching.cancel(given_up := [each for each, n in numbers.items() if n in dropped])
        for each in given_up:
            del numbers[each]
        for number, _, tokens, most, seed in new:
            progress = Progress.begin(tokens, self._sampling, (seed, 0), most, self._vocabulary)
            numbers[batching.start([progress])[0]] = number
        grown: dict[Completion, None] = {}
        for _ in range(_STEPS_BETWEEN_REPORTS):
            grown |= dict.fromkeys(batching.step() if batching.is_busy else ())
        return [self._report(each) for each in grown]

    def _report(self, completion: Completion) -> Report:
        tokens, reason = completion.tokens, completion.finish_reason
        if completion.error:
            raise RunError(f"Sampling failed. {completion.error} If it diverged, try a lower --lr.")
        if reason is None:
            return Report(self._numbers[completion], len(tokens), None)
        result = Sampled(tokens, completion.sampling_logprobs, has_stopped=reason == "stop")
        return Report(self._numbers.pop(completion), len(tokens), result)
