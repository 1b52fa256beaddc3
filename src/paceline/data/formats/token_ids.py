"""Read a row that is tokenised already, with the labels or masks that TRL and transformers make."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from paceline.data.formats.cells import as_list
from paceline.data.formats.columns import Columns
from paceline.spec.errors import UserError
from paceline.spec.settings.sections import Role

_NO_LABEL = -100


def to_ids(row: Columns) -> tuple[NDArray[np.int64], NDArray[np.bool_] | None]:
    """The ids without padding and, if the row marks any, which of them are targets."""
    ids = _numbers(row, "input_ids")
    marks = [_mask(row, x, len(ids)) for x in ("loss_mask", "completion_mask") if x in row.values]
    if "labels" in row.values:
        labels = _numbers(row, "labels")
        if len(labels) != len(ids) or ((labels != ids) & (labels != _NO_LABEL)).any():
            raise UserError(f"each label must be the id in its place, or {_NO_LABEL}.")
        marks.append(labels != _NO_LABEL)
    kept = np.arange(len(ids))
    if "attention_mask" in row.values:
        kept = kept[_mask(row, "attention_mask", len(ids))]
        if len(kept) and kept[-1] - kept[0] >= len(kept):
            raise UserError(f"{row.names['attention_mask']} may hide only the ends of a row.")
    if not marks:
        return ids[kept], None
    return ids[kept], np.logical_and.reduce(marks)[kept] & (np.arange(len(kept)) > 0)


def _mask(row: Columns, role: Role, length: int) -> NDArray[np.bool_]:
    mask = _numbers(row, role)
    if len(mask) != length or not np.isin(mask, (0, 1)).all():
        raise UserError(f"{row.names[role]} must have a 0 or a 1 for each id.")
    return mask.astype(np.bool_)


def _numbers(row: Columns, role: Role) -> NDArray[np.int64]:
    value, name = row.values[role], row.names[role]
    allowed = (np.int64, np.bool_) if role.endswith("mask") else (np.int64,)
    with suppress(ValueError):
        numbers = np.array(as_list(value, name))
        if numbers.ndim == 1 and (numbers.dtype in allowed or not len(numbers)):
            return numbers.astype(np.int64)
    raise UserError(f"{name} must be a list of whole numbers, and is {value!r:.60}.")
