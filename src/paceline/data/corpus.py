"""Tokenise sources once into a cache, and read the examples by number."""

import bisect
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

import paceline
from paceline.data.encode import Encoder
from paceline.data.example import Example
from paceline.data.files import DataFile
from paceline.data.questions import Prompt, PromptEncoder
from paceline.data.readers import Source, find_sources
from paceline.data.shards import Shard, ShardInfo, write_shards
from paceline.data.summary import Summary
from paceline.data.tokenizer import Tokenizer
from paceline.spec.errors import UserError
from paceline.spec.settings import DataSettings, RunSettings

FORMAT = 1

logger = logging.getLogger(__name__)


class Corpus:
    """The examples in a folder of shards."""

    def __init__(self, folder: Path, manifest: dict[str, Any], seq_len: int) -> None:
        infos = [ShardInfo(**shard) for shard in manifest["shards"]]
        self._shards = [Shard(folder, info, seq_len) for info in infos]
        self._starts = [0, *itertools.accumulate(map(len, self._shards))]
        self.summary = Summary(**manifest["summary"])
        self.tokens = sum(info.tokens for info in infos)
        self.targets = sum(info.targets for info in infos)
        self.sources: list[str] = manifest["sources"]
        self.digest: str = manifest["digest"]
        """Of the tokens and targets, wherever they came from."""
        self.notices = self.summary.notices(seq_len)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        shard, place = self._find(index)
        return shard.example(place)

    def prompt(self, index: int) -> Prompt:
        shard, place = self._find(index)
        return Prompt.read(shard.example(place).tokens.tolist(), shard.record(place))

    def _find(self, index: int) -> tuple[Shard, int]:
        shard = bisect.bisect_right(self._starts, index) - 1
        return self._shards[shard], index - self._starts[shard]


def load_corpus(
    patterns: Sequence[str],
    tokenizer: Tokenizer,
    run: RunSettings,
    seq_len: int,
    vocab_size: int,
) -> Corpus:
    """The corpus of these sources, from the cache if that is still true to them.

    The cache's name comes from how the sources are read, and its manifest holds a stamp of each,
    so a changed tokenizer, template, setting or file is never served old tokens.
    """
    settings, kind = run.data, run.training.rows
    sources, passed = find_sources(patterns)
    recipe = {
        "format": FORMAT,
        "paceline": paceline.__version__,
        "sources": [str(s.path) if isinstance(s, DataFile) else str(s) for s in sources],
        "tokenizer": tokenizer.fingerprint(),
        "seq_len": seq_len,
        "vocab_size": vocab_size,
        **settings.model_dump(include={"long_rows", "columns", "raw_prompts", "encoding"}),
        "kind": kind,
        "prompts": [run.rl.system_prompt, bool(run.rl.environment)],
    }
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:24]
    folder = _cache_root(settings) / "tokens" / key
    wanted = recipe | {"stamps": [source.stamp() for source in sources]}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # one worker writes; the others wait for it
            corpus = _open(folder, wanted, seq_len)
            if corpus is None:
                encoder = (
                    PromptEncoder(tokenizer, run, seq_len)
                    if kind == "prompts"
                    else Encoder(tokenizer, settings, seq_len, vocab_size, kind)
                )
                manifest = _write(folder, wanted, encoder, sources)
                corpus = Corpus(folder, manifest, seq_len)
    except OSError as error:
        raise UserError(
            f"The token cache {folder.parent} cannot be written: {error.strerror}. "
            "Move it with --set data.cache_dir=DIR."
        ) from None

    if len(sources) > len(patterns):
        shown = ", ".join(map(str, sources[:10])) + ", ..." * (len(sources) > 10)
        corpus.notices.append(f"{', '.join(patterns)} gives {len(sources):,} files: {shown}")
    if passed:
        corpus.notices.append(f"Files passed over: {len(passed):,} (the first is {passed[0]}).")
    if not len(corpus):
        reasons = " ".join(corpus.notices) or "It has no rows."
        raise UserError(f"{', '.join(patterns)} leaves nothing to train on. {reasons}")
    return corpus


def _open(folder: Path, wanted: dict[str, Any], seq_len: int) -> Corpus | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if all(manifest[key] == value for key, value in wanted.items()):
            return Corpus(folder, manifest, seq_len)
        logger.info("The data has changed since it was last tokenised.")
    except (OSError, ValueError, KeyError, TypeError):
        pass  # not there yet, or damaged; either way it can be made again
    return None


def _write(
    folder: Path,
    wanted: dict[str, Any],
    encoder: Encoder | PromptEncoder,
    sources: Sequence[Source],
) -> dict[str, Any]:
    more = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    logger.info("Tokenising %s%s", sources[0], more)
    # Runs that have the old shards mapped keep them. The manifest comes last, and marks it whole.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        shards = write_shards(encoder.encode(sources), folder, wanted["vocab_size"])
        manifest = wanted | {
            "shards": [dataclasses.asdict(shard) for shard in shards],
            "digest": _digest(folder),
            "summary": dataclasses.asdict(encoder.summary),
        }
        (folder / "manifest.json").write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return manifest


def _digest(folder: Path) -> str:
    digest = xxhash.xxh3_64()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _cache_root(settings: DataSettings) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "paceline"
    return Path(settings.cache_dir or default).expanduser()
