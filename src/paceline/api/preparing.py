"""Tokenize ahead of time."""

import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from paceline.api.checks import infer_objective, require_inputs, with_adapter
from paceline.data.files.readers import find_sources
from paceline.data.store.cache import require_examples
from paceline.data.store.parts import split_into_parts
from paceline.data.store.prepared import is_prepared, recipe_for, resume_preparing, write_parts
from paceline.data.store.store import Preprocessor, Store
from paceline.data.tokenization.changed_model import open_model
from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RunSettings
from paceline.spec.units import duration, scaled

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


@dataclass(frozen=True)
class PrepareResult:
    """The result of preparing one data source."""

    data_dir: Path
    """The folder to pass as `--data`."""
    parts: int
    parts_done: int
    """The parts that are done, by any machine."""
    tokens: int | None
    """This and the rest are known once all parts are done."""
    rows: int | None
    notices: list[str]


def prepare(
    settings: RunSettings,
    out: str | os.PathLike[str],
    *,
    shard: tuple[int, int] = (0, 1),
    cores: int | None = None,
) -> list[PrepareResult]:
    """Tokenize the training data into `out`, or each source of a mixture into a folder within it.

    With a `shard` of (i, n), this is the machine numbered i, from 0, of n that share the work.
    """
    settings = infer_objective(settings)
    require_inputs(settings, needs_output=False)
    settings = with_adapter(settings)
    if not 0 <= shard[0] < shard[1] or (cores is not None and cores < 1):
        raise UserError("--shard I/N counts I from 0 to N - 1, and --cores from 1.")
    if "://" in os.fspath(out):
        raise UserError(
            "--out is a folder, which training maps into memory. Only --data takes a URL."
        )
    preprocessor = Preprocessor(settings, open_model(settings, weights=False))
    root, cores = Path(out).expanduser(), cores or _cores()
    try:
        return [
            _prepare(Store(root.absolute() / name), each.data, preprocessor, shard, cores)
            for name, each in settings.data.sources.items()
        ]
    except OSError as error:
        raise UserError(f"--out {root} cannot be written: {error.strerror}.") from None


def _prepare(
    store: Store,
    patterns: tuple[str, ...],
    preprocessor: Preprocessor,
    shard: tuple[int, int],
    cores: int,
) -> PrepareResult:
    if done := next(filter(is_prepared, patterns), None):
        raise UserError(f"{done} is prepared already. Give it to `paceline train` as --data.")
    sources, passed = find_sources(patterns)
    parts = split_into_parts(sources, preprocessor.settings.data.encoding)
    recipe = recipe_for(patterns, sources, parts, preprocessor)
    _begin(store, recipe)
    mine = store.undone(parts[shard[0] :: shard[1]])
    logger.info("Tokenising %d of the %d parts of %s", len(mine), len(parts), ", ".join(patterns))
    start = logged_at = time.monotonic()
    tokens = 0
    for count, more in enumerate(write_parts(store, mine, preprocessor, cores), 1):
        tokens, now = tokens + more, time.monotonic()
        if now - logged_at > _SECONDS_BETWEEN_LINES:
            left, logged_at = duration((now - start) * (len(mine) / count - 1)), now
            rate = scaled(tokens / (now - start))
            logger.info("part %d/%d  %s tokens/s  %s left", count, len(mine), rate, left)
    notices = [f"Files passed over: {len(passed):,} (the first is {passed[0]})."] if passed else []
    if missing := store.undone(parts):
        parts_done = len(parts) - len(missing)
        return PrepareResult(store.folder, len(parts), parts_done, None, None, notices)
    store.finish(parts)
    corpus = store.open([], preprocessor)
    if not len(corpus):
        store.manifest_file.unlink()  # so that the files may be mended
    require_examples(corpus, patterns)
    counts = (len(parts), len(parts), corpus.tokens, corpus.summary.rows)
    return PrepareResult(store.folder, *counts, [*corpus.notices, *notices])


def _begin(store: Store, recipe: dict[str, object]) -> None:
    """Start or resume a store. One with no part yet, as after a bad first row, starts afresh."""
    run = RunFolder(store.folder)
    ours = {store.recipe_file, run.submission_file, run.log_file}
    held = [x for x in store.folder.glob("[!.]*") if x not in ours]
    if not held:
        store.begin(recipe)
    elif store.recipe_file.exists():
        resume_preparing(store, recipe)
    else:
        raise UserError(
            f"--out {store.folder} is not empty (it holds {held[0].name}). Choose a new folder."
        )


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
