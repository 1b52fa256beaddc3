"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290).

The starting weights score every pair before step 1, so there is never a second model.
"""

import json
import logging
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from paceline.algorithms.preference import Floats, Pairs, PreferenceAlgorithm
from paceline.checkpoint.run_state import Progress
from paceline.data.loading.loader import DataLoader
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RunSettings
from paceline.train.inputs import RunInputs
from paceline.train.module import TrainModule

FORMAT = 1

logger = logging.getLogger(__name__)

_KEEP_EVERY_S = 60.0


class Dpo(PreferenceAlgorithm):
    @staticmethod
    def rewards(pairs: Pairs, settings: RunSettings) -> Tensor:
        return settings.dpo.beta * (pairs.log_probs - pairs.reference)

    @staticmethod
    def pair_loss(margins: Tensor, settings: RunSettings) -> Tensor:
        return -logsigmoid(margins)

    def reference(self, numbers: Sequence[int]) -> Floats:
        return self._reference[[*numbers]]

    def setup(self, model: TrainModule, data: DataLoader, progress: Progress) -> None:
        super().setup(model, data, progress)
        file = ReferenceFile(self.settings, self.inputs)
        self._reference = self.world.first(file.read)
        to_come = data.sampler.indices_after(progress.step)
        needed = np.array([*dict.fromkeys([*to_come, *self.held_out])], np.int64)
        if missing := needed[np.isnan(self._reference[needed, 0])].tolist():
            with model.initial_weights():
                self._score_reference(missing, file)

    def _score_reference(self, numbers: list[int], file: "ReferenceFile") -> None:
        is_first, done = self.world.rank == 0, 0
        began = kept = time.monotonic()
        if is_first:
            logger.info("Scoring %s pairs with the starting model.", f"{len(numbers):,}")
        for some, sums in self.score(numbers):
            self._reference[some], done = sums, done + len(some)
            if is_first and done < len(numbers) and time.monotonic() - kept > _KEEP_EVERY_S:
                logger.info("Scored %s.", f"{done:,}")
                file.write(self._reference)
                kept = time.monotonic()
        if is_first:
            file.write(self._reference)
            duration_s = time.monotonic() - began
            file.folder.record_event("reference_scored", pairs=done, duration_s=duration_s)


class ReferenceFile:
    """The reference's scores in the run folder. If lost, damaged or stale, they are made again."""

    def __init__(self, settings: RunSettings, inputs: RunInputs) -> None:
        self.folder, held_out = RunFolder.at(settings.output.dir), inputs.data.datasets.eval
        self._path = self.folder.reference_file
        self._rows = len(inputs.data.datasets.train) + len(held_out or ())
        facts = {
            **inputs.digests,
            "format": FORMAT,
            "held_out": held_out and held_out.digest,
            "seed": settings.model.from_scratch and settings.training.seed,
            "rounding": [settings.training.precision, settings.lora.base_bits],
        }
        self._inputs = json.dumps(facts, sort_keys=True)

    def read(self) -> Floats:
        """(pairs, 2), with NaN where it is not known."""
        faults = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with suppress(*faults), np.load(self._path) as stored:
            if str(stored["inputs"]) == self._inputs:
                return np.array(stored["log_probs"]).reshape(self._rows, 2)
        return np.full((self._rows, 2), np.nan)

    def write(self, log_probs: Floats) -> None:
        partial = self._path.with_name(f".{self._path.name}")
        try:
            np.savez(partial, inputs=self._inputs, log_probs=log_probs)
            partial.replace(self._path)
        except OSError as error:
            logger.warning("%s was not written: %s.", self._path, error.strerror)
