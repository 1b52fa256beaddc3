import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.data.files import json_reader
from paceline.data.files.folders import find_files
from paceline.data.files.table_reader import TableReader
from paceline.spec.errors import UserError
from tests.support.examples import chat, write_jsonl

PAIRS = [("Why, then; why?", 'He said "no".\nTwice.'), ("Ça va?", "Très bien 🙂"), ("2+2", "4")]
CHATS = [{"messages": chat(*pair)} for pair in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CHATS)


def rows(prompt, completion):
    return [{prompt: question, completion: answer} for question, answer in PAIRS]


def jsonl(records):
    return "".join(json.dumps(row) + "\n" for row in records).encode()


def table(header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *PAIRS])
    return text.getvalue()


def parquet(records):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream)
    return stream.getvalue()


def share_gpt(human, gpt):
    turns = [[{"from": human, "value": q}, {"from": gpt, "value": a}] for q, a in PAIRS]
    return jsonl({"conversations": each} for each in turns)


SAME_DATA = {
    "mark.jsonl": JSONL.encode("utf-8-sig"),
    "windows.jsonl": ("\r\n" + JSONL.replace("\n", "\r\n  \r\n")).encode(),
    "unended.JSONL": JSONL.strip().encode(),
    "case.jsonl": JSONL.replace("messages", "Messages").replace('"user"', '"USER"').encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(CHATS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": CHATS}).encode(),
    "bare.jsonl": jsonl(row["messages"] for row in CHATS),
    "dialog.jsonl": jsonl({"dialog": row["messages"]} for row in CHATS),
    "nulls.jsonl": jsonl({"messages": None} | row for row in rows("prompt", "completion")),
    "misleading-title.csv": ("Support export, text\nConversations\n" + table()).encode(),
    "sharegpt.jsonl": share_gpt("human", "gpt"),
    "sharegpt-case.jsonl": share_gpt("Human", "GPT"),
    "pairs.jsonl": jsonl(rows("prompt", "completion")),
    "turns.jsonl": jsonl(
        {"prompt": c["messages"][:1], "completion": c["messages"][1:]} for c in CHATS
    ),
    "alpaca.jsonl": jsonl(row | {"input": ""} for row in rows("instruction", "output")),
    "questions.jsonl": jsonl(rows("question", "answer")),
    "chats.parquet": parquet(CHATS),
    "plain.csv": table().encode(),
    "excel.csv": table(("Prompt", " COMPLETION "), delimiter=";").encode("utf-8-sig"),
    "tabs.tsv": table(delimiter="\t").encode(),
    "titled.csv": ("Support log, May\r\n\r\n" + table() + ",\r\n\r\n").encode(),
    "zipped.csv.gz": gzip.compress(table().encode()),
}


def ids(corpus):
    return [(example.tokens.tolist(), example.labels.tolist()) for example in corpus]


@pytest.fixture
def clean(read, tmp_path):
    return ids(read(write_jsonl(tmp_path / "clean.jsonl", CHATS)))


@pytest.mark.parametrize("name", SAME_DATA)
def test_every_way_of_saving_the_data_gives_the_same_tokens(read, tmp_path, clean, name):
    (tmp_path / name).write_bytes(SAME_DATA[name])
    assert len(clean) == 3 and ids(read(tmp_path / name)) == clean


def test_other_columns_can_be_named(read, tmp_path, clean):
    path = write_jsonl(tmp_path / "own.jsonl", rows("title", "body"))
    with pytest.raises(
        UserError, match=r"own.jsonl:1: the columns here \(title, body\).*data.columns"
    ):
        read(path)
    assert ids(read(path, data__columns={"prompt": "Title", "completion": "body"})) == clean


def test_folders_and_globs_give_their_files_in_order(read, tmp_path, clean):
    folder = tmp_path / "set"
    (folder / "part").mkdir(parents=True)
    write_jsonl(folder / "a.jsonl", CHATS[:1])
    write_jsonl(folder / "part/b.jsonl", CHATS[1:])
    (folder / "README.md").write_text("About this data")
    assert ids(read(folder)) == ids(read(folder / "**/*.jsonl")) == clean
    listed, skipped = read(folder).notices
    assert "gives 2 files" in listed and "README.md" in skipped


def test_a_data_set_is_read_through_datasets(read, tmp_path, clean, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "repository").mkdir()
    write_jsonl(tmp_path / "repository/train.jsonl", CHATS[:1])
    write_jsonl(tmp_path / "repository/test.jsonl", CHATS)
    assert ids(read(f"hf:{tmp_path}/repository:test")) == clean
    assert ids(read(f"hf:{tmp_path}/repository")) == clean[:1]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.jsonl",
            JSONL.encode() + b'{"messages": [\n' + JSONL.encode(),
            "a.jsonl:4: this row is not",
        ),
        ("a.jsonl", JSONL.encode() + b"\n7\n", "a.jsonl:5: a row must be a JSON object"),
        ("a.jsonl", JSONL.replace("user", "usr").encode(), "a.jsonl:1: message 1: the role 'usr'"),
        ("a.jsonl", JSONL.encode("cp1252", "ignore"), "a.jsonl:2: this is not utf-8 text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl:1: the text holds '\\ud83d'"),
        ("a.jsonl", b"[" * 100000, "a.jsonl:1: this row cannot be read"),
        ("a.json", json.dumps(CHATS).encode()[:-1], "is it cut short?"),
        ("a.csv", table().encode() + b"one,two,three\n", "a.csv:6: this row has 3 cells"),
        ("a.csv", table().encode() + b'"open,two\nx,y\n', "a.csv:6: this row's quotes"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "a.jsonl.gz cannot be read"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.csv", b"title,body\nOn prose,Long\nOn form,content\nx,y", "a.csv:1: the columns here"),
        (
            "a.csv",
            b"prompt,output\nSix by 7?,42\nGrand total,42\nFrom the ledger,\n",
            "a.csv:3: this last row",
        ),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "a.jsonl:1: this row cannot be read: it has"),
        ("a.csv", b"prompt,output,\na,b,c\n", "a.csv:2: the column column_3"),
        ("a.csv", b"text,Split\na,train\nb,test\n", "a.csv:3: its split is 'test'"),
        ("a.csv", b"\n", "a.csv:1: this table is empty"),
        ("a.jsonl", jsonl(CHATS[0]["messages"]), "a.jsonl:1: this row is one message"),
        ("a.xlsx", b"PK", "names no format"),
        ("a.txt", b" \n\n", "leaves nothing to train on"),
        ("a.jsonl", b"", "leaves nothing to train on"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(read, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(words)):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "pair"),
    [
        ('prompt,output\n"a ",    b\n', ("a ", "    b")),
        ('prompt, output\na , "say ""b"""\n', ("a", 'say "b"')),
        ('prompt\toutput\n"Hamlet" is by?\tb\n', ('"Hamlet" is by?', "b")),
    ],
)
def test_a_cell_is_what_its_writer_meant(content, pair):
    assert [tuple(row.values()) for _, row in TableReader(io.StringIO(content), {})] == [pair]


def test_what_a_row_holds_beside_its_sample_gets_a_notice(read, tmp_path):
    records = [CHATS[0] | {"id": 7}, {"url": "a", "text": "b"}]
    mixed, columns = read(write_jsonl(tmp_path / "a.jsonl", records)).notices
    assert "plain text" in mixed and "a.jsonl:2" in mixed
    assert columns.endswith(": id, url.")


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.csv", table())])
def test_another_encoding_is_read_once_it_is_named(read, tmp_path, clean, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-16"))
    with pytest.raises(UserError, match=r"data\.encoding=utf-16"):
        read(tmp_path / name)
    assert ids(read(tmp_path / name, data__encoding="utf-16")) == clean


def folder_of(tmp_path, *names):
    for name in names:
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(path, [{"text": name}])
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("names", "trained", "held_out"),
    [
        (["train.jsonl", "test.jsonl", "CHANGELOG.md"], ["train.jsonl"], ["test.jsonl"]),
        (["a_train1.json", "a-val.json", "test.json"], ["a_train1.json"], ["a-val.json"]),
        (["train/test.jsonl", "dev/a.jsonl"], ["train/test.jsonl"], ["dev/a.jsonl"]),
        (["contest.jsonl", "devil.jsonl"], ["contest.jsonl", "devil.jsonl"], None),
    ],
)
def test_a_folders_splits_are_told_apart(tmp_path, names, trained, held_out):
    folder = folder_of(tmp_path, *names)
    for split, expected in (
        ("train", trained),
        *((x, held_out or trained) for x in ("validation", "any")),
    ):
        files, _ = find_files(str(folder), split)
        assert [str(each.path.relative_to(folder)) for each in files] == expected


@pytest.mark.parametrize(
    "names",
    [("a.jsonl", "notes.md"), ("a.jsonl", "a.csv"), ("a.jsonl", "test.jsonl"), ("dev.json",)],
)
def test_a_folder_that_leaves_doubt_is_refused_with_what_it_holds(read, tmp_path, names):
    folder = folder_of(tmp_path, *names)
    with pytest.raises(UserError, match="give a glob") as caught:
        read(folder)
    assert all(name in str(caught.value) for name in names)
    assert len(read(folder / "*.json*"))


def test_a_folder_gives_linked_folders_once_and_no_records_of_a_run(read, tmp_path, clean):
    for name in ("set/run", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    write_jsonl(tmp_path / "elsewhere/a.jsonl", CHATS)
    (tmp_path / "set/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    (tmp_path / "set/run/run.toml").touch()
    write_jsonl(tmp_path / "set/run/events.jsonl", [{"event": "finished"}])
    assert ids(read(tmp_path / "set")) == clean


def test_a_row_past_the_limit_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_ROW_CHARS", 1000)
    with pytest.raises(UserError, match=r"a.jsonl:2: this row is past the limit"):
        read(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "a" * 5000}]))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=5), st.integers(1, 9))
def test_json_reads_back_wherever_the_blocks_end(monkeypatch, records, block):
    monkeypatch.setattr(json_reader, "_BLOCK_CHARS", block)
    lines = json_reader.json_values(io.StringIO(jsonl(records).decode()))
    assert list(lines) == list(enumerate(records, 1))
    array = json_reader.json_values(io.StringIO(json.dumps(records, indent=1)))
    assert [value for _, value in array] == records


CELLS = st.text('ab ,;"\n\t|é', min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"))
def test_tables_read_back_under_any_delimiter(pairs, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [("prompt", "output"), *pairs]
    )
    text.seek(0)
    assert [(row["prompt"], row["output"]) for _, row in TableReader(text, {})] == pairs
