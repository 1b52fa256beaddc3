"""Token shards on disk: written as a stream, read through memory maps.

A shard is a few flat little-endian arrays:

    NAME.tokens   uint16 or uint32, every document's ids, one after another
    NAME.ends     int64, where each document ends
    NAME.targets  uint8, 1 for each token that is a target; only in shards of chats and of pairs
    NAME.records  bytes, each prompt's row as JSON, and NAME.record_ends; only in shards of prompts

Each has a NAME.PART.sums beside it, with a checksum for each piece of it.

In a shard of chats or prompts an example is one document, and in one of pairs it is two. In a shard
of text it is a window of `seq_len` tokens, so one shard serves every sequence length.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from paceline.data.loading.example import NO_TARGET, Example
from paceline.data.store.checked import CheckedArray, Mapper
from paceline.data.tokenization.encode import (
    Encoded,
    EncodedChat,
    EncodedPair,
    EncodedPrompt,
    EncodedText,
)

SHARD_TOKENS = 1 << 27

Kind = Literal["chat", "text", "pair", "prompt"]
_KINDS: dict[type, Kind] = {
    EncodedChat: "chat",
    EncodedText: "text",
    EncodedPair: "pair",
    EncodedPrompt: "prompt",
}
_MORE_PARTS = {"chat": ["targets"], "pair": ["targets"], "prompt": ["records", "record_ends"]}


@dataclass(frozen=True)
class ShardInfo:
    name: str
    kind: Kind
    dtype: str
    tokens: int
    targets: int
    documents: int

    def examples(self, seq_len: int) -> int:
        if self.kind == "text":
            return -(-(self.tokens - 1) // seq_len)  # the last token predicts nothing
        return self.documents // (2 if self.kind == "pair" else 1)


def write_shards(items: Iterable[Encoded], folder: Path, vocab_size: int) -> list[ShardInfo]:
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    writers: dict[Kind, _Writer] = {}
    written: list[ShardInfo] = []
    with ExitStack() as cleanup:
        for item in items:
            kind = _KINDS[type(item)]
            full = writers.get(kind)
            if full is None or full.tokens >= SHARD_TOKENS:
                name = f"{kind}-{len(written) + len(writers):05d}"
                writers[kind] = _Writer(folder, name, kind, dtype)
                cleanup.callback(writers[kind].files.close)
                if full is not None:
                    # A document that goes on repeats its last token, so that no target is lost.
                    writers[kind].add(EncodedText(full.open_tail, ends_document=False))
                    written.append(full.finish())
            writers[kind].add(item)
        written += [writer.finish() for writer in writers.values()]
    return sorted((each for each in written if each.tokens), key=lambda shard: shard.name)


class _Writer:
    def __init__(self, folder: Path, name: str, kind: Kind, dtype: str) -> None:
        self._name, self._kind, self._dtype = name, kind, dtype
        self.files = ExitStack()
        self._streams = {
            part: self.files.enter_context((folder / f"{name}.{part}").open("wb"))
            for part in ("tokens", "ends", *_MORE_PARTS.get(kind, ()))
        }
        self.tokens = self._targets = self._documents = self._ended = 0
        self.open_tail: NDArray[np.int64] = np.empty(0, np.int64)
        """The last token of a document that has not ended yet."""

    def add(self, item: Encoded) -> None:
        if isinstance(item, EncodedPair):
            self.add(item.chosen)
            self.add(item.rejected)
            return
        self._streams["tokens"].write(item.tokens.astype(self._dtype).tobytes())
        self.tokens += len(item.tokens)
        if isinstance(item, EncodedChat):
            self._streams["targets"].write(item.is_target.tobytes())
            self._targets += int(item.is_target.sum())
        if isinstance(item, EncodedPrompt):
            (records := self._streams["records"]).write(item.record)
            self._streams["record_ends"].write(records.tell().to_bytes(8, "little"))
        if not isinstance(item, EncodedText) or item.ends_document:
            self._end_document()
        elif len(item.tokens):
            self.open_tail = item.tokens[-1:]

    def finish(self) -> ShardInfo:
        if len(self.open_tail):
            self._end_document()
        self.files.close()
        targets = self.tokens - self._documents if self._kind == "text" else self._targets
        return ShardInfo(self._name, self._kind, self._dtype, self.tokens, targets, self._documents)

    def _end_document(self) -> None:
        if self.tokens == self._ended:  # Megatron's files may have empty ones
            return
        self._ended = self.tokens
        self._streams["ends"].write(self.tokens.to_bytes(8, "little"))
        self._documents += 1
        self.open_tail = self.open_tail[:0]


class Shard:
    """The examples of one shard. Any damage that a read meets raises `Damaged`."""

    def __init__(self, folder: Path, info: ShardInfo, seq_len: int, mapper: Mapper) -> None:
        def mapped(part: str, dtype: str, length: int) -> CheckedArray:
            self._arrays.append(CheckedArray(folder / f"{info.name}.{part}", dtype, length, mapper))
            return self._arrays[-1]

        self._arrays: list[CheckedArray] = []
        self._info = info
        self._seq_len = seq_len
        self._tokens = mapped("tokens", info.dtype, info.tokens)
        self._ends = mapped("ends", "<i8", info.documents)
        has_targets = info.kind in ("chat", "pair")
        self._is_target = mapped("targets", "u1", info.tokens) if has_targets else None
        self._documents_each = 2 if info.kind == "pair" else 1
        if info.kind == "prompt":
            self._record_ends = mapped("record_ends", "<i8", info.documents)
            self._records = mapped("records", "u1", int(self._record_ends[:][-1]))

    def check(self) -> None:
        for each in self._arrays:
            each[:]

    def record(self, index: int) -> bytes:
        ends = self._record_ends[:]
        return self._records[ends[index - 1] if index else 0 : ends[index]].tobytes()

    def example(self, index: int) -> Example:
        all_ends = self._ends[:]
        if self._info.kind == "text":
            start = index * self._seq_len
            end = min(start + self._seq_len, self._info.tokens)
        else:
            document = index * self._documents_each
            start = int(all_ends[document - 1]) if index else 0
            end = int(all_ends[document + self._documents_each - 1])
        tokens = np.array(self._tokens[start : end + 1], dtype=np.int64)
        labels = np.full(end - start, NO_TARGET, dtype=np.int64)
        labels[: len(tokens) - 1] = tokens[1:]
        if self._is_target is not None:
            labels[:-1][self._is_target[start + 1 : end] == 0] = NO_TARGET

        first, last = np.searchsorted(all_ends, [start, end], "right")
        ends = np.array(all_ends[first:last]) - start
        labels[ends - 1] = NO_TARGET  # no target crosses into the next document
        lengths = np.diff(ends, prepend=0, append=end - start)
        return Example(tokens[: end - start], labels, lengths[lengths > 0].tolist())
