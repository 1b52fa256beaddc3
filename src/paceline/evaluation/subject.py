"""Find what is to be evaluated, and load it into a model."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from paceline.checkpoint.finding import NoCheckpoint, find_checkpoint
from paceline.checkpoint.reader import Checkpoint
from paceline.checkpoint.run_state import RunState, model_files
from paceline.checkpoint.stored_model import open_base
from paceline.data.tokenization.changed_model import folder_of
from paceline.inference.adapter_files import AdapterFile, open_adapter
from paceline.model.adapter_base import AdapterBase
from paceline.model.slices import TensorSlice
from paceline.model.weight_files import WeightFiles, wrong_base_error
from paceline.parallel.model import ParallelModel
from paceline.spec.errors import CheckpointError, UserError
from paceline.spec.model.source import locate_with_adapter
from paceline.spec.settings.run_file import FIELDS, override, values_of
from paceline.spec.settings.sections import DEFAULT_SEQ_LEN, LoraSettings, RunSettings
from paceline.train.module import TrainModule


@dataclass(frozen=True)
class Subject:
    """What is evaluated: the model in the settings, with any checkpoint or adapter over it."""

    settings: RunSettings
    """The settings of a run that has such a model."""
    checkpoint: Checkpoint | None = None
    adapter: AdapterFile | None = None

    @classmethod
    def find(cls, settings: RunSettings, step: int | str | None) -> "Subject":
        """Find the model. A run's checkpoint is preferred to its export, which may be rounded."""
        name = settings.model.name
        try:
            return cls._stored(settings, find_checkpoint(name, step))
        except NoCheckpoint:
            if step is not None or "://" in name:
                raise
        settings = override(settings, {f"lora.{key}": x for key, x in LoraSettings()})
        if settings.model.revision:
            return cls(settings)
        base, folder = locate_with_adapter(name)
        if folder is None or not base.spec.is_native:
            return cls(settings)
        AdapterBase.of(folder).require(base)
        values = {"model.name": base.name, "model.revision": base.revision}
        if (template := folder / "chat_template.jinja").is_file():
            values["model.chat_template"] = settings.model.chat_template or str(template)
        return cls(override(settings, values), adapter=open_adapter(folder, base.spec))

    @classmethod
    def _stored(cls, settings: RunSettings, checkpoint: Checkpoint) -> "Subject":
        if (state := RunState.of(checkpoint)) is None:
            raise UserError(f"{checkpoint.name} is not of a Paceline run. Export it first.")
        run, files = state.settings, model_files(checkpoint)
        values = {name: x for name, x in values_of(run).items() if name.startswith("lora.")}
        # These choose the targets. A length that the run took by default is no reason to cut rows.
        length = run.data.seq_len, run.data.long_rows
        is_default = run.data.long_rows == "refuse" or length == (DEFAULT_SEQ_LEN, "cut")
        for key in ("turns", "raw_prompts", *(() if is_default else ("seq_len", "long_rows"))):
            if getattr(settings.data, key) == FIELDS[f"data.{key}"].default:
                values[f"data.{key}"] = getattr(run.data, key)
        described = folder_of(files, settings.data)
        if not run.lora.rank:
            values |= {"model.name": str(described), "model.revision": None}
            values |= {"model.from_scratch": True, "model.new_tokens": ()}
            return cls(override(settings, values), checkpoint)
        if not (run.model.revision or Path(run.model.name).is_dir()):
            raise UserError(
                f"The adapter's base, {run.model.name}, is gone. If it has moved, evaluate what "
                "`paceline export --merge --model BASE` makes."
            )
        base = open_base(run, run.model.name, run.model.revision)
        if WeightFiles(base).digest() != state.digests["weights"]:
            raise wrong_base_error(base.name)
        for key in ("name", "revision", "new_tokens", "rope", "context"):
            values[f"model.{key}"] = getattr(run.model, key)
        if "chat_template.jinja" in files and not settings.model.chat_template:
            values["model.chat_template"] = str(described / "chat_template.jinja")
        return cls(override(settings, values), checkpoint)

    def load(self, module: TrainModule) -> None:
        model = module.model
        if self.adapter:
            self._load_merged(model, self.adapter)
        elif not model.stages[0].is_loaded:
            model.load_initial_weights(only_frozen=self.checkpoint is not None)
        try:
            if self.checkpoint:
                self.checkpoint.read(module.state_dict())
        except CheckpointError as error:
            raise UserError(str(error)) from None

    def _load_merged(self, model: ParallelModel, adapter: AdapterFile) -> None:
        tensors, bits = load_file(adapter.path), AdapterBase.of(adapter.path.parent).bits

        def write(shard: TensorSlice, into: Tensor) -> None:
            assert model.args.weights is not None
            whole = model.args.weights.read_rounded(shard.quantized(bits))
            if shard.name in adapter.layers:
                (a, b, scale), (rows, columns) = adapter.layers[shard.name], shard.index
                whole.addmm_(tensors[b][rows].float(), tensors[a][:, columns].float(), alpha=scale)
            if own := adapter.rows.get(shard.param.module):
                for token, row in zip(own.ids, tensors[own.tensor], strict=True):
                    if token in shard.region[0]:
                        whole[token - shard.region[0].start] = row[shard.index[1]]
            into.copy_(whole)

        model.fill(write)
