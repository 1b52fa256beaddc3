"""One rank's part of a model, with its caches and adapters."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.inference.adapters import AdapterCache
from paceline.inference.cache import CacheLayout, KvCache
from paceline.inference.captured import MOST_CAPTURED_ROWS, CapturedDecoder
from paceline.inference.mixing import LoraMixer
from paceline.inference.scheduler import SchedulerOutput, Segment
from paceline.inference.sizing import CacheCosts, Sizes
from paceline.inference.token_rows import adapter_embeddings, with_adapter_logits
from paceline.inference.window_pages import pages_for_window
from paceline.kernels.matmul import matmul
from paceline.kernels.quantization import values_of
from paceline.model.adapter_file import AdapterFile
from paceline.model.causal_lm import EngineStep, ModelArgs
from paceline.model.forward_batch import ForwardBatch, MatmulOptions
from paceline.model.hf import running
from paceline.model.hf.model import TransformersModel
from paceline.model.implementations import model_class
from paceline.model.request_adapters import RequestAdapters
from paceline.model.slices import LocalSlice, TensorSlice, fill, quantize, stacks, unstack
from paceline.model.weight_files import WeightFiles
from paceline.parallel.experts import apply_expert_parallel
from paceline.parallel.mesh import Mesh
from paceline.parallel.tensor import TensorParallel
from paceline.runtime import cpu
from paceline.runtime.backend import backend_of, indices_on
from paceline.runtime.world import World
from paceline.spec.cluster.layout import Layout
from paceline.spec.model.mixers import PAGE_TOKENS, LatentAttentionSpec
from paceline.spec.model.params import HEAD

Weights = WeightFiles | Mapping[str, Tensor]


class Runner:
    """Runs the batches that the scheduler makes. All ranks of a model make each call together."""

    def __init__(
        self,
        args: ModelArgs,
        bits: int | None,
        world: World,
        tp: int | None = None,
        shared: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Call `make_cache` next, and `load` unless a trainer's weights are `shared`.

        `tp` is the tensor-parallel size, by default all ranks. `args.lora` builds an adapter in.
        """
        spec, dtype, self._world, self.device = args.spec, args.dtype, world, world.device
        self._spec, self._dtype, self._tp = spec, dtype, (tp := tp or world.size)
        args = replace(args, is_frozen=True, device=world.device)
        self._model = model = model_class(spec)(args, range(spec.n_layers), True)
        for each in (each for each in model.parameters() if each.requires_grad):
            each.requires_grad_(False).data = each.data.to(dtype)
        if tp > 1:
            mesh = Mesh(Layout(dp=world.size // tp, tp=tp), world)
            TensorParallel(mesh, spec, sequence_parallel=False).apply(model)
            self._group = mesh.neighbours(tp)
            if spec.moe and spec.moe.experts % tp == 0:
                apply_expert_parallel(model, self._group)
        if bits:
            quantize(model, bits)
        if shared is not None:
            model.load_state_dict(shared, assign=True)
        model.allocate(world.device)
        self.adapters, self._mixer = (
            AdapterCache(model, spec, world.device, dtype),
            LoraMixer(world.device),
        )
        self.is_paged = model.mixers is not None
        """If not, each sequence is run by itself, with the cache that transformers keeps for it."""
        self._shaping = model.output_layer().shaping
        self._cache: KvCache | None = None
        self._sequences: dict[int, running.Sequence] = {}
        self._captured = CapturedDecoder(self._logits)
        # A graph would keep each matrix that is dequantized or widened, and cannot follow a router.
        is_plain = bits is None and (dtype == torch.float32 or cpu.is_fast_at_bf16())
        is_alone = backend_of(world.device).kind == "cpu" and tp == 1
        is_latent = any(isinstance(each.mixer, LatentAttentionSpec) for each in spec.kinds)
        self._can_capture = spec.is_native and is_plain and is_alone and not (spec.moe or is_latent)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Load weights in place. A mapping may be partial, and files never have an adapter."""

        def write(shard: TensorSlice, into: Tensor) -> None:
            if isinstance(weights, WeightFiles):
                weights.read(shard, into)
            else:
                whole = weights[shard.name]
                into.copy_((whole.T if shard.param.is_transposed else whole)[shard.index])

        def has(shard: TensorSlice) -> bool:
            if isinstance(weights, WeightFiles):
                return weights.has(shard.name)
            return shard.name in weights

        for shard, values in self.weights():
            if has(shard):
                fill(shard, values, write)

    def weights(self) -> list[LocalSlice]:
        return [x for weight, slices in stacks(self._model) for x in unstack(slices, weight.data)]

    def free_bytes(self) -> int:
        """The free memory of the rank that has least."""
        own = backend_of(self.device).free_memory_bytes(self._world.size)
        return min(self._world.gather(own))

    def cache_costs(self, max_len: int) -> CacheCosts:
        """For sequences of up to `max_len` tokens. What transformers caches is an estimate."""
        windows = [each.window or 0 for each in self._model.mixers or ()]
        short = [x for x in windows if pages_for_window(x) * PAGE_TOKENS < max_len]
        return self._cache_layout(max(short, default=0)).costs

    @torch.no_grad()
    def make_cache(self, sizes: Sizes | None, is_touched: bool = False) -> None:
        """Allocate or free the caches. A host commits its memory lazily, unless `is_touched`."""
        self._cache, self._sequences = None, {}  # the old ones go first
        if sizes and self.is_paged:
            layout = self._cache_layout(sizes.window)
            self._cache = KvCache(layout, sizes, self.device, is_touched)

    def trim_adapters(self, in_use: set[Hashable]) -> None:
        self.adapters.trim(in_use)

    @torch.inference_mode()
    def run(self, batch: SchedulerOutput) -> Tensor:
        """Return fp32 logits for each segment that `is_last`, valid until the next call."""
        if self._cache is None:
            hidden = [self._run_alone(each) for each in batch.segments]
            return self._transformed(torch.cat([self._project(each) for each in hidden]))
        self._cache.update(batch)
        if self._spec.is_native:
            return self._transformed(self._run_paged(self._cache, batch.segments))
        # transformers' layers may reorder their rows, so each call has one adapter for all of them.
        groups = groupby(batch.segments, lambda each: each.adapter)
        return self._transformed(torch.cat([self._run_paged(self._cache, [*x]) for _, x in groups]))

    def _cache_layout(self, window: int) -> CacheLayout:
        mixers = self._model.mixers or [each.mixer for each in self._spec.layers]
        return CacheLayout(mixers, self._tp, self._dtype, window)

    def _run_paged(self, cache: KvCache, segments: Sequence[Segment]) -> Tensor:
        device, files = (
            self.device,
            [x.adapter for x in segments if isinstance(x.adapter, AdapterFile)],
        )
        tokens = [token for each in segments for token in each.tokens]
        positions = [n for x in segments for n in range(x.start, x.start + len(x.tokens))]
        stops = accumulate(len(each.tokens) for each in segments)
        last = [stop - 1 for stop, each in zip(stops, segments, strict=True) if each.is_last]
        tables = {self._spec.embedding.name, self._spec.head.name}
        has_tables = any(each.rows or any(x in each.layers for x in tables) for each in files)
        is_small_decode = len(last) == len(tokens) <= MOST_CAPTURED_ROWS
        is_captured = self._can_capture and not has_tables and is_small_decode
        # Pad, so that a few graphs serve all small batches.
        padding = [0] * (-len(tokens) % (1 << (len(tokens) - 1).bit_length()) * is_captured)
        step = EngineStep(
            positions + padding,
            cache.attention(segments),
            cache.recurrence(segments),
            MatmulOptions(adapters=self._adapters_of(segments, len(padding))),
            adapter_embeddings(segments, self.adapters, device) if has_tables else None,
        )
        ids, inputs = indices_on(tokens + padding, device), self._model.prepare_step(step)
        if is_captured:
            return self._captured(ids, inputs)[: len(last)]
        hidden = self._model(ids, inputs).index_select(0, indices_on(last, device))
        if not has_tables:
            return self._project(hidden)
        ending = [each._replace(tokens=each.tokens[-1:]) for each in segments if each.is_last]
        logits = self._project(hidden, self._adapters_of(ending, 0))
        return with_adapter_logits(logits, hidden, segments, self.adapters)

    def _run_alone(self, segment: Segment) -> Tensor:
        """Its last hidden state (1, hidden); or no row, as a prompt waits until it is whole."""
        assert isinstance(self._model, TransformersModel)
        if not segment.start:
            self._sequences[segment.state] = running.Sequence()
        self._sequences[segment.state].tokens += segment.tokens
        if not segment.is_last:
            return self._model.output_layer().weight[:0].to(self._dtype)
        options = MatmulOptions(adapters=self._adapters_of([segment], 0))
        return self._model.last_state(self._sequences[segment.state], options)

    def _logits(self, ids: Tensor, inputs: ForwardBatch) -> Tensor:
        return self._project(self._model(ids, inputs))

    def _project(self, hidden: Tensor, adapters: RequestAdapters | None = None) -> Tensor:
        """(rows, hidden) to fp32 logits (rows, vocabulary)."""
        head = self._model.output_layer()
        logits = matmul(hidden, values_of(head.weight, None, hidden).T)
        if head.adapter:
            low, b = head.adapter.factors(hidden)
            logits.addmm_(low, b.T)
        for rows, own in adapters.runs if adapters else ():
            if HEAD in own:
                own[HEAD].add_to(logits[rows], hidden[rows])
        logits = self._gathered(logits.float())
        return logits if head.bias is None else logits.add_(head.bias)

    def _transformed(self, logits: Tensor) -> Tensor:
        temperature, cap = self._shaping
        logits = logits.div(cap).tanh_().mul_(cap) if cap else logits
        return logits if temperature == 1 else logits / temperature

    def _adapters_of(self, segments: Sequence[Segment], padding: int) -> RequestAdapters | None:
        if all(each.adapter is None for each in segments):
            return None
        sizes, weights = [], []
        for adapter, some in groupby(segments, lambda each: each.adapter):
            sizes.append(sum(len(each.tokens) for each in some))
            weights.append(
                self.adapters.weights(adapter).factors if isinstance(adapter, AdapterFile) else {}
            )
        sizes[-1] += padding
        return self._mixer(sizes, weights)

    def _gathered(self, logits: Tensor) -> Tensor:
        """The whole vocabulary's logits, from the ranks' parts, whose widths may differ by one."""
        size, vocabulary = self._tp, self._spec.vocab_size
        if size == 1 or not len(logits):
            return logits
        widths = np.diff(vocabulary * np.arange(size + 1) // size).tolist()
        own = torch.nn.functional.pad(logits, (0, max(widths) - logits.shape[1]))
        parts = [torch.empty_like(own) for _ in widths]
        dist.all_gather(parts, own, self._group)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
