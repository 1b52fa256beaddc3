"""One rank's part of the decoder, with its KV cache and adapters."""

from collections.abc import Hashable, Mapping
from itertools import accumulate, groupby

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.inference.adapter_files import AdapterFile
from paceline.inference.adapters import AdapterCache
from paceline.inference.captured import MOST_CAPTURED_ROWS, CapturedDecoder
from paceline.inference.mixing import LoraMixer
from paceline.inference.scheduler import SchedulerOutput, Segment
from paceline.inference.token_rows import adapter_embeddings, with_adapter_logits
from paceline.kernels.matmul import matmul
from paceline.kernels.paged import PagedAttention, Span, decode
from paceline.model.causal_lm import ModelArgs
from paceline.model.decoder import Decoder
from paceline.model.forward_batch import ApplyAdapters, ForwardBatch, MatmulOptions, rotation_at
from paceline.model.slices import LocalSlice, TensorSlice, fill, quantize, stacks, unstack
from paceline.model.weight_files import WeightFiles
from paceline.parallel.experts import apply_expert_parallel
from paceline.parallel.mesh import Mesh
from paceline.parallel.tensor import TensorParallel
from paceline.runtime import cpu
from paceline.runtime.backend import backend_of, indices_on
from paceline.runtime.world import World
from paceline.spec.cluster.layout import Layout
from paceline.spec.model.layers import PAGE_TOKENS
from paceline.spec.model.model import ModelSpec
from paceline.spec.settings.sections import LoraSettings

Weights = WeightFiles | Mapping[str, Tensor]


class Runner:
    """Runs the batches that the scheduler makes. All ranks of a model make each call together."""

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        bits: int | None,
        world: World,
        tp: int | None = None,
        lora: LoraSettings | None = None,
        shared: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Call `make_cache` next, and `load` unless another decoder's weights are `shared`.

        `tp` is the tensor-parallel size, by default all ranks. `lora` builds an adapter in.
        """
        self._spec, self._dtype, self._world, self.device = spec, dtype, world, world.device
        self._tp = tp = tp or world.size
        decoder = Decoder(ModelArgs(spec, dtype, lora or LoraSettings()))
        self._decoder = decoder.requires_grad_(False).to(dtype)
        if tp > 1:
            mesh = Mesh(Layout(dp=world.size // tp, tp=tp), world)
            TensorParallel(mesh, spec, sequence_parallel=False).apply(decoder)
            self._group = mesh.neighbours(tp)
            if spec.moe and spec.moe.experts % tp == 0:
                apply_expert_parallel(decoder, self._group)
        if bits:
            quantize(decoder, bits)
        if shared is None:
            decoder.to_empty(device=world.device)
        else:
            decoder.load_state_dict(shared, assign=True)
        self.adapters = AdapterCache(decoder, world.device, dtype)
        self._mixer = LoraMixer(world.device)
        assert spec.rope is not None
        self._rope, self._frequencies = spec.rope, np.array([spec.rope.frequencies(0)], np.float32)
        (self._page,) = {(PAGE_TOKENS, *each.mixer.cache(tp)) for each in spec.kinds}
        self.page_bytes = spec.n_layers * int(np.prod(self._page)) * dtype.itemsize
        self._cache, self._captured = torch.empty(0), CapturedDecoder(self._logits)
        # A graph would keep each matrix that is dequantized or widened, and cannot follow a router.
        is_native = bits is None and (dtype == torch.float32 or cpu.is_fast_at_bf16())
        is_alone = backend_of(world.device).kind == "cpu" and tp == 1
        self._can_capture = is_native and is_alone and spec.moe is None

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Load weights in place. A mapping may be partial, and files never have an adapter."""

        def write(shard: TensorSlice, into: Tensor) -> None:
            if isinstance(weights, WeightFiles):
                weights.read(shard, into)
            else:
                into.copy_(weights[shard.name][shard.index])

        def has(shard: TensorSlice) -> bool:
            if isinstance(weights, WeightFiles):
                return not shard.param.is_adapter
            return shard.name in weights

        for shard, values in self.weights():
            if has(shard):
                fill(shard, values, write)

    def weights(self) -> list[LocalSlice]:
        return [x for weight, slices in stacks(self._decoder) for x in unstack(slices, weight.data)]

    def free_bytes(self) -> int:
        """The free memory of the rank that has least."""
        own = backend_of(self.device).free_memory_bytes(self._world.size)
        return min(self._world.gather(own))

    @torch.no_grad()
    def make_cache(self, pages: int, is_touched: bool = False) -> None:
        """Allocate the KV cache. A host commits its memory lazily, unless `is_touched`."""
        make = torch.zeros if is_touched else torch.empty
        size = (self._spec.n_layers, 1 + pages, *self._page)
        self._cache = torch.empty(0)  # the old one goes first
        self._cache = make(size, dtype=self._dtype, device=self.device)
        self._cache[:, 0] = 0
        # A kernel's first call is tested on a copy of its inputs, so make that with a small cache.
        zero = self._cache.new_zeros(1, dtype=torch.int64)
        for mixer in dict.fromkeys(each.mixer for each in self._spec.kinds):
            q = self._cache.new_zeros(1, mixer.heads // self._tp, mixer.head_dim)
            decode(q, self._cache[0, :1], zero, zero, zero + 1, mixer.window or 0)

    def trim_adapters(self, in_use: set[Hashable]) -> None:
        self.adapters.trim(in_use)

    @torch.inference_mode()
    def run(self, batch: SchedulerOutput) -> Tensor:
        """Return fp32 logits for each segment that `is_last`, valid until the next call."""
        self._prepare_pages(batch)
        segments, device = batch.segments, self._world.device
        tokens = [token for each in segments for token in each.tokens]
        positions = [n for x in segments for n in range(x.start, x.start + len(x.tokens))]
        stops = accumulate(len(each.tokens) for each in segments)
        last = [stop - 1 for stop, each in zip(stops, segments, strict=True) if each.is_last]
        with_rows = [x for x in segments if isinstance(x.adapter, AdapterFile) and x.adapter.rows]
        is_small_decode = len(last) == len(tokens) <= MOST_CAPTURED_ROWS
        is_captured = self._can_capture and not with_rows and is_small_decode
        # Pad, so that ranks can split an MoE's tokens, or a few graphs serve all small batches.
        multiple = 1 << (len(tokens) - 1).bit_length() if is_captured else self._tp
        padding = [0] * (-len(tokens) % multiple)
        places = np.array(positions + padding, np.float32)
        inputs = ForwardBatch(
            rotation_at(self._rope, places, self._frequencies, device),
            PagedAttention(self._cache, [Span(len(x.tokens), x.start, x.pages) for x in segments]),
            MatmulOptions(apply_adapters=self._adapter_hook(segments, len(padding))),
            embedded=adapter_embeddings(segments, self.adapters, device) if with_rows else None,
        )
        ids = indices_on(tokens + padding, device)
        if is_captured:
            return self._captured(ids, inputs)[: len(last)]
        hidden = self._decoder(ids, inputs).index_select(0, indices_on(last, device))
        logits = self._project(hidden)
        return with_adapter_logits(logits, hidden, segments, self.adapters) if with_rows else logits

    def _logits(self, ids: Tensor, inputs: ForwardBatch) -> Tensor:
        return self._project(self._decoder(ids, inputs))

    def _project(self, hidden: Tensor) -> Tensor:
        """(rows, hidden) to fp32 logits (rows, vocabulary)."""
        return self._gathered(matmul(hidden, self._decoder.output_layer().weight.T).float())

    def _prepare_pages(self, batch: SchedulerOutput) -> None:
        """Copy partial pages, and zero new ones: a mask would not hide an old NaN in them."""
        cache, device = self._cache, self.device
        sources, targets = ([each[side] for each in batch.copies] for side in (0, 1))
        copied = cache.index_select(1, indices_on(sources, device)) if sources else None
        if batch.fresh:
            cache.index_fill_(1, indices_on(batch.fresh, device), 0)
        if copied is not None:
            cache.index_copy_(1, indices_on(targets, device), copied)

    def _adapter_hook(self, segments: list[Segment], padding: int) -> ApplyAdapters | None:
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
