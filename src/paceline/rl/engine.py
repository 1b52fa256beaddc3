"""Paceline's generation engine as a sampler, on one rank."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from paceline.data.loading.loader import DataLoader
from paceline.data.tokenization.changed_model import open_model
from paceline.inference.batching import Batching
from paceline.inference.completion import Completion, RequestState
from paceline.inference.options import EngineSettings, Sampling
from paceline.inference.runner import Runner
from paceline.inference.vocabulary import Vocabulary
from paceline.model.causal_lm import ModelArgs
from paceline.model.hf.loading import inspected
from paceline.model.slices import LocalSlice
from paceline.model.weight_files import WeightFiles
from paceline.rl.sampler import SampleOutput, SampleRequest
from paceline.runtime.backend import DTYPES, backend_of
from paceline.runtime.world import World
from paceline.spec.errors import RunError
from paceline.spec.settings.sections import RunSettings

MOST_AT_ONCE = 256
_DECODING_STEPS_AT_ONCE = 4


class SamplerConfig(NamedTuple):
    """The arguments that a sampler's engine is built from. It is cheap to pickle."""

    settings: RunSettings
    sizes: EngineSettings
    buffers: Mapping[str, Tensor]
    """The tensors that no step changes and that must stay in fp32, such as a router's biases."""

    @classmethod
    def of(
        cls, settings: RunSettings, data: DataLoader, engines: int, buffers: Mapping[str, Tensor]
    ) -> "SamplerConfig":
        datasets, rl, most = data.datasets, settings.rl, data.datasets.seq_len
        longest = max(x.summary.longest_prompt for x in (datasets.train, datasets.held_out_part[0]))
        groups = int(data.sampler.batch_size * (1 + rl.tail_batching)) // engines + 1
        max_len = most if rl.environment else min(longest + rl.max_tokens, most)
        max_batch = min(max(groups * rl.group_size, 64), MOST_AT_ONCE)
        return cls(settings, EngineSettings(max_len=max_len, max_batch=max_batch), buffers)


class EngineSampler:
    def __init__(
        self,
        config: SamplerConfig,
        world: World,
        tp: int = 1,
        shared: Mapping[str, Tensor] | None = None,
        spare_copies: int = 0,
    ) -> None:
        """The engine uses the trainer's own weights if they are `shared`. Call `wake` first."""
        settings, lora = config.settings, config.settings.lora
        source = inspected(open_model(settings, weights=not settings.model.from_scratch))
        files = None if settings.model.from_scratch else WeightFiles(source)
        args = ModelArgs(source.spec, DTYPES[settings.training.precision], lora, source, files)
        self._runner = Runner(args, lora.base_bits, world, tp, shared)
        if shared is None:
            self._runner.load(files if files and lora.rank else config.buffers)
        self.weights: list[LocalSlice] = [
            (shard, values)
            for shard, values in self._runner.weights()
            if (shard.param.is_adapter if lora.rank else shard.param.role != "buffer")
        ]
        """This rank's slices of the weights that train."""
        self.spares = [[x.new_empty(x.shape) for _, x in self.weights] for _ in range(spare_copies)]
        """Buffers for later versions of those weights, allocated before the KV cache is sized."""
        backend_of(world.device).empty_cache()
        self._batching = Batching(self._runner, source.spec, config.sizes, batches_kept=1)
        self._vocabulary, self._device = Vocabulary(source), world.device
        self._sampling = Sampling(temperature=settings.rl.temperature)
        self._numbers: dict[Completion, int] = {}

    def wake(self) -> None:
        """Allocate the KV cache."""
        backend_of(self._device).empty_cache()
        self._runner.make_cache(self._batching.sizes)

    def sleep(self) -> None:
        """Abort all requests, and free the KV cache."""
        self._batching.cancel(self._numbers)
        self._numbers.clear()
        self.reset_prefix_cache()
        self._runner.make_cache(None)
        backend_of(self._device).empty_cache()

    def reset_prefix_cache(self) -> None:
        self._batching.scheduler.forget()

    def step(self, new: Sequence[SampleRequest], aborted: Collection[int]) -> list[SampleOutput]:
        batching, numbers = self._batching, self._numbers
        batching.cancel(given_up := [each for each, n in numbers.items() if n in aborted])
        for each in given_up:
            del numbers[each]
        for number, _, tokens, most, seed in new:
            progress = RequestState.begin(tokens, self._sampling, (seed, 0), most, self._vocabulary)
            numbers[batching.start([progress])[0]] = number
        grown: dict[Completion, None] = {}
        for _ in range(_DECODING_STEPS_AT_ONCE):
            grown |= dict.fromkeys(batching.step() if batching.is_busy else ())
        return [self._output(each) for each in grown]

    def _output(self, completion: Completion) -> SampleOutput:
        tokens, reason = completion.tokens, completion.finish_reason
        if completion.error:
            raise RunError(f"Sampling failed. {completion.error} If it diverged, try a lower --lr.")
        if reason is None:
            return SampleOutput(self._numbers[completion], len(tokens))
        number, log_probs = self._numbers.pop(completion), completion.sampling_logprobs
        return SampleOutput(number, len(tokens), tokens, log_probs, reason != "stop")
