"""Read a small text file of a user's, whole."""

from pathlib import Path

from paceline.spec.errors import UserError

_MAX_FILE_BYTES = 64 << 20


def read_text(path: Path) -> str:
    """For tables and logs, in which a stray byte does no harm."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > _MAX_FILE_BYTES:
        raise UserError(f"{path} is past the limit of {_MAX_FILE_BYTES >> 20} MiB.")
    return decode(raw, errors="replace")


def decode(raw: bytes, errors: str = "strict") -> str:
    """As UTF-8, unless a byte-order mark says otherwise."""
    is_wide = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
    return raw.decode("utf-16" if is_wide else "utf-8-sig", errors)
