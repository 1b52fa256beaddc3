"""Read steps from CSV, JSON, JSON lines and TensorBoard's event files."""

import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from paceline.diagnose.logs.log import Log, number, quantity
from paceline.diagnose.sources import Source
from paceline.spec.errors import UserError, require_extra
from paceline.spec.text_files import find_header, table_rows

MOST_TABLE_BYTES = 1 << 30
_STEP_COLUMN = (
    r'(?<![^,;\t|\r\n])[ "]{0,9}(?:train/|trainer/|_)?(?:global[_ ])?(?:steps?|iter|iteration)'
    r'[ "]{0,9}(?=[,;\t|]|\r?$)'
)
_BLANK = ("", "-", "na", "n/a", "#n/a", "null", "none")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+(?:[eE][-+]?\d+)?")


def read_csv(source: Source) -> Log | None:
    header = find_header(source.head_text, _STEP_COLUMN)
    if header is None or not re.search("[,;\t|]", header[0]):
        return None
    text, log = "".join(source.texts(MOST_TABLE_BYTES)), Log("CSV")
    has_commas = header[0].count(",") >= max(map(header[0].count, ";\t|"))
    # TensorBoard's download has one quantity, as `Value`, and names it in the file's name.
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
    """Weights & Biases puts the run's name first."""
    return tag if name == "value" else name.rpartition("_-_")[2]


def _cell(cell: str, has_commas: bool) -> float | None:
    if not has_commas and _DECIMAL_COMMA.fullmatch(cell):
        cell = cell.replace(",", ".")
    with suppress(ValueError, OverflowError, OSError):
        return (
            float(cell)
            if "-" not in cell[1:5] or "e" in cell.lower()
            else datetime.fromisoformat(cell).timestamp()
        )
    return None


def read_json(content: Any) -> Log | None:
    """transformers' trainer_state.json, Megatron's golden values, or a list of records."""
    if isinstance(content, list):
        return _of_records(content, "JSON")
    if not isinstance(content, dict):
        return None
    if isinstance(history := content.get("log_history"), list):
        # The last record's `train_loss` is the mean of the whole run.
        log = _of_records(
            [x for x in history if isinstance(x, dict) and "train_loss" not in x], "transformers"
        )
        log.settings = {k: str(v) for k, v in content.items() if isinstance(v, int | float | str)}
        return log
    log = Log("Megatron")
    for name, series in content.items():
        values = series.get("values") if isinstance(series, dict) else None
        if isinstance(values, list):
            first, interval = (
                number(series.get(key)) or 0 for key in ("start_step", "step_interval")
            )
            values = {first + place * (interval or 1): value for place, value in enumerate(values)}
        for step, value in values.items() if isinstance(values, dict) else ():
            if value != "nan":  # which stands for a step that was not logged
                log.add(step, [(name, value)])
    return log


def read_json_lines(source: Source) -> Log:
    def records() -> Iterator[Any]:
        for line in source.lines():
            with suppress(ValueError, RecursionError):
                yield json.loads(line)

    return _of_records(records(), "JSON lines")


def _of_records(records: Any, trainer: str) -> Log:
    log = Log(trainer)
    for record in records:
        if isinstance(record, dict):
            log.add(_step(record), record.items())
    return log


def _step(record: dict[str, Any]) -> Any:
    return next((value for name, value in record.items() if quantity(name) == ("step", 1)), None)


def read_events(source: Source, log: Log) -> None:
    """Add to the log, since a run that was resumed leaves several files."""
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


def _records(source: Source) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in source.chunks():
        pending += chunk
        place = 0
        while (end := _record_end(pending, place)) <= len(pending):
            yield bytes(pending[place + 12 : end - 4])
            place = end
        del pending[:place]
        if len(pending) > MOST_TABLE_BYTES >> 2:
            break
    source.is_cut |= bool(pending)


def _record_end(content: bytearray, start: int) -> int:
    """A TFRecord is a length of 8 bytes and a checksum of 4, then the data and another checksum."""
    return start + 16 + int.from_bytes(content[start : start + 8], "little")
