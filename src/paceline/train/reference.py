"""The log-probabilities that the starting model gives each pair, kept in the run folder."""

import json
import logging
import zipfile
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from paceline.train.job import Job

FORMAT = 1

logger = logging.getLogger(__name__)


class ReferenceFile:
    """It only saves time: one that is lost, damaged or of other inputs is made again."""

    def __init__(self, job: Job) -> None:
        settings, held_out = job.settings, job.data.eval
        self._path = job.folder.reference_file
        self._rows = len(job.data.train) + len(held_out or ())
        inputs = {
            **job.digests,
            "format": FORMAT,
            "held_out": held_out and held_out.digest,
            "seed": settings.model.from_scratch and settings.training.seed,
            "rounding": [settings.training.precision, settings.lora.base_bits],
        }
        self._inputs = json.dumps(inputs, sort_keys=True)

    def read(self) -> NDArray[np.float64]:
        """(pairs, 2), with NaN where it is not known. Those of `--eval-data` come last."""
        faults = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with suppress(*faults), np.load(self._path) as stored:
            if str(stored["inputs"]) == self._inputs:
                return np.array(stored["log_probs"]).reshape(self._rows, 2)
        return np.full((self._rows, 2), np.nan)

    def write(self, log_probs: NDArray[np.float64]) -> None:
        partial = self._path.with_name(f".{self._path.name}")
        try:
            np.savez(partial, inputs=self._inputs, log_probs=log_probs)
            partial.replace(self._path)
        except OSError as error:
            logger.warning("%s was not written: %s.", self._path, error.strerror)
