"""Read a pickle as data only."""

import pickle
import pickletools
import re
from typing import Any

from paceline.diagnose.sources import Source
from paceline.spec.errors import UserError

_MOST_BYTES = 2 << 30

# All that it takes to write numbers, text and containers under protocols 2 to 5.
_DATA = (
    "PROTO FRAME MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 BINFLOAT EMPTY_LIST APPEND "
    "APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_DICT SETITEM SETITEMS EMPTY_SET ADDITEMS "
    "MEMOIZE BINPUT BINGET LONG_BINGET"
)
_LENGTH_BYTES = {"LONG1": 1, "SHORT_BINUNICODE": 1, "SHORT_BINBYTES": 1}
_LENGTH_BYTES |= {"BINUNICODE": 4, "BINBYTES": 4}
_NAMING_CODE = ("GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID")
_OPCODES = {ord(each.code): each for each in pickletools.opcodes}


def _plain_run() -> re.Pattern[bytes]:
    """Any number of opcodes of a fixed length. A pattern takes them 20 times faster than a loop."""
    by_length: dict[int, bytes] = {}
    for code, each in _OPCODES.items():
        if each.name in _DATA.split():
            length = each.arg.n if each.arg else 0
            by_length[length] = by_length.get(length, b"") + re.escape(bytes([code]))
    choices = (b"[%s].{%d}" % (codes, length) for length, codes in by_length.items())
    return re.compile(b"(?:%s)*+" % b"|".join(choices), re.DOTALL)


def load_data(source: Source) -> Any:
    raw = source.read(_MOST_BYTES)
    _require_data(raw, source)
    try:
        return pickle.loads(raw)
    except (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"{source.path} is a damaged pickle: {error}.") from None
    except (EOFError, OverflowError, MemoryError):
        raise UserError(f"{source.path} is a damaged pickle.") from None


def _require_data(raw: bytes, source: Source) -> None:
    """Check each opcode first: an unpickler would even reserve memory for any index of its memo."""
    plain, place = _plain_run(), 0
    while (match := plain.match(raw, place)) and (place := match.end()) < len(raw):
        name = _OPCODES[raw[place]].name if raw[place] in _OPCODES else ""
        if name == "STOP":
            return
        if name in _NAMING_CODE:
            raise UserError(f"{source.path} is a pickle that names code, so it is refused.")
        width = _LENGTH_BYTES.get(name, 4)
        number = int.from_bytes(raw[place + 1 : place + 1 + width], "little")
        if name not in _LENGTH_BYTES and not (name == "LONG_BINPUT" and number <= place):
            break
        place += 1 + width + number * (name in _LENGTH_BYTES)
    raise UserError(f"{source.path} is a pickle that is cut short or damaged.")
