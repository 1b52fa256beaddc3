"""Continuous batching: one step for all the completions under way."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

from paceline.inference import scheduler
from paceline.inference.adapters import AdapterCache
from paceline.inference.completion import Completion, Ending, RequestState
from paceline.inference.options import EngineSettings
from paceline.inference.pages import PageTree
from paceline.inference.runner import Runner
from paceline.inference.sampling import sample
from paceline.inference.sizing import size_cache
from paceline.inference.states import States
from paceline.inference.window_pages import WindowPages
from paceline.model.adapter_file import AdapterFile
from paceline.runtime.backend import backend_of
from paceline.spec.model.model import ModelSpec

_ADAPTER_WAIT_S = 0.005


class Batching:
    """The engine's core loop, on token ids. RL samples with it too."""

    def __init__(
        self,
        runner: Runner,
        spec: ModelSpec,
        settings: EngineSettings,
        batches_kept: int = 4,
        call: Callable[..., Any] | None = None,
    ) -> None:
        """Size the KV cache, which the caller allocates. `call` runs a method on every rank."""
        self._runner = runner
        self._call = call or (lambda method, *arguments: method(runner, *arguments))
        is_gpu, free_bytes = backend_of(runner.device).kind == "gpu", self._call(Runner.free_bytes)
        self.sizes = size_cache(
            spec, settings, runner.cache_costs, free_bytes, is_gpu, batches_kept
        )
        self._failed: dict[Hashable, str] = {}
        sizes, is_shared = self.sizes, settings.prefix_cache and runner.is_paged
        states = sizes.states if runner.is_paged else sizes.max_batch  # whose slots name sequences
        self.scheduler = scheduler.Scheduler(
            PageTree(sizes.pages, is_shared),
            sizes.max_batch,
            sizes.batch_tokens,
            partial(_is_loaded, runner.adapters, self._failed),
            WindowPages(sizes.window_pages, sizes.window) if sizes.window else None,
            States(states, is_shared) if states else None,
        )
        self._progress: dict[scheduler.Sequence, RequestState] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._progress)

    def start(self, request: Sequence[RequestState]) -> list[Completion]:
        for each in request:
            self._progress[each.sequence] = each
            self.scheduler.add(each.sequence)
        return [each.completion for each in request]

    def step(self) -> list[Completion]:
        """Run one batch, and return the completions that have grown or ended."""
        sequences, batch = self.scheduler.schedule()
        changed = self._fail_unloadable()
        if not sequences:
            waiting = (x.adapter for x in self.scheduler.waiting)
            loads = [self._runner.adapters.fetch(x) for x in waiting if isinstance(x, AdapterFile)]
            wait(loads[:1], _ADAPTER_WAIT_S)
            return changed
        try:
            logits = self._call(Runner.run, batch)
        except BaseException:  # its pages may be half written, so all is computed anew
            self.scheduler.forget()
            raise
        self.scheduler.commit(sequences, batch)
        pairs = zip(sequences, batch.segments, strict=True)
        due = [self._progress[x] for x, segment in pairs if segment.is_last]
        choices = sample(logits, [each.draw() for each in due]) if due else []
        for progress, choice in zip(due, choices, strict=True):
            progress.take(choice)
        self._retire([each for each in due if each.completion.finish_reason])
        return changed + [each.completion for each in due]

    def cancel(self, completions: Iterable[Completion]) -> None:
        """End those of the completions that are unfinished, and free their part of the cache."""
        chosen = set(completions)
        self._end([x for x in self._progress.values() if x.completion in chosen], "cancelled")

    def _fail_unloadable(self) -> list[Completion]:
        ended = []
        while self._failed:
            adapter, error = self._failed.popitem()
            self._runner.adapters.drop(adapter)
            failed = [self._progress[x] for x in self.scheduler.waiting if x.adapter == adapter]
            self._end(failed, "error", error)
            ended += [each.completion for each in failed]
        return ended

    def _end(self, requests: list[RequestState], reason: Ending, error: str | None = None) -> None:
        for each in requests:
            each.end(reason, error)
        self._retire(requests)

    def _retire(self, requests: list[RequestState]) -> None:
        for each in requests:
            self.scheduler.remove(each.sequence)
            del self._progress[each.sequence]
        if any(each.sequence.adapter for each in requests):
            self._call(Runner.trim_adapters, {each.adapter for each in self._progress})


def _is_loaded(cache: AdapterCache, failed: dict[Hashable, str], adapter: Hashable) -> bool:
    if not isinstance(adapter, AdapterFile):
        return True
    load = cache.fetch(adapter)
    if load.done() and (error := load.exception()):
        failed[adapter] = str(error)
    return load.done() and adapter not in failed
