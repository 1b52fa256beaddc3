"""The base model that a LoRA adapter was trained on, as its file or its run records it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from paceline.model.adapter_file import AdapterFile
from paceline.model.weight_files import WeightFiles, wrong_base_error
from paceline.spec.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource, locate_model
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.run_file import load_settings
from paceline.spec.text_files import read_json_object

_DIGEST, _BITS = "paceline_base_digest", "paceline_base_bits"
_WIDTHS: dict[str | None, Literal[4, 8]] = {"4": 4, "8": 8}


@dataclass(frozen=True)
class AdapterBase:
    digest: str | None = None
    """A hash of the base's weights. None for an adapter that another program made."""
    bits: Literal[4, 8] | None = None
    """The bits that the base was quantized to, under QLoRA."""

    @classmethod
    def of(cls, adapter: Path) -> "AdapterBase":
        with suppress(OSError, SafetensorError), safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
            if _DIGEST in (metadata := file.metadata() or {}):
                return cls(metadata[_DIGEST], _WIDTHS.get(metadata.get(_BITS)))
        # Format 1 has these only in the run's own files.
        if not ((run := RunFolder(adapter.parent)).holds_run and adapter == run.model_dir):
            return cls()
        settings = load_settings(run.settings_file)
        named = read_json_object(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
        # A run that has gone on since this result may have taken another base.
        is_same = run.is_finished or settings.model.name == named
        return cls(
            run.plan()["digests"].get("weights") if is_same else None, settings.lora.base_bits
        )

    @property
    def metadata(self) -> dict[str, str]:
        """Metadata for the adapter's safetensors header, which PEFT ignores."""
        facts = {_DIGEST: self.digest, _BITS: self.bits}
        return {key: str(value) for key, value in facts.items() if value}


def require_trained_on(adapter: AdapterFile, base: ModelSource) -> None:
    """Refuse a base that differs from what the adapter records of it."""
    digest = AdapterBase.of(adapter.path.parent).digest
    if not (digest or adapter.base_tables):
        return
    files = WeightFiles(locate_model(base.name, base.revision, weights=True))
    for name, copy in adapter.base_tables.items():
        own = files.whole(name if name in files.places else base.spec.embedding.name)
        if not own.bfloat16().equal(adapter.read(copy).to(own.dtype).bfloat16()):
            raise wrong_base_error(base.name)
    if digest not in (None, files.digest()):
        raise wrong_base_error(base.name)
