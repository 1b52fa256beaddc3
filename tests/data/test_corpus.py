import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.data.loading.example import NO_TARGET
from paceline.data.loading.loader import load_data
from paceline.data.store import shards
from paceline.data.tokenization import encode
from paceline.data.tokenization.tokenizer import Tokenizer
from tests.support.examples import chat, write_chats, write_jsonl
from tests.support.models import EOS, TEMPLATE, save_tokenizer
from tests.support.training import settings


def tokens(corpus):
    return np.concatenate([example.tokens for example in corpus]).tolist()


def test_data_is_tokenised_once(read, tmp_path, monkeypatch):
    path = write_chats(tmp_path / "a.jsonl")
    first = tokens(read(path))
    monkeypatch.setattr(encode.Encoder, "encode", pytest.fail)
    assert tokens(read(path, training__seed=5)) == first


def test_a_changed_file_is_noticed_even_with_its_old_size_and_time(read, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "old"}])
    before = path.stat()
    assert tokens(read(path))[:3] == [*b"old"]
    write_jsonl(path, [{"text": "new"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(read(path))[:3] == [*b"new"]


@pytest.mark.parametrize("change", [{"template": "!" + TEMPLATE}, {"specials": ("<eos>", "user")}])
def test_a_changed_template_or_vocabulary_is_noticed(read, model, tmp_path, change):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}])
    assert tokens(read(path))[0] == ord("u")
    save_tokenizer(model, **change)
    assert tokens(read(path))[0] in (ord("!"), 257)


def test_a_damaged_cache_is_made_again(read, tmp_path):
    path, cache = write_chats(tmp_path / "a.jsonl"), tmp_path / "cache"
    first = tokens(read(path, data__cache_dir=str(cache)))
    next(cache.rglob("*.tokens")).write_bytes(b"")
    assert tokens(read(path, data__cache_dir=str(cache))) == first


@given(st.lists(st.text("abc", min_size=1, max_size=30), min_size=1, max_size=6), st.integers(2, 9))
def test_windows_of_text_hold_each_target_once_and_none_across_documents(
    read, tmp_path, monkeypatch, texts, seq_len
):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 20)
    monkeypatch.setattr(encode, "_BLOCK_CHARS", 7)
    corpus = read(
        write_jsonl(tmp_path / "a.jsonl", [{"text": t} for t in texts]), data__seq_len=seq_len
    )
    pairs = []
    for example in corpus:
        assert sum(example.lengths) == len(example.tokens) <= seq_len
        ends = set(np.cumsum(example.lengths) - 1)
        assert set(np.flatnonzero(example.tokens == EOS)) <= ends
        pairs += [
            (a, b) for a, b in zip(example.tokens, example.labels, strict=True) if b != NO_TARGET
        ]
    expected = [p for t in texts for p in zip(t.encode(), [*t.encode()[1:], EOS], strict=True)]
    assert pairs == expected and corpus.targets == len(expected)


def test_a_long_text_in_blocks_gets_the_tokens_of_the_whole(smollm, shared):
    source, path = smollm(weights=False), shared / "text/shakespeare.txt"
    corpus, tokenizer = (
        load_data(settings(source.folder, path), source).datasets.train,
        Tokenizer(source),
    )
    assert tokens(corpus) == [*tokenizer.backend.encode(path.read_text()).ids, tokenizer.eos_id]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(read, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "_BATCH_CHARS", 1 << 14)

    def peak(rows):
        path = write_jsonl(tmp_path / f"{rows}.jsonl", [{"text": "word " * 100}] * rows)
        tracemalloc.start()
        try:
            assert read(path).tokens == rows * 501
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(5000)
    assert peak(15000) < small + 500_000
