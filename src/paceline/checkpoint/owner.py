"""Keep two runs from sharing a `checkpoint.dir`, on a disk or in an object store.

The directory has a file that names its run, and that run's events have the same token.
"""

import json
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from paceline.checkpoint.storage import Storage, is_url, wrap_errors
from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder

_FILE = "owner.json"


class Owner(NamedTuple):
    out: str
    host: str | None = None
    token: str | None = None
    """None for a directory of format 1, where only the checkpoints name their run."""


def require_own(
    storage: Storage, folder: RunFolder, saved_by: str | None, takes_over: bool
) -> None:
    """Refuse another run's directory. A run may move, or restart if its folder is lost.

    `saved_by` is the folder that the newest checkpoint names. The owner may still be alive if it
    is on another machine, so then its directory is taken only with `takes_over`.
    """
    owner = _owner(storage) or Owner(saved_by or str(folder.path))
    home, is_local = Path(storage.place), not is_url(storage.place)
    if is_local and home.name == "checkpoints" and RunFolder(home.parent).holds_run:
        owner = Owner(str(home.parent))
    other = RunFolder(Path(owner.out))
    if other.path.resolve() == folder.path.resolve():
        return
    if other.holds_run and (owner.token is None or owner.token in _tokens(other)):
        raise _taken(storage, owner, "")
    is_remote = owner.host not in (None, host_name())
    if is_remote and owner.token not in _tokens(folder) and not takes_over:
        advice = " If that run is no more, --accept-changes goes on with it here."
        raise _taken(storage, owner, advice)


def claim_place(storage: Storage, folder: RunFolder, takes_over: bool) -> None:
    """Claim the directory for this run. If two runs start at once, one is refused."""
    before = _owner(storage)
    if before and before.token in _tokens(folder) and before.out == str(folder.path):
        return
    require_own(storage, folder, None, takes_over)
    own = Owner(str(folder.path), host_name(), uuid.uuid4().hex)
    folder.record_event("place_claimed", token=own.token)
    with wrap_errors(f"Checkpoints cannot be written to {storage.place}", UserError):
        storage.prepare()
        with suppress(FileExistsError):
            replaces = storage.get(_FILE) == b"" or before is not None
            storage.put(_FILE, json.dumps(own._asdict()).encode(), replaces)
    if (found := _owner(storage)) and found != own:
        raise _taken(storage, found, "")


def _owner(storage: Storage) -> Owner | None:
    with wrap_errors(f"{storage.place}/{_FILE} cannot be read", UserError):
        content = storage.get(_FILE)
        return Owner(**json.loads(content)) if content else None


def _tokens(folder: RunFolder) -> list[str]:
    return [each["token"] for each in folder.events("place_claimed")]


def _taken(storage: Storage, owner: Owner, more: str) -> UserError:
    host = f" on {owner.host}" if owner.host not in (None, host_name()) else ""
    return UserError(
        f"{storage.place} holds the checkpoints of the run in {owner.out}{host}. Give this run "
        f"another checkpoint.dir, and add --fork if it is to start from that one's work.{more}"
    )
