"""Let users' text reach a terminal only as text."""

import logging
import re

from paceline.spec.credentials import without_credentials

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def log_handler() -> logging.Handler:
    """For standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    return handler


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(without_credentials(super().format(record)))


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
