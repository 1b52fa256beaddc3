import contextlib
import gzip
import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import api
from paceline.cli.main import main
from paceline.diagnose.findings import recordings_of
from paceline.report import page
from tests.support import recordings

STUCK = [recordings.collective(1), recordings.collective(2, "scheduled")]
ODD = [None, -1, 0, 1e308, 2**70, "", "x", [], {}, [[]], True, float("nan"), "\ud800"]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The bytes of a sound file of each kind."""
    from torch.utils.tensorboard import SummaryWriter

    folder = tmp_path_factory.mktemp("samples")
    recordings.write_gpu_job(folder)
    recordings.write_operations(folder / "table", lambda *_: 1, steps=2, stages=2, micro_batches=2)
    recordings.write_dumps(folder, [STUCK])
    with SummaryWriter(folder / "board") as writer:
        for step in range(9):
            writer.add_scalar("loss", 1 / (1 + step), step)
    cpu = [
        recordings.event("cpu_op", "c10d::allreduce_", 0, 5),
        recordings.event("cpu_op", "aten::mm", 900, 5),
    ]
    cpu += [
        recordings.event("user_annotation", f"gloo:{x}", 3, 800, (1, len(x)))
        for x in ("all_reduce", "recv")
    ]
    golden = {"iteration-time": {"step_interval": 5, "values": {str(n): 1.5 for n in range(9)}}}
    return {
        "trace": (folder / "0.json").read_bytes(),
        "peer": (folder / "1.json").read_bytes(),
        "cpu trace": recordings.trace_text(cpu, 0, 2).encode(),
        "packed": gzip.compress((folder / "0.json").read_bytes()),
        "table": (folder / "table").read_bytes(),
        "dump": (folder / "nccl_trace_rank_0").read_bytes(),
        "snapshot": pickle.dumps(recordings.snapshot(4, 99)),
        "log": recordings.megatron_log([1.0] * 9).encode(),
        "csv": b"step,loss,time\n" + b"".join(b"%d,1.5,%d\n" % (n, n) for n in range(9)),
        "golden": json.dumps(golden).encode(),
        "board": next((folder / "board").iterdir()).read_bytes(),
    }


def _survives(folder, content, samples):
    (folder / "file_0").write_bytes(content)
    (folder / "peer").write_bytes(samples["peer"] if b"traceEvents" in content else b"")
    with contextlib.suppress(api.UserError):
        diagnosis = api.diagnose(folder)
        json.dumps(diagnosis.as_dict(), allow_nan=False)
        for recording in recordings_of(diagnosis):
            json.dumps(page._cards(recording), allow_nan=False)


@settings(max_examples=40)
@given(data=st.data())
@pytest.mark.parametrize(
    "kind",
    ["trace", "cpu trace", "packed", "table", "dump", "snapshot", "log", "csv", "golden", "board"],
)
def test_damaged_bytes_give_a_result_or_a_clear_error(tmp_path, samples, kind, data):
    content = bytearray(samples[kind])
    patches = st.binary(max_size=3) | st.sampled_from(
        [b"-", b"9" * 30, b"e999", b"nan", b"0", b'"']
    )
    for _ in range(data.draw(st.integers(1, 4))):
        place = data.draw(st.integers(0, len(content)))
        content[place : place + data.draw(st.sampled_from([0, 1, 1, 4, 300, 10**6]))] = data.draw(
            patches
        )
    _survives(tmp_path, bytes(content), samples)


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


@settings(max_examples=80)
@given(data=st.data())
@pytest.mark.parametrize("kind", ["trace", "cpu trace", "dump", "snapshot", "golden"])
def test_odd_values_give_a_result_or_a_clear_error(tmp_path, samples, kind, data):
    is_pickled = kind in ("dump", "snapshot")
    content = (pickle if is_pickled else json).loads(samples[kind])
    for holder, key in data.draw(st.lists(st.sampled_from([*_places(content)]), max_size=4)):
        holder[key] = data.draw(st.sampled_from(ODD))
    _survives(
        tmp_path, pickle.dumps(content) if is_pickled else json.dumps(content).encode(), samples
    )


class _MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_that_names_code_is_refused_and_not_run(tmp_path, protocol):
    content = {"segments": [], "x": _MakesAFolder(str(tmp_path / "made"))}
    (tmp_path / "snapshot").write_bytes(pickle.dumps(content, protocol))
    with pytest.raises(api.UserError, match="names code"):
        api.diagnose(tmp_path / "snapshot")
    assert not (tmp_path / "made").exists()


def test_a_pickle_cannot_make_the_reader_reserve_gigabytes(tmp_path):
    (tmp_path / "snapshot").write_bytes(b"\x80\x02}r\xff\xff\xff\x7f.")
    with pytest.raises(api.UserError, match="cut short or damaged"):
        api.diagnose(tmp_path / "snapshot")


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "start", [b'{"traceEvents": [', b"\x80\x04", b"step: 1 loss: 2\n", b"step,loss\n"]
)
def test_a_gzip_bomb_is_refused(tmp_path, start):
    (tmp_path / "bomb").write_bytes(gzip.compress(start) + gzip.compress(b" " * (1 << 24)) * 512)
    with pytest.raises(api.UserError, match="past the limit"):
        api.diagnose(tmp_path / "bomb")


def test_an_unknown_file_gets_the_list_and_does_not_hide_the_others(tmp_path, samples, capsys):
    (tmp_path / "notes").write_text("Remember the milk\n")
    (tmp_path / "log").write_bytes(samples["log"])
    assert main(["diagnose", str(tmp_path / "notes")]) == 2
    assert "flight-recorder dumps" in capsys.readouterr().err
    found = recordings.facts(tmp_path / "notes", tmp_path / "log")
    assert found["step_time_s"] == 1 and "notes is no recording" in found["warnings"][0]
    assert not recordings.facts(tmp_path)["warnings"]


def test_a_report_replaces_only_a_report(tmp_path, samples):
    (log := tmp_path / "log").write_bytes(samples["log"])
    for _ in range(2):
        api.diagnose(log, html=tmp_path / "page.html")
    with pytest.raises(api.UserError, match="is not a report"):
        api.diagnose(log, html=log)
    assert log.read_bytes() == samples["log"] and len([*tmp_path.iterdir()]) == 2
