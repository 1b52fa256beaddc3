import io
import json
import os
import shutil
import signal
import struct
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import api
from paceline.cli.main import main
from paceline.data.files.data_file import lines_before, slice_of_lines, zstd
from paceline.data.loading.example import NO_TARGET
from paceline.data.store import cache, corpus, parts, shards
from tests.support.examples import write_chats, write_jsonl
from tests.support.island import wait_until
from tests.support.models import EOS, TEMPLATE, save_tokenizer
from tests.support.training import settings

TEXTS = [f"Document {n}, " + "é" * (n % 9) for n in range(200)]
IDS = [[*text.encode(), EOS] for text in TEXTS]


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_MIN_BYTES", 2000)


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(tmp_path / "texts.jsonl", [{"text": each} for each in TEXTS])


@pytest.fixture
def prepare(model, tmp_path):
    def prepared(data, shard=(0, 1), **values):
        return api.prepare(settings(model, data, **values), tmp_path / "out", shard=shard)[0]

    return prepared


def documents(corpus):
    return [part.tolist() for x in corpus for part in np.split(x.tokens, np.cumsum(x.lengths)[:-1])]


def write_megatron(prefix, documents):
    """Each document is a list of sequences."""
    lengths = np.array([len(each) for some in documents for each in some], "<i4")
    places = np.cumsum([0, *lengths[:-1]]).astype("<i8") * 2
    firsts = np.cumsum([0, *map(len, documents)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(firsts))
    prefix.with_suffix(".idx").write_bytes(
        header + b"".join(x.tobytes() for x in (lengths, places, firsts))
    )
    ids = [token for some in documents for each in some for token in each]
    prefix.with_suffix(".bin").write_bytes(np.array(ids, "<u2").tobytes())
    return prefix


def as_zst(folder):
    lines = "".join(json.dumps({"text": each}) + "\n" for each in TEXTS).encode()
    (folder / "a.jsonl.zst").write_bytes(zstd.compress(lines[:999]) + zstd.compress(lines[999:]))
    return folder


def as_parquet(folder):
    pyarrow.parquet.write_table(
        pyarrow.table({"input_ids": IDS}), folder / "a.parquet", row_group_size=30
    )
    return folder


def as_megatron(folder):
    return write_megatron(folder / "a", [[each[:5], each[5:]] for each in IDS] + [[[]]])


def behind_a_url(folder):
    as_megatron(folder)
    return f"file://{folder}"


@pytest.mark.parametrize("write", [as_zst, as_parquet, as_megatron, behind_a_url])
def test_each_format_gives_the_same_documents(prepare, read, tmp_path, write):
    (folder := tmp_path / "raw").mkdir()
    result = prepare(write(folder))
    assert (result.parts > 1) == (write is not as_zst)
    assert documents(read(result.data_dir, data__seq_len=10_000)) == IDS


def test_shards_on_several_machines_make_what_a_run_would_have(prepare, read, texts):
    first = prepare(texts, (1, 2))
    assert 0 < first.parts_done < first.parts and first.tokens is None
    with pytest.raises(api.UserError, match="is not finished"):
        read(first.data_dir)
    result = prepare(texts, (0, 2))
    assert (result.tokens, result.rows) == (sum(map(len, IDS)), 200)
    assert read(result.data_dir).digest == read(texts).digest
    texts.unlink()
    assert documents(read(result.data_dir)) == IDS


def test_labels_choose_the_targets(read, tmp_path):
    row = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "attention_mask": [1] * 4}
    assert read(write_jsonl(tmp_path / "a.jsonl", [row]))[0].labels.tolist() == [
        NO_TARGET,
        7,
        8,
        NO_TARGET,
    ]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input_ids": [1, 512]}, "has id 512"),
        ({"input_ids": [1, -1]}, "has id -1"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "the id in its place"),
        ({"text": ["a"]}, "must be text"),
    ],
)
def test_a_bad_row_in_a_later_slice_is_named_by_its_true_line(prepare, tmp_path, row, words):
    path = write_jsonl(tmp_path / "a.jsonl", [*({"text": each} for each in TEXTS), row])
    with pytest.raises(api.UserError, match=f"a.jsonl:201: .*{words}"):
        prepare(path)


def test_a_megatron_file_that_is_cut_short_is_named(prepare, tmp_path):
    os.truncate(as_megatron(tmp_path).with_suffix(".bin"), 1000)
    with pytest.raises(api.UserError, match=r"a\.bin is cut short"):
        prepare(tmp_path / "a.bin")


@given(st.lists(st.text("{a\n ", max_size=5), max_size=20), st.integers(1, 9))
def test_slices_hold_each_line_once(texts, count):
    whole = "".join(json.dumps({"text": each}) + "\r\n" for each in texts).encode()
    slices = [slice_of_lines(io.BytesIO(whole), number, count).read() for number in range(count)]
    assert b"".join(slices) == whole and all(x.endswith(b"\n") for x in slices if x)
    assert lines_before(io.BytesIO(whole), count - 1, count) == b"".join(slices[:-1]).count(b"\n")


def test_a_changed_corpus_is_named_and_refused(prepare, read, texts, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    texts = texts.rename(raw / texts.name)
    folder = prepare(raw).data_dir
    extra = write_jsonl(raw / "extra.jsonl", [{"text": "more"}])
    with pytest.raises(api.UserError, match=r"extra\.jsonl is new"):
        read(folder)
    extra.unlink()
    texts.write_text(texts.read_text().replace("Doc", "doc"))
    for use in (lambda: read(folder), lambda: prepare(raw)):
        with pytest.raises(api.UserError, match=r"texts\.jsonl has changed"):
            use()


@pytest.mark.parametrize("bad", ['{"text": [1]}', ""])
def test_a_file_that_stopped_it_can_be_mended_and_only_its_parts_are_made_again(
    prepare, read, texts, tmp_path, bad
):
    (raw := tmp_path / "raw").mkdir()
    if bad:
        texts.rename(raw / "a.jsonl")
    (raw / "b.jsonl").write_text(bad)
    with pytest.raises(api.UserError, match="must be text" if bad else "nothing to train on"):
        prepare(raw)
    done = {x: x.stat().st_mtime_ns for x in tmp_path.glob("out/part-*/*.tokens")}
    write_jsonl(raw / "b.jsonl", [{"text": "z"}])
    result = prepare(raw)
    assert documents(read(result.data_dir)) == [*IDS * bool(bad), [*b"z", EOS]]
    assert all(x.stat().st_mtime_ns == done[x] for x in done) and bool(done) == bool(bad)
    assert len([*result.data_dir.glob("part-*")]) == result.parts


def test_another_tokenizer_is_refused_and_another_template_only_for_chats(
    model, prepare, read, texts, tmp_path
):
    text = prepare(texts).data_dir
    (chats,) = api.prepare(settings(model, write_chats(tmp_path / "c.jsonl")), tmp_path / "chats")
    with pytest.raises(api.UserError, match="another --seq-len: 4096"):
        read(chats.data_dir, data__seq_len=16)
    assert len(read(chats.data_dir, data__seq_len=64)) == 12  # in which every chat fits
    save_tokenizer(model, template="!" + TEMPLATE)
    assert len(read(text, data__seq_len=64))
    with pytest.raises(api.UserError, match="another chat template"):
        read(chats.data_dir)
    save_tokenizer(model, specials=("<eos>", "Doc"))
    with pytest.raises(api.UserError, match="another tokenizer"):
        read(text)


@pytest.mark.parametrize("content", [lambda old: old[:-2], lambda old: old[::-1]])
def test_a_damaged_shard_is_named_when_it_is_read_and_can_be_made_again(
    prepare, read, texts, monkeypatch, content
):
    folder = prepare(texts).data_dir
    path = min(folder.glob("part-*/*.tokens"))
    path.write_bytes(content(path.read_bytes()))
    monkeypatch.setattr(cache, "_MAX_EAGER_CHECK", 0)
    opened = read(folder)  # which opens no shard
    with pytest.raises(api.UserError, match=f"{path} is damaged"):
        documents(opened)
    shutil.rmtree(path.parent)
    assert prepare(texts).parts_done > 2 and documents(read(folder)) == IDS


def test_a_piece_is_fetched_once_though_its_map_is_let_go(prepare, read, texts, monkeypatch):
    folder, fetched, real = prepare(texts).data_dir, [], shards.CheckedArray._fetch
    monkeypatch.setattr(corpus, "_MAX_MAPS", 1)
    monkeypatch.setattr(
        shards.CheckedArray, "_fetch", lambda x, n: (fetched.append((x._path, n)), real(x, n))
    )
    opened = read(folder)
    assert documents(opened) == documents(opened) == IDS and len(fetched) == len({*fetched}) > 2


def test_a_folder_that_holds_something_else_is_left_alone(model, texts, capsys):
    assert main(["prepare", f"--model={model}", f"--data={texts}", f"--out={texts.parent}"]) == 2
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_command_loses_only_the_parts_in_progress(model, read, tmp_path):
    data, out = (
        write_jsonl(tmp_path / "a.jsonl", [{"text": "word " * 2000}] * 100),
        tmp_path / "out",
    )
    script = "import sys, paceline.cli.main as cli, paceline.data.store.parts as parts\n"
    script += "parts._MIN_BYTES = 20000; assert not cli.main() and 'torch' not in sys.modules"
    command = [
        sys.executable,
        "-c",
        script,
        "prepare",
        f"--model={model}",
        f"--data={data}",
        f"--out={out}",
    ]
    with subprocess.Popen(command, start_new_session=True) as process:
        wait_until(lambda: len([*out.glob("part-*")]) > 1, 30)
        os.killpg(process.pid, signal.SIGKILL)
    done = {each: each.stat().st_mtime_ns for each in out.glob("part-*/part.json")}
    assert not (out / "manifest.json").exists()
    subprocess.run(command, check=True, timeout=60)
    assert all(each.stat().st_mtime_ns == done[each] for each in done) and not [*out.glob(".part*")]
    assert read(out).tokens == 100 * 10_001
