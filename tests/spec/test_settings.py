import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.spec.errors import UserError
from paceline.spec.settings.run_file import FIELDS, dump_settings, load_settings, parse_assignment

TEXT = st.text(st.characters(codec="utf-8"))


def test_flags_win_over_the_file_and_the_file_over_defaults(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text("[optimizer]\nlr = 1e-3\neps = 1e-6\n[training]\nepochs = 3")
    settings = load_settings(path, {"optimizer.lr": "5e-4", "training.steps": 7})
    assert (settings.optimizer.lr, settings.optimizer.eps, settings.optimizer.clip_norm) == (
        5e-4,
        1e-6,
        1,
    )
    assert (settings.training.steps, settings.training.epochs) == (7, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "run.toml").write_bytes('[model]\r\nname = "é"\r\n'.encode(encoding))
    assert load_settings(tmp_path / "run.toml").model.name == "é"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[optimizer]\nwarmup_step = 3", "Did you mean optimizer.warmup_steps?"),
        ("[training]\nlr = 3", "Did you mean optimizer.lr?"),
        ("steps = 3", "Did you mean training.steps?"),
        ("[training]\nbatch_size = 0", "training.batch_size = 0 should be greater than"),
        ("[training]\nprecision = 'fp16'", "should be 'auto' or 'fp32' or 'bf16'"),
        ("[optimizer]\nlr = nan", "optimizer.lr = nan"),
        ("[training]\nsteps = true", "training.steps is not a switch"),
        ("[model\n", "line 1"),
    ],
)
def test_a_mistake_names_the_file_and_the_setting(tmp_path, content, words):
    (tmp_path / "run.toml").write_text(content)
    with pytest.raises(UserError, match=f"run.toml: .*{re.escape(words)}"):
        load_settings(tmp_path / "run.toml")


def test_a_file_of_a_later_format_or_none_is_named_once(tmp_path):
    path = tmp_path / "run.toml"
    with pytest.raises(UserError, match=f"^{path} cannot be read"):
        load_settings(path)
    path.write_text("format = 2")
    with pytest.raises(UserError, match=f"^{path} has format 2"):
        load_settings(path)


@given(TEXT, st.lists(TEXT), st.floats(0, 1), st.integers(0, 2**63 - 1))
def test_saved_settings_read_back_the_same(tmp_path, name, paths, lr, seed):
    values = {"model.name": name, "data.train": paths, "optimizer.lr": lr, "training.seed": seed}
    settings = load_settings(None, values | {"data.columns.text": name})
    (tmp_path / "run.toml").write_bytes(dump_settings(settings).encode())
    assert load_settings(tmp_path / "run.toml") == settings


@given(
    st.sampled_from(list(FIELDS)) | TEXT, TEXT | st.sampled_from(["[]", "{}", "1", "true", "[[1]]"])
)
def test_any_assignment_is_taken_or_refused_in_words(name, value):
    try:
        settings = load_settings(None, dict([parse_assignment(f"{name}={value}")]))
    except UserError as error:
        assert name.partition("=")[0].strip() in str(error)
    else:
        assert dump_settings(settings)
