import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import api

ROW = {
    "id": "a",
    "framework": "something-new",
    "layers": "32",
    "hidden": "4096",
    "heads": "32",
    "ffn_hidden": "14336",
    "vocab": "128256",
    "accelerator": "h100-sxm-80gb",
    "n_accelerators": "16",
    "seq_len": "4096",
    "global_batch": "64",
    "dp": "8",
    "tp": "2",
    "recompute": "none",
    "memory_kind": "",
}


def predict(tmp_path, *changes, start="", delimiter=",", end="\n", encoding="utf-8", case=str):
    rows = [ROW | each for each in changes]
    lines = [map(case, rows[0]), *(row.values() for row in rows)]
    text = start + end.join(map(delimiter.join, lines)) + end
    (tmp_path / "runs.csv").write_bytes(text.encode(encoding))
    return api.plan_table(tmp_path / "runs.csv")


@pytest.mark.slow
def test_it_keeps_its_accuracy_on_the_published_runs(shared):
    command = f"{sys.executable} -m paceline plan --table {{}}"
    scorer = [sys.executable, shared.parent / "tools/score_plan.py", "--command", command]
    score = json.loads(subprocess.check_output([*scorer, shared / "runs/published_runs.csv"]))
    assert score["time_error_pct"]["median"] <= 8 and score["time_error_pct"]["p90"] <= 28
    assert score["memory_error_pct"]["median"] <= 7
    assert min(score["ooms_foreseen_pct"], score["fits_foreseen_pct"]) >= 95
    assert score["regret_pct"]["median"] <= 6  # docs/benchmarks.md says why it is not 2


@pytest.mark.parametrize(
    "saved",
    [
        {"start": "\ufeff", "end": "\r\n\r\n"},
        {"start": "Our runs\n\n", "delimiter": ";", "case": str.upper},
        {"delimiter": "\t", "encoding": "utf-16", "end": "\r"},
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    assert predict(tmp_path, {"dp": " 8.0"}, **saved) == predict(tmp_path, {})


def test_memory_is_of_the_kind_that_the_row_names(tmp_path):
    rows = predict(tmp_path, *({"memory_kind": k} for k in ("allocated", "reserved", "unknown")))
    assert rows[0].peak_memory_gib < rows[1].peak_memory_gib < rows[2].peak_memory_gib


@pytest.mark.parametrize(
    ("column", "text"),
    [
        ("layers", "many"),
        ("hidden", ""),
        ("dp", "3"),
        ("accelerator", "h10"),
        ("seq_len", "-1"),
        ("recompute", "some"),
    ],
)
def test_a_bad_cell_is_named_by_line_and_column(tmp_path, column, text):
    with pytest.raises(api.UserError, match=f"runs.csv:4: column {column}: "):
        predict(tmp_path, {}, {column: text}, start="Title\n")


@given(
    st.sampled_from([*ROW, "pp", "vpp", "cp", "ep", "experts", "zero_group", "per_node"]),
    st.sampled_from(["", "0", "1", "3", "nan", "1e9", "2147483647", "0.5", '"', "mla", "é"]),
)
def test_any_cell_gives_a_prediction_or_a_worded_mistake(tmp_path, column, text):
    try:
        (row,) = predict(tmp_path, {column: text})
        assert 0 < row.step_time_s < float("inf") and row.peak_memory_gib > 0
    except api.UserError as error:
        assert "runs.csv:2: " in str(error)


@pytest.mark.parametrize(("column", "value"), [("global_batch", "1"), ("tp", "4096")])
def test_a_layout_that_the_row_cannot_fill_is_refused(tmp_path, column, value):
    with pytest.raises(api.UserError, match=f"runs.csv:2: column {column}"):
        predict(tmp_path, {"n_accelerators": "8192", "dp": "", column: value})
