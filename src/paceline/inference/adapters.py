"""Load LoRA adapters in the background, while batches run."""

from collections.abc import Collection, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from paceline.inference.adapter_files import AdapterFile
from paceline.model.layers import Linear
from paceline.runtime import cpu
from paceline.runtime.backend import backend_of
from paceline.spec.errors import UserError

MOST_IDLE = 16
"""The most adapters that stay loaded while no request uses them."""


class Factors(NamedTuple):
    """The LoRA matrices of one linear layer, which may be merged. It adds `x @ a @ b`."""

    a: Tensor
    b: Tensor


LayerFactors = dict[Linear, Factors]


class AdapterWeights(NamedTuple):
    factors: LayerFactors
    rows: dict[str, Tensor]
    """The trained rows (tokens, hidden) for each entry of `AdapterFile.rows`."""


class _Copies(NamedTuple):
    host: Future[AdapterWeights]
    device: Future[AdapterWeights]


class AdapterCache:
    """An LRU cache of this rank's shards of LoRA adapters."""

    def __init__(self, decoder: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._layers = [each for each in decoder.modules() if isinstance(each, Linear)]
        self._device, self._dtype, self._stream = device, dtype, backend_of(device).side_stream()
        self._reader = ThreadPoolExecutor(1, "adapter-reader")
        self._mover = ThreadPoolExecutor(1, "adapter-mover")
        self._loaded: dict[Hashable, _Copies] = {}
        """Least recently used first."""

    def fetch(self, adapter: AdapterFile) -> Future[AdapterWeights]:
        """Start loading the adapter, if need be. It can be used once the future is done."""
        if (copies := self._loaded.pop(adapter, None)) is None:
            host = self._reader.submit(self._read, adapter)
            copies = _Copies(host, self._mover.submit(lambda: self.move(host.result())))
        self._loaded[adapter] = copies
        return copies.host

    def weights(self, adapter: AdapterFile) -> AdapterWeights:
        """The adapter's weights on the device, or on the host until that copy is done."""
        host, device = self.fetch(adapter), self._loaded[adapter].device
        return device.result() if device.done() and not device.exception() else host.result()

    def trim(self, in_use: Collection[Hashable]) -> None:
        for adapter in [each for each in self._loaded if each not in in_use][:-MOST_IDLE]:
            self.drop(adapter)

    def drop(self, adapter: Hashable) -> None:
        self._loaded.pop(adapter, None)

    def move(self, weights: AdapterWeights) -> AdapterWeights:
        with self._stream.in_use():  # a copy from pageable memory blocks until it is done
            factors = {
                layer: Factors(*(x.to(self._device) for x in each))
                for layer, each in weights.factors.items()
            }
            return AdapterWeights(
                factors, {name: x.to(self._device) for name, x in weights.rows.items()}
            )

    def close(self) -> None:
        for each in (self._reader, self._mover):
            each.shutdown(cancel_futures=True)

    def _read(self, adapter: AdapterFile) -> AdapterWeights:
        try:
            if adapter.path.stat().st_mtime_ns != adapter.changed_ns:
                raise UserError(
                    "The adapter's file has changed. Add it again, or restart the server."
                )
            with safe_open(adapter.path, "pt") as file:
                found = {layer: self._factors(layer, adapter, file) for layer in self._layers}
                rows = {name: file.get_tensor(x.tensor) for name, x in adapter.rows.items()}
        except (OSError, SafetensorError):
            raise UserError("The adapter's file can no longer be read.") from None
        finally:
            cpu.release_omp_threads()
        factors = {layer: each for layer, each in found.items() if each}
        return AdapterWeights(factors, {name: x.to(self._dtype) for name, x in rows.items()})

    def _factors(self, layer: Linear, adapter: AdapterFile, file: Any) -> Factors | None:
        """One layer's LoRA matrices. For merged layers, A is stacked and B is block-diagonal."""
        a_parts, b_parts = [], []
        for shard in layer.slices["weight"]:
            rows, columns = shard.index
            if shard.name in adapter.layers:
                a, b, scale = adapter.layers[shard.name]
                a_parts.append(file.get_slice(a)[:, columns].float())
                b_parts.append(file.get_slice(b)[rows].float().T * scale)
            else:
                b_parts.append(torch.zeros(0, shard.shape[0]))
        if not a_parts:
            return None
        return Factors(
            torch.cat(a_parts).to(self._dtype).T, torch.block_diag(*b_parts).to(self._dtype)
        )
