"""A job's shared secret. A message from the network is unpickled only if it is signed with it."""

import hmac
import os
import secrets
import uuid
from contextlib import suppress
from pathlib import Path

from paceline.spec.errors import UserError

VARIABLE = "PACELINE_SECRET"
"""The variable that passes the secret to workers. Users may set it on every node."""

_DIGEST_BYTES = 32


class Forged(UserError):
    def __init__(self) -> None:
        super().__init__(
            "Another process of this job does not have its secret. All nodes must see the same run "
            f"folder and home folder, or else have the same {VARIABLE} in their environment."
        )


def new_secret() -> str:
    return secrets.token_hex(_DIGEST_BYTES)


def shared_secret(path: Path) -> str:
    """The user's secret, or else one in a file that all nodes see and only its owner can read."""
    if given := os.environ.get(VARIABLE):
        return given
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.touch(0o600)
            draft.write_text(new_secret())
            with suppress(FileExistsError):  # another node was first
                path.hardlink_to(draft)
        return path.read_text()
    except OSError as error:
        raise UserError(
            f"The job's secret cannot be kept in {path}: {error.strerror}. "
            f"Set {VARIABLE} to the same random text on every node."
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def signed(secret: str, content: bytes) -> bytes:
    return hmac.digest(secret.encode(), content, "sha256") + content


def verified(secret: str, message: bytes) -> bytes:
    """Check a `signed` message, and return its content."""
    mark, content = message[:_DIGEST_BYTES], message[_DIGEST_BYTES:]
    if not hmac.compare_digest(mark, hmac.digest(secret.encode(), content, "sha256")):
        raise Forged
    return content
