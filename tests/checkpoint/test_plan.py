import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.checkpoint.chunks import Chunk, LocalShard, raw_bytes
from paceline.checkpoint.format import frame
from paceline.checkpoint.writer import plan_records
from paceline.planner.save_interval import save_interval_s, time_between_faults_s
from paceline.spec.errors import CheckpointError


@st.composite
def tilings(draw, whole):
    cuts = [sorted({0, size, *draw(st.sets(st.integers(0, size)))}) for size in whole.shape]
    return [
        LocalShard("t", (*whole.shape,), (top, left), whole[top:bottom, left:right])
        for top, bottom in itertools.pairwise(cuts[0])
        for left, right in itertools.pairwise(cuts[1])
    ]


@given(st.data(), st.integers(1, 4))
def test_any_tiling_is_written_once_and_fills_any_other(data, ranks):
    source, target = torch.arange(35.0).view(5, 7), torch.zeros(5, 7)
    stored = dict(each for part in data.draw(tilings(source)) for each in part.chunks())
    holders = {chunk: data.draw(st.sets(st.integers(0, ranks - 1), min_size=1)) for chunk in stored}
    plan = plan_records([[c for c in stored if rank in holders[c]] for rank in range(ranks)])
    for rank, records in enumerate(plan):
        assert all(rank in holders[record.chunk] for record in records)
        assert all(a.start + a.length == b.start for a, b in itertools.pairwise(records))
    for part, record in itertools.product(data.draw(tilings(target)), itertools.chain(*plan)):
        if shared := part.overlap(record.chunk):
            part.values[shared[0]] += stored[record.chunk][shared[1]]
    assert target.equal(source)


def test_parts_that_leave_a_gap_are_refused():
    with pytest.raises(CheckpointError, match="parts of t"):
        plan_records([[Chunk("t", "float32", (4,), (0,), (3,))]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (33, 5)])
def test_a_frame_around_raw_bytes_is_what_torch_load_reads(dtype, shape):
    values = (torch.rand(shape) * 9).to(getattr(torch, dtype))
    header, trailer = frame(dtype, shape)
    read = torch.load(io.BytesIO(header + raw_bytes(values) + trailer), weights_only=True)
    assert read.dtype == values.dtype and read.float().equal(values.float())


@given(st.floats(0.01, 100), st.integers(1, 100_000), st.integers(0, 50))
def test_the_interval_loses_less_time_than_its_neighbours(cost_s, devices, faults):
    between_s = time_between_faults_s(devices, faults, elapsed_s=1e5)
    assert between_s <= 1e5 / max(faults, 1)
    best = save_interval_s(cost_s, 0, between_s)
    lost = [cost_s / each + each / 2 / between_s for each in (best, 0.9 * best, 1.1 * best)]
    assert lost[0] == min(lost) and save_interval_s(cost_s, 2 * best, between_s) > 2 * best
