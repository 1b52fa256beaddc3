"""One training example: token ids, their labels, and the documents that they form."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NO_TARGET = -1


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]
    """What each position must predict, or `NO_TARGET`."""
    lengths: list[int]
    """The lengths of the packed documents, which do not attend to each other."""
    has_shared_prefix: bool = False
    """If so, the first document is a prefix that each later one continues and attends to."""

    @property
    def targets(self) -> list[int]:
        """The number of target tokens in each document."""
        return [int(np.count_nonzero(each != NO_TARGET)) for each in self._split(self.labels)]

    def with_shared_prefix(self) -> "Example":
        """The same targets in the same order, with the documents' common prefix held once.

        Each document must have a target. Tokens after its last target are dropped, as unused.
        """
        tokens, labels = self._split(self.tokens), self._split(self.labels)
        spans = [np.flatnonzero(each != NO_TARGET)[[0, -1]].tolist() for each in labels]
        shared = min(first for first, _ in spans)
        starts = np.stack([each[:shared] for each in tokens])
        shared = int(np.append((starts != starts[0]).any(0), True).argmax())
        parts = [(0, slice(shared))] * bool(shared)
        parts += [(number, slice(shared, last + 1)) for number, (_, last) in enumerate(spans)]
        return Example(
            np.concatenate([tokens[number][part] for number, part in parts]),
            np.concatenate([labels[number][part] for number, part in parts]),
            [part.stop - (part.start or 0) for _, part in parts],
            has_shared_prefix=bool(shared),
        )

    def _split(self, values: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        return np.split(values, np.cumsum(self.lengths)[:-1])
