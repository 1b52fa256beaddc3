import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import api
from paceline.diagnose import sources
from paceline.diagnose.traces import collectives
from tests.support.recordings import event, facts, titles, trace_text, write_gpu_job


@pytest.fixture
def kineto(shared):
    return shared / "recordings/kineto"


@pytest.mark.slow
def test_every_real_trace_opens_and_has_the_expected_figures(kineto):
    expected = json.loads((kineto / "expected.json").read_text())
    found = {folder.name: facts(folder) for folder in kineto.glob("*/")}
    assert len(found) == len(expected) + 2 and all(each["ranks"] for each in found.values())
    for name, ranks in expected.items():
        assert [str(each["rank"]) for each in found[name]["ranks"]] == list(ranks)
        for each, wanted in zip(found[name]["ranks"], ranks.values(), strict=True):
            assert (each["overlap_pct"] is None) == (wanted["overlap_pct"] is None)
            figures = [[x[key] or 0 for key in wanted] for x in (each, wanted)]
            assert figures[0] == pytest.approx(figures[1], rel=1e-4), name
    job = found["nanogpt_8xh100"]
    assert job["replay"]["replayed_us"] == pytest.approx(job["replay"]["measured_us"], rel=0.03)
    assert "Rank 1 makes the others wait" in titles(job)
    assert all(200 < each["bus_gb_per_s"] < 450 for each in job["collectives"])  # NVLink's limit
    assert "The GPU is idle while the host loads data" in titles(found["tb_resnet50_workers0"])
    assert "The trace has no GPU events" in titles(found["hta_no_distinfo"])
    missing = {
        name for name, each in found.items() if "Matmuls miss the tensor cores" in titles(each)
    }
    assert "hta_ns_resolution" in missing and not missing & {
        "nanogpt_8xh100",
        "tracelens_qwen_h100",
    }


@pytest.mark.slow
def test_real_ranks_on_other_clocks_are_aligned_and_paired_as_before(kineto, tmp_path):
    paths, skews_us = (
        sorted((kineto / "nanogpt_8xh100").iterdir())[:4],
        [0, 37_000, -2_500_000, 900],
    )
    for path, skew_us in zip(paths, skews_us, strict=True):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        trace["baseTimeNanoseconds"] += skew_us * 1000
        (tmp_path / path.stem).write_text(json.dumps(trace))
    true, skewed = facts(*paths), facts(tmp_path)
    assert [-x["clock_offset_us"] for x in skewed["ranks"]] == pytest.approx(skews_us, abs=20)
    caused = [[each["waiting_caused_us"] for each in job["ranks"]] for job in (true, skewed)]
    assert caused[1] == pytest.approx(caused[0], abs=300) and max(caused[0]) > 20_000
    assert "ranks 4-7" in skewed["warnings"][0] and skewed["missing_ranks"] == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("change", "other"),
    [
        ("network=2", {"transfer_us": 750}),
        ("network=10", {"transfer_us": 150}),
        ("network=0.25", {"transfer_us": 6000}),
        ("op:GEMM=3", {"matmul_us": (300, 600, 300)}),
        ("rank=1", {"matmul_us": (900, 900, 900)}),
    ],
)
def test_a_prediction_is_what_the_changed_job_takes(tmp_path, change, other):
    job = {"matmul_us": (900, 1800, 900), "clocks_us": (0, 5e5, -7e3)}
    step_us = write_gpu_job(tmp_path / "a", **job)
    replay = facts(tmp_path / "a", what_if=[change])["replay"]
    changed_us = write_gpu_job(tmp_path / "b", **job | other)
    assert [replay["measured_us"], replay["replayed_us"]] == pytest.approx([step_us] * 2, rel=1e-3)
    assert replay["what_if"][0]["step_us"] == pytest.approx(changed_us, rel=5e-3)
    assert abs(changed_us / step_us - 1) > 0.05


def test_the_slow_rank_the_bandwidth_and_the_reason_for_idling_are_named(tmp_path):
    write_gpu_job(tmp_path, matmul_us=(900, 900, 2700), transfer_us=500, clocks_us=(0, 0, 0))
    found = facts(tmp_path)
    assert titles(found)[0] == "Rank 2 makes the others wait"
    assert "It computes for" in found["findings"][0]["evidence"]
    assert found["collectives"][0]["bus_gb_per_s"] == pytest.approx(2**23 * 4 / 3 / 500e3)
    assert found["ranks"][0]["idle_causes_us"]["data"] == pytest.approx(3 * 400)


def test_matmuls_off_the_tensor_cores_are_named_with_their_shapes(tmp_path):
    inputs = {"Input Dims": [[64, 50257], [50257, 8]], "Input type": ["c10::Half"] * 2}
    events = [event("cpu_op", "aten::mm", 0, 9, **inputs)]
    for n, name in enumerate(["ampere_sgemm_128x64_nn", "ampere_fp16_s16816gemm_fp16_128x128"]):
        events.append(event("cuda_runtime", "cudaLaunchKernel", 1 + 10 * n, 2, correlation=n))
        events.append(event("kernel", name, 20 + 300 * n, 300 + 400 * n, (0, 7), correlation=n))
    (tmp_path / "t").write_text(trace_text(events))
    (finding,) = (x for x in facts(tmp_path)["findings"] if "tensor cores" in x["title"])
    assert finding["share"] == 0.3 and "64x50257 by 50257x8 Half" in finding["evidence"]
    assert finding["advice"].startswith("Pad")


def test_two_jobs_are_compared_step_for_step(tmp_path):
    steps_us = [write_gpu_job(tmp_path / name, (us, us)) for name, us in (("b", 900), ("a", 2000))]
    found = facts(tmp_path / "b", tmp_path / "a")
    assert found["comparison"]["step_us"] == pytest.approx(steps_us, rel=1e-3)
    assert found["comparison"]["kernels"][0]["name"] == "gemm"
    assert f"A step is {steps_us[1] / steps_us[0] - 1:.1%} longer in the second trace" in titles(
        found
    )


def test_the_merged_timeline_has_every_event_on_one_clock(tmp_path):
    write_gpu_job(tmp_path / "job", clocks_us=(0, 123_456))
    api.diagnose(tmp_path / "job", perfetto=tmp_path / "all.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "all.json.gz").read_bytes()))["traceEvents"]
    names = {x["args"]["name"]: x["pid"] for x in events if x["name"] == "process_name"}
    assert list(names) == ["Rank 0", "Rank 1", "Critical path"]
    one, other = ([x for x in events if x["pid"] == pid and x["ph"] == "X"] for pid in (1, 2))
    assert len(one) == len(json.loads((tmp_path / "job/0.json").read_text())["traceEvents"])
    assert [each["ts"] for each in one] == pytest.approx([each["ts"] for each in other], abs=0.01)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20), st.booleans()), min_size=1))
def test_unions_equal_a_count_of_microseconds(tmp_path, kernels):
    busy = np.zeros((2, 80), bool)
    for start, length, is_comm in kernels:
        busy[int(is_comm), start : start + length] = True
    events = [event("kernel", "nccl" if c else "mm", s, n, (0, s % 3)) for s, n, c in kernels]
    (tmp_path / "t").write_text(trace_text(events))
    (rank,), span = facts(tmp_path)["ranks"], np.ptp(np.flatnonzero(busy.any(0))) + 1
    assert [rank["compute_us"], rank["comm_us"]] == busy.sum(1).tolist()
    assert (rank["span_us"], rank["idle_us"]) == (span, span - busy.any(0).sum())
    assert rank["exposed_comm_us"] == (busy[1] & ~busy[0]).sum()
    assert sum(rank["idle_causes_us"].values()) == rank["idle_us"]


@pytest.fixture
def kernels():
    return [event("kernel", f"k{n}", 10 * n, 7, (0, 7), grid=[{"name": 1}] * 2) for n in range(300)]


@pytest.mark.parametrize("chunk_bytes", [1 << 21, 4096, 61])
def test_the_result_does_not_depend_on_how_the_json_is_laid_out(
    tmp_path, kernels, chunk_bytes, monkeypatch
):
    monkeypatch.setattr(sources, "_CHUNK_BYTES", chunk_bytes)
    kernels = [each | {"args": {"grid": [1, 2]}} for each in kernels]
    trace = {"traceEvents": kernels, "distributedInfo": {"rank": 3}, "x": [{"id": 0}, {"id": 1}]}
    for text, encoding in (
        (json.dumps(trace, indent=2).replace("\n", "\r\n"), "utf-16"),
        (json.dumps(trace, sort_keys=True, separators=",:"), "utf-8-sig"),
    ):
        (tmp_path / "t").write_text(text, encoding)
        (rank,) = facts(tmp_path)["ranks"]
        assert (rank["rank"], rank["compute_us"]) == (3, 2100)
    (tmp_path / "t").write_text(json.dumps(kernels))
    assert facts(tmp_path)["ranks"][0]["compute_us"] == 2100


def test_objects_within_an_event_do_not_split_it(tmp_path, kernels):
    (tmp_path / "t").write_text(trace_text(kernels))
    found = facts(tmp_path)
    assert found["ranks"][0]["compute_us"] == 2100 and not found["warnings"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_trace_that_is_cut_short_is_read_as_far_as_it_goes(tmp_path, is_packed):
    text = trace_text([event("kernel", f"k{n}", 10 * n, 7, (0, 7)) for n in range(300)]).encode()
    cut = text[: text.index(b'"k200"') + 3]
    (tmp_path / "t").write_bytes(gzip.compress(text, 0)[: len(cut) + 15] if is_packed else cut)
    found = facts(tmp_path)
    assert found["ranks"][0]["compute_us"] == 200 * 7
    assert len(found["warnings"]) == 1 and "cut short" in found["warnings"][0]


def test_invalid_escapes_are_mended_and_only_a_broken_event_is_lost(tmp_path):
    text = trace_text([event("kernel", f"k{n}_", 10 * n, 9 - n, (0, 7)) for n in range(5)]).encode()
    text = text.replace(b"k0_", rb"C:\users\x").replace(b"k1_", b"\xff\t").replace(b"k2_", b'a"b')
    (tmp_path / "t").write_bytes(text)
    found = facts(tmp_path)
    assert [x["name"] for x in found["kernels"]] == ["C:\\users\\x", "\ufffd ", "k3_", "k4_"]
    assert "2 events" in found["warnings"][0] and "1 damaged event" in found["warnings"][1]


@pytest.mark.parametrize("change", ["network", "network=0", "network=nan", "rank=9", "op:none=2"])
def test_a_change_that_makes_no_sense_is_refused(tmp_path, change):
    write_gpu_job(tmp_path)
    with pytest.raises(api.UserError, match="--what-if"):
        api.diagnose(tmp_path, what_if=[change])


def test_two_slow_ranks_do_not_hide_each_other_even_if_the_traces_name_no_ranks(tmp_path):
    step_us = write_gpu_job(tmp_path / "a", (900, 1500, 900, 900, 1500, 900), 300, [0] * 6)
    healthy_us = write_gpu_job(tmp_path / "b", [900] * 6, 300, [0] * 6)
    for path in (tmp_path / "a").iterdir():
        path.write_text(json.dumps({"traceEvents": json.loads(path.read_text())["traceEvents"]}))
    shares = {each["title"]: each["share"] for each in facts(tmp_path / "a")["findings"]}
    assert shares["Ranks 1, 4 make the others wait"] == pytest.approx(
        1 - healthy_us / step_us, abs=0.01
    )


def test_messages_that_end_together_are_paired_by_their_peers_and_collectives_by_number(
    tmp_path, monkeypatch
):
    def kernel(name, start, end, kind, **more):
        more |= {"Collective name": kind, "Process Group Name": (kind[:3] == "all" and "1") or "0"}
        return event("kernel", f"ncclDevKernel_{name}", start, end - start, (0, 20), **more)

    for rank, peer in enumerate((3, 2, 1, 0)):
        kind, key = ("send", "Dst Rank") if rank < 2 else ("recv", "Src Rank")
        events = [kernel("SendRecv", 1000 + 100 * rank, 5000 + rank, kind, **{key: peer})]
        # The last rank began to record later, and all of these overlap.
        numbers = range(8 if rank == 3 else 7, 9)
        events += [kernel("AllReduce", 6000 + n, 9000 - n, "allreduce", Seq=n) for n in numbers]
        events.append(event("kernel", "gemm", 0, 900, (0, 7)))
        (tmp_path / f"rank{rank}.json").write_text(trace_text(events, rank, 4))
    matched, join = [], collectives._join
    monkeypatch.setattr(collectives, "_join", lambda x, n: join(x, n) or matched.extend(x))
    facts(tmp_path)
    messages, lasts = ([each.numbers[at] for each in matched] for at in (0, -1))
    assert messages == messages[::-1] and messages[0] != messages[1] and len({*lasts}) == 1
