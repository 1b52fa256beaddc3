"""Read steps from CSV, JSON, JSON lines and TensorBoard's event files."""

import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from paceline.diagnose.logs.log import StepLog, number, quantity
from paceline.diagnose.sources import InputFile
from paceline.spec.errors import UserError, require_extra
from paceline.spec.text_files import find_header, table_rows

MAX_TABLE_BYTES = 1 << 30
_STEP_COLUMN = (
    r'(?<![^,;\t|\r\n])[ "]{0,9}(?:train/|trainer/|_)?(?:global[_ ])?(?:steps?|iter|iteration)'
    r'[ "]{0,9}(?=[,;\t|]|\r?$)'
)
_BLANK = ("", "-", "na", "n/a", "#n/a", "null", "none")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+(?:[eE][-+]?\d+)?")


def read_csv(source: InputFile) -> StepLog | None:
    header = find_header(source.head_text, _STEP_COLUMN)
    if header is None or not re.search("[,;\t|]", header[0]):
        return None
    text, log = "".join(source.texts(MAX_TABLE_BYTES)), StepLog("CSV")
    has_commas = header[0].count(",") >= max(map(header[0].count, ";\t|"))
    # A CSV from TensorBoard has one quantity, as `Value`, whose tag is in the file name.
    tag = re.split(r"tag[-_]", source.path.name.partition(".csv")[0])[-1]
    for line, cells in table_rows(text, find_header(text, _STEP_COLUMN) or header, source.path):
        names = {
            column: name
            for name, cell in cells.items()
            if cell.lower() not in _BLANK and quantity(column := _column(name, tag))
        }
        values = {column: _cell(cells[name], has_commas) for column, name in names.items()}
        step, bad = _step(values), [names[column] for column, x in values.items() if x is None]
        if step is not None and bad:
            raise UserError(
                f"{source.path}:{line}: {bad[0]} is {cells[bad[0]][:40]!r}, which is not a plain "
                "number."
            )
        log.add(step, values.items())
    return log


def _column(name: str, tag: str) -> str:
    """Return a column's metric name. Weights & Biases prefixes it with the run's name."""
    return tag if name == "value" else name.rpartition("_-_")[2]


def _cell(cell: str, has_commas: bool) -> float | None:
    if not has_commas and _DECIMAL_COMMA.fullmatch(cell):
        cell = cell.replace(",", ".")
    with suppress(ValueError, OverflowError, OSError):
        is_number = "-" not in cell[1:5] or "e" in cell.lower()
        return float(cell) if is_number else datetime.fromisoformat(cell).timestamp()
    return None


def read_json(content: Any) -> StepLog | None:
    """Read transformers' trainer_state.json, Megatron's golden values, or a list of records."""
    if isinstance(content, list):
        return _of_records(content, "JSON")
    if not isinstance(content, dict):
        return None
    if isinstance(history := content.get("log_history"), list):
        # The last record's `train_loss` is the mean of the whole run.
        reports = [x for x in history if isinstance(x, dict) and "train_loss" not in x]
        log = _of_records(reports, "transformers")
        log.settings = {k: str(v) for k, v in content.items() if isinstance(v, int | float | str)}
        return log
    log = StepLog("Megatron")
    for name, series in content.items():
        values = series.get("values") if isinstance(series, dict) else None
        if isinstance(values, list):
            first = number(series.get("start_step")) or 0
            interval = number(series.get("step_interval")) or 1
            values = {first + offset * interval: value for offset, value in enumerate(values)}
        for step, value in values.items() if isinstance(values, dict) else ():
            if value != "nan":  # "nan" marks a step that was not logged
                log.add(step, [(name, value)])
    return log


def read_json_lines(source: InputFile) -> StepLog:
    def records() -> Iterator[Any]:
        for line in source.lines():
            with suppress(ValueError, RecursionError):
                yield json.loads(line)

    return _of_records(records(), "JSON lines")


def _of_records(records: Any, trainer: str) -> StepLog:
    log = StepLog(trainer)
    for record in records:
        if isinstance(record, dict):
            log.add(_step(record), record.items())
    return log


def _step(record: dict[str, Any]) -> Any:
    return next((value for name, value in record.items() if quantity(name) == ("step", 1)), None)


def read_events(source: InputFile, log: StepLog) -> None:
    """Add a TensorBoard event file to `log`. A resumed run leaves several such files."""
    require_extra("tensorboard", f"Reading {source.path}")
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    for record in _records(source):
        with suppress(DecodeError, UnicodeDecodeError):
            event = Event.FromString(record)
            for value in event.summary.value:
                if isinstance(value.tag, str) and (known := quantity(value.tag)):
                    clock = [("wall_time", event.wall_time)] * (known[0] == "loss")
                    log.add(event.step, [*clock, (value.tag, _scalar(value))])


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    numbers = [*value.tensor.float_val, *value.tensor.double_val]
    if len(packed := value.tensor.tensor_content) == 4:
        numbers += struct.unpack("<f", packed)
    return numbers[0] if len(numbers) == 1 else None


def _records(source: InputFile) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in source.chunks():
        pending += chunk
        offset = 0
        while (end := _record_end(pending, offset)) <= len(pending):
            yield bytes(pending[offset + 12 : end - 4])
            offset = end
        del pending[:offset]
        if len(pending) > MAX_TABLE_BYTES >> 2:
            break
    source.is_truncated |= bool(pending)


def _record_end(content: bytearray, start: int) -> int:
    """Return a TFRecord's end: it has an 8-byte length, then data between 4-byte checksums."""
    return start + 16 + int.from_bytes(content[start : start + 8], "little")
