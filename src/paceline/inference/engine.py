"""The generation engine."""

import dataclasses
import logging
import os
import secrets
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from paceline.inference.batching import Batching
from paceline.inference.completion import Completion, RequestState
from paceline.inference.options import BadRequest, EngineSettings, Sampling
from paceline.inference.runner import Runner
from paceline.inference.sizing import require_fit
from paceline.inference.tensor_parallel import TensorParallelWorkers
from paceline.inference.vocabulary import Prompt, Vocabulary, is_chat, too_long
from paceline.model.adapter_base import AdapterBase, require_trained_on
from paceline.model.adapter_file import AdapterFile, open_adapter
from paceline.model.causal_lm import ModelArgs
from paceline.model.hf.loading import inspected
from paceline.model.weight_files import WeightFiles
from paceline.runtime.backend import DTYPES, backend_of, local_device
from paceline.runtime.world import require_gpus
from paceline.spec.errors import UserError, require_extra, suggest
from paceline.spec.model.source import (
    ModelSource,
    locate_adapter,
    locate_model,
    locate_with_adapter,
)

_Path = str | os.PathLike[str]
logger = logging.getLogger(__name__)


class _Model(NamedTuple):
    adapter: AdapterFile | None
    vocabulary: Vocabulary


class Engine(Batching):
    """Generates from a model, with continuous batching over a paged cache.

    `generate` runs prompts to their end, while `submit` and `step` stream their tokens. Use it
    from one thread, and `close` it or make it in a `with` block.
    """

    def __init__(
        self,
        model: _Path,
        settings: EngineSettings | None = None,
        adapters: Mapping[str, _Path] | None = None,
    ) -> None:
        """Load a Hub name, a model folder or a run folder. An adapter's base is loaded too.

        `adapters` maps names to LoRA adapters. For QLoRA, the base is quantized as in training.
        """
        settings, device = settings or EngineSettings(), local_device()
        require_gpus(settings.devices)
        base, adapter = locate_with_adapter(os.fspath(model))
        if not base.spec.is_native:
            require_extra("transformers", f"A {base.spec.family} model")
        self._spec = spec = (base := inspected(base)).spec
        for notice in spec.notices:
            logger.warning("%s", notice)
        fastest = backend_of(device).fastest_precision
        precision = fastest if settings.precision == "auto" else settings.precision
        self._asked_bits = settings.weight_bits
        named = {name: locate_adapter(os.fspath(each)) for name, each in (adapters or {}).items()}
        widths = (AdapterBase.of(each).bits for each in (adapter, *named.values()) if each)
        self._bits = settings.weight_bits or next(filter(None, widths), None)
        settings = dataclasses.replace(settings, weight_bits=self._bits)
        require_fit(spec, settings, precision)
        self._base = self._weights = base
        self._models: dict[str | None, _Model] = {}
        """The adapters by name. None is the engine's own model."""
        self._models[None] = self._open(adapter, base)
        for name, each in named.items():
            self._models[name] = self._open(each, base)
        files = self._checked(base)
        own = None if spec.is_native else files  # which it loads a few tensors from as it is built
        args = ModelArgs(spec, DTYPES[precision], source=base, weights=own, takes_adapters=True)
        self._workers = workers = TensorParallelWorkers(
            args, settings.weight_bits, settings.devices
        )
        self._close = weakref.finalize(self, workers.close)
        workers.call(Runner.load, files)
        super().__init__(workers.runner, spec, settings, call=workers.call)
        workers.call(Runner.make_cache, self.sizes)

    @property
    def adapters(self) -> list[str]:
        """The names of the adapters that have been added."""
        return [name for name in self._models if name is not None]

    def vocabulary(self, adapter: str | None = None) -> Vocabulary:
        return self._models[adapter].vocabulary

    def add_adapter(self, name: str, adapter: _Path) -> None:
        """Register a LoRA adapter under this name, from a Hub name, a PEFT folder or a run folder.

        It is checked now, and loaded when a request asks for it. It replaces any adapter of that
        name, but running requests keep the old one.
        """
        self._models[name] = self._open(locate_adapter(os.fspath(adapter)), self._weights)

    def replace_weights(self, weights: _Path | Mapping[str, Tensor]) -> None:
        """Load a model with the same config, or some tensors by their Hugging Face names.

        An adapter's base is loaded too. The KV cache is emptied. Running completions continue with
        the new weights, and the adapter that they began with.
        """
        if isinstance(weights, Mapping):
            params, head = self._spec.params, self._spec.head.name
            shapes = {name: x.shape[:: -1 if x.is_transposed else 1] for name, x in params.items()}
            has_table = any(
                name in weights for name, x in params.items() if x.shape == self._spec.head.shape
            )
            skipped = head if head not in params and has_table else None
            given = {name: x.detach() for name, x in weights.items() if name != skipped}
            if unfit := [name for name, each in given.items() if shapes.get(name) != each.shape]:
                raise UserError(
                    f"The model has no tensor {unfit[0]} of that shape. Nothing was changed."
                )
            self._workers.call(Runner.load, given)
        else:
            base, adapter = locate_with_adapter(os.fspath(weights))
            files, model = self._checked(base), self._open(adapter, base)
            self._workers.call(Runner.load, files)
            self._models[None], self._weights = model, base
        self.scheduler.forget()

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        adapter: str | None = None,
    ) -> list[list[Completion]]:
        """Return `n` finished completions for each prompt: text, token ids or messages."""
        if isinstance(prompts, str) or is_chat(listed := list[Any](prompts)):
            raise UserError("generate takes a list of prompts, so put this one in a list.")
        requests = [self.prepare(each, sampling, adapter) for each in listed]
        results = [self.start(each) for each in requests]
        unfinished = {each for some in results for each in some}
        try:
            while unfinished:
                unfinished -= {each for each in self.step() if each.finish_reason}
        finally:
            self.cancel(unfinished)
        return results

    def submit(
        self, prompt: Prompt, sampling: Sampling | None = None, adapter: str | None = None
    ) -> list[Completion]:
        """Queue a prompt and return its `n` completions, which grow as `step` is called."""
        return self.start(self.prepare(prompt, sampling, adapter))

    def close(self) -> None:
        """End the engine's threads and processes, as leaving a `with` block does."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prepare(
        self, prompt: Prompt, sampling: Sampling | None, adapter: str | None
    ) -> list[RequestState]:
        """Validate and tokenize a request: the part of `submit` that another thread may do."""
        sampling, max_len = sampling or Sampling(), self.sizes.max_len
        if adapter not in self._models:
            hint = suggest(adapter or "", self.adapters) if self.adapters else ""
            message = f"There is no adapter {adapter!r}. {hint}".strip()
            raise BadRequest(message, "model", "model_not_found")
        file, vocabulary = self._models[adapter]
        ids, is_reply = vocabulary.encode(prompt, max_len), is_chat(prompt)
        if len(ids) + (sampling.max_tokens or 1) > max_len:
            more = f" and max_tokens is {sampling.max_tokens:,}" if sampling.max_tokens else ""
            param = "messages" if is_reply else "prompt"
            raise too_long(f"The prompt has {len(ids):,} tokens{more}", max_len, param)
        grammar = None if sampling.json_schema is None else vocabulary.grammar(sampling.json_schema)
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        request = sampling.max_tokens or max_len - len(ids), vocabulary, is_reply, file
        return [
            RequestState.begin(ids, sampling, (seed, choice), *request, grammar and grammar.copy())
            for choice in range(sampling.n)
        ]

    def warm_up(self) -> None:
        """Touch all of the KV cache and run a request, so that no user waits for either."""
        self._workers.call(Runner.make_cache, self.sizes, is_touched=True)
        self.scheduler.forget()
        self.generate([[0]], Sampling(max_tokens=min(2, self.sizes.max_len - 1)))
        self.scheduler.forget()

    def _open(self, adapter: Path | None, base: ModelSource) -> _Model:
        """Open an adapter, with its own chat template and stop tokens if its run gave it any."""
        file = open_adapter(adapter, self._spec) if adapter else None
        if file and adapter:
            require_trained_on(file, base)
            self._require_same_bits(adapter)
        if not (adapter and (adapter / "tokenizer.json").is_file()):
            return _Model(file, self._base_vocabulary)
        new = Vocabulary(dataclasses.replace(base, folder=adapter, original=base))
        known = (each.vocabulary for each in self._models.values())
        return _Model(file, next((x for x in known if x.identity == new.identity), new))

    def _require_same_bits(self, adapter: Path) -> None:
        known = AdapterBase.of(adapter)
        if known.bits and known.bits != self._bits:
            raise UserError(
                f"{adapter} was trained on a base of {known.bits} bits, and is another model on "
                f"this one. Run it with --weight-bits {known.bits}."
            )
        if not known.bits and self._bits and not self._asked_bits:
            raise UserError(
                f"{adapter} was trained on the exact base, which is rounded here for a QLoRA "
                f"adapter. Run them apart, or accept the loss with --weight-bits {self._bits}."
            )

    @cached_property
    def _base_vocabulary(self) -> Vocabulary:
        return Vocabulary(self._base)

    def _checked(self, source: ModelSource) -> WeightFiles:
        if inspected(source).spec != self._spec:
            raise UserError(f"{source.name} has another config.json than this engine's model.")
        files = WeightFiles(locate_model(source.name, source.revision, weights=True))
        files.require_complete()
        return files
