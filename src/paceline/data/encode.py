"""Turn sources into token ids, with the targets marked, a bounded batch at a time."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.columns import columns_of, filled, normalise
from paceline.data.files import DataFile
from paceline.data.megatron import read_sequences
from paceline.data.readers import Source, read_rows, read_text
from paceline.data.replies import Span
from paceline.data.samples import Chat, RawPair, to_ids, to_pair, to_sample
from paceline.data.summary import Summary
from paceline.data.tokenizer import Tokenizer
from paceline.spec.errors import UserError
from paceline.spec.settings import DataSettings, Role, RowKind

_BLOCK_CHARS = 1 << 15
_BATCH_CHARS = 1 << 19
# Text this much longer than the limit is cut before it is tokenised; no token is so long.
_MAX_CHARS_PER_TOKEN = 512
# Where cutting text changes no token: after a lone line end, or else before a lone space.
_SEAMS = (re.compile(r".*\S\n(?=\w)", re.DOTALL), re.compile(r".*\S(?= \w)", re.DOTALL))
_THINK_TAGS = re.compile(r"</?think>")


class EncodedChat(NamedTuple):
    tokens: NDArray[np.int64]
    is_target: NDArray[np.bool_]


class EncodedText(NamedTuple):
    """A document, or the next part of one. All its tokens but the first are targets."""

    tokens: NDArray[np.int64]
    ends_document: bool


class EncodedPair(NamedTuple):
    chosen: EncodedChat
    rejected: EncodedChat


class EncodedPrompt(NamedTuple):
    tokens: NDArray[np.int64]
    record: bytes


Encoded = EncodedChat | EncodedText | EncodedPair | EncodedPrompt


@dataclass
class _Pending:
    """Text that waits for the tokenizer: a chat if it has replies, else part of a document."""

    place: str
    text: str
    replies: list[Span] | None = None
    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    drop: int = 0
    """Tokens at the start that only stand in for what came before."""
    given: EncodedChat | EncodedText | None = None
    """In the place of text, if the source has the ids."""


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: DataSettings,
        seq_len: int,
        vocab_size: int,
        kind: RowKind,
    ) -> None:
        self._kind = kind
        self._tokenizer = tokenizer
        self._settings = settings
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        # SentencePiece vocabularies start text with a space, which a continuation must not get.
        self._line_end_tokens = len(tokenizer.backend.encode("\n", add_special_tokens=False))
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special_ids = {number for number, token in added.items() if token.special}
        self._may_overrun = max(tokenizer.backend.get_vocab().values()) >= vocab_size
        self.summary = Summary()

    def encode(self, sources: Iterable[Source]) -> Iterator[Encoded]:
        sides: list[EncodedChat] = []
        for item, encoding in self._tokenised(x for each in sources for x in self._read(each)):
            encoded = item.given or _encoded(item, encoding)
            if item.given or self._may_overrun:
                self._require_known(item.place, encoded.tokens)
            if isinstance(encoded, EncodedText):
                yield encoded
                continue
            sides.append(encoded)
            if len(sides) == (2 if self._kind == "pairs" else 1):
                if kept := self._fit(item.place, sides):
                    yield EncodedPair(*kept) if self._kind == "pairs" else kept[0]
                sides = []

    def _tokenised(self, items: Iterable[_Pending]) -> Iterator[tuple[_Pending, Any]]:
        """The tokenizer's threads work on one batch while this one reads and writes the others."""
        backend, begun = self._tokenizer.backend, deque[tuple[list[_Pending], Future[Any]]]()
        with ThreadPoolExecutor(1) as thread:
            for batch in chain(_batches(items), [[]]):
                needs_offsets = any(item.replies for item in batch)
                encode = backend.encode_batch if needs_offsets else backend.encode_batch_fast
                texts = [item.text for item in batch]
                begun.append((batch, thread.submit(encode, texts, add_special_tokens=False)))
                if len(begun) > 1:
                    earlier, encodings = begun.popleft()
                    yield from zip(earlier, encodings.result(), strict=True)

    def _require_known(self, place: str, tokens: NDArray[np.int64]) -> None:
        if len(unknown := tokens[(tokens < 0) | (tokens >= self._vocab_size)]):
            is_named = 0 <= unknown[0] < 1 << 32
            name = self._tokenizer.backend.id_to_token(unknown[0]) if is_named else None
            raise UserError(
                f"{place}: {'a token' if name is None else f'the token {name!r}'} has id "
                f"{unknown[0]}, but the model's vocab_size is {self._vocab_size}."
            )

    def _read(self, source: Source) -> Iterator[_Pending]:
        match source:
            case DataFile(format="text"):
                if self._kind == "pairs":
                    raise UserError(
                        f"{source} is plain text, and has no chosen and rejected columns."
                    )
                self.summary.rows += 1
                yield from self._document(str(source), read_text(source, self._settings))
            case DataFile(format="megatron") if self._kind == "replies":
                name = str(source)
                for ids, is_last in read_sequences(source):
                    self.summary.rows += is_last
                    yield _Pending(name, "", given=EncodedText(ids, is_last))
            case _:
                yield from self._rows(source)

    def _rows(self, source: Source) -> Iterator[_Pending]:
        raw = self._settings.raw_prompts or not self._tokenizer.has_template
        named = self._settings.columns
        first_text, texts, has_chats = "", 0, False
        for place, fields in read_rows(source, self._settings, self.summary, self._kind):
            self.summary.rows += 1
            try:
                columns = columns_of(fields, named, self._kind)
                self.summary.ignore(key for key in filled(fields) if key not in columns.values())
                if self._kind == "pairs":
                    yield from self._pair(place, to_pair(fields, columns, raw))
                    continue
                if "input_ids" in columns:
                    yield from self._given(place, *to_ids(fields, columns))
                    continue
                sample = to_sample(fields, columns, raw and _is_completion(columns, named))
                if sample is None:
                    self.summary.count("empty", place)
                elif isinstance(sample, str):
                    first_text, texts = first_text or place, texts + 1
                    yield from self._document(place, [_whole_characters(sample)])
                else:
                    has_chats = True
                    yield from self._turns(place, sample)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
        if texts and has_chats:
            self.summary.count("mixed", first_text, texts)

    def _given(
        self, place: str, ids: NDArray[np.int64], is_target: NDArray[np.bool_] | None
    ) -> Iterator[_Pending]:
        if len(ids) < 2:
            self.summary.count("empty", place)
        else:
            given = EncodedText(ids, True) if is_target is None else EncodedChat(ids, is_target)
            yield _Pending(place, "", given=given)

    def _turns(self, place: str, sample: Chat | RawPair) -> Iterator[_Pending]:
        if isinstance(sample, RawPair) or self._settings.turns == "all":
            yield self._conversation(place, sample)
            return
        replies = [number for number, is_trained in enumerate(sample.trained) if is_trained]
        for reply in replies[-1:] if self._settings.turns == "last" else replies:
            # Each message takes a token, so this also bounds the work on an endless chat.
            if reply < self._seq_len:
                yield self._conversation(place, sample.ending_at(reply))
            else:
                self.summary.count("too_long", place)

    def _pair(self, place: str, sides: list[Chat | RawPair] | None) -> list[_Pending]:
        if sides is None:
            self.summary.count("empty", place)
        return [self._conversation(place, side) for side in sides or ()]

    def _document(self, place: str, texts: Iterable[str]) -> Iterator[_Pending]:
        last = None
        for block in _blocks(texts):
            if last is None:
                last = _Pending(place, block, before=self._tokenizer.start_ids)
                continue
            yield last
            stand_in = not block[0].isspace()
            last = _Pending(place, "\n" * stand_in + block, drop=self._line_end_tokens * stand_in)
        if last is None or not (last.drop or last.text.strip()):
            self.summary.count("empty", place)
        else:
            last.after = [self._tokenizer.eos_id]
            yield last

    def _conversation(self, place: str, sample: Chat | RawPair) -> _Pending:
        if isinstance(sample, RawPair):
            text = sample.prompt + sample.completion
            item = _Pending(place, text, [(len(sample.prompt), len(text))])
            item.before, item.after = self._tokenizer.start_ids, [self._tokenizer.eos_id]
        else:
            # The template writes any BOS itself.
            rendered = self._tokenizer.reply_finder(bool(sample.tools)).render(sample)
            item = _Pending(place, rendered.text, rendered.replies)
            self.summary.plain_template = not self._tokenizer.has_template
            if _loses_words(sample, rendered.text, rendered.replies):
                self.summary.count("rewritten", place)
            if sample.tools and _tool_name(sample.tools[0]) not in rendered.text:
                self.summary.count("tools", place)
        item.text = clipped(item.text, self._seq_len)
        return item

    def _fit(self, place: str, sides: list[EncodedChat]) -> list[EncodedChat] | None:
        """A row's chats within the length limit, or None if that leaves nothing to learn."""
        limit, drops = self._seq_len, self._settings.long_rows == "drop"
        for tokens, is_target in sides:
            closing = tokens[is_target & ~np.append(is_target[1:], False)].tolist()
            self.summary.stop_ids = sorted(
                {*self.summary.stop_ids, *self._special_ids.intersection(closing)}
            )
            if not is_target[:limit].any() or (drops and is_target[limit:].any()):
                self.summary.count("too_long" if len(tokens) > limit else "empty", place)
                return None
        is_cut = any(len(each.tokens) > limit for each in sides)
        kept = [EncodedChat(tokens[:limit], is_target[:limit]) for tokens, is_target in sides]
        if len(kept) == 2 and np.array_equal(kept[0].tokens, kept[1].tokens):
            self.summary.count("too_long" if is_cut else "same", place)
            return None
        if is_cut:
            self.summary.count("cut", place)
        return kept


def _is_completion(columns: Mapping[Role, str], named: Mapping[Role, str]) -> bool:
    """A completion may go on from its prompt. An answer or an output needs a template."""
    return bool(named) or normalise(columns.get("completion", "")) == "completion"


def _encoded(item: _Pending, encoding: Any) -> EncodedChat | EncodedText:
    tokens = np.array([*item.before, *encoding.ids[item.drop :], *item.after], dtype=np.int64)
    if item.replies is None:
        return EncodedText(tokens, ends_document=bool(item.after))
    return EncodedChat(tokens, _target_mask(item, encoding))


def _target_mask(item: _Pending, encoding: Any) -> NDArray[np.bool_]:
    """A token is a target if any of its characters is in a reply."""
    starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
    # Some tokenizers trim spaces from offsets, which leaves a token of spaces an empty range.
    starts = np.minimum(starts, ends - 1)
    mask = np.zeros(len(item.before) + len(starts) + len(item.after), dtype=np.bool_)
    inner = mask[len(item.before) :]
    for start, end in item.replies or ():
        inner[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end, "left")] = True
    inner[len(starts) :] = True
    mask[:1] = False  # nothing comes before it
    return mask


def _loses_words(chat: Chat, text: str, replies: list[Span]) -> bool:
    trained = (m for m, is_trained in zip(chat.messages, chat.trained, strict=True) if is_trained)
    for message, (start, end) in zip(trained, replies, strict=True):
        parts = [message.get("reasoning_content", ""), *_THINK_TAGS.split(message["content"])]
        if any(text.find(part.strip(), start, end) < 0 for part in parts):
            return True
    return False


def _tool_name(tool: Any) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""


def _blocks(texts: Iterable[str]) -> Iterator[str]:
    """The same text in blocks of bounded size, cut where that changes no token."""
    rest = ""
    for text in texts:
        text, at = rest + text, 0
        while len(text) - at > _BLOCK_CHARS:
            seams = (seam.match(text, at, at + _BLOCK_CHARS) for seam in _SEAMS)
            end = next((seam.end() for seam in seams if seam), at + _BLOCK_CHARS)
            yield text[at:end]
            at = end
        rest = text[at:]
    if rest:
        yield rest


def _batches(items: Iterable[_Pending]) -> Iterator[list[_Pending]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item.given.tokens if item.given else item.text) + 64  # a row's overhead
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def clipped(text: str, seq_len: int) -> str:
    """No more of it than could matter to an example of this length."""
    return _whole_characters(text[: seq_len * _MAX_CHARS_PER_TOKEN])


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UserError(f"the text holds {half}, half of a character, as of a cut emoji.") from None
    return text
