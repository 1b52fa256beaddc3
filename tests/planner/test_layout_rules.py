import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.planner.layouts import given_layout, obstacle, workable
from paceline.spec.cluster.layout import Layout
from paceline.spec.errors import UserError
from paceline.spec.families import read_spec
from paceline.spec.settings.sections import ParallelSettings
from tests.support.models import SHAPE

HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4}
DENSE = read_spec(SHAPE | HEADS | {"model_type": "llama"})
SPARSE = read_spec(SHAPE | HEADS | {"model_type": "mixtral"})


@pytest.mark.parametrize(
    ("spec", "devices", "layout", "reason", "nearest"),
    [
        (DENSE, 8, "tp=8", "tp must divide the model's 12 attention heads", "fsdp=2,tp=4"),
        (DENSE, 6, "tp=6", "4 KV heads", "fsdp=3,tp=2"),
        (DENSE, 8, "tp=4,cp=2", "tp x cp must divide", "fsdp=2,tp=2,cp=2"),
        (DENSE, 8, "pp=8", "cannot fill 8 stages", "fsdp=2,pp=4"),
        (DENSE, 8, "tp=2", "takes 2 devices", "fsdp=4,tp=2"),
        (DENSE, 2, "fsdp=2,ep=2", "needs a model with experts", "fsdp=2"),
        (SPARSE, 3, "fsdp=3,ep=3", "8 experts", "fsdp=3"),
        (SPARSE, 4, "fsdp=2,pp=2,ep=4", "must divide 2", "fsdp=2,pp=2,ep=2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_reason_and_layouts_that_work(spec, devices, layout, reason, nearest):
    with pytest.raises(UserError, match=re.escape(reason)) as caught:
        given_layout(ParallelSettings(layout=layout), devices, spec)
    offered = str(caught.value).rpartition(": ")[2].split()
    assert offered[0] == nearest
    assert all(given_layout(ParallelSettings(layout=each), devices, spec) for each in offered)


@pytest.mark.parametrize("spec", [DENSE, SPARSE])
def test_the_workable_layouts_are_all_those_without_an_obstacle(spec):
    sizes = itertools.product(*[(1, 2, 3, 4, 6, 12)] * 5, (1, 2, 3, 4, 8))
    layouts = [each for each in itertools.starmap(Layout, sizes) if each.devices == 12]
    assert set(workable(12, spec)) == {each for each in layouts if not obstacle(each, spec)}


@given(st.builds(Layout, *[st.integers(1, 9)] * 6))
def test_a_layout_reads_back_from_its_text(layout):
    assert Layout.parse(str(layout)) == Layout.parse(f" {layout} ,".upper()) == layout


@given(st.text("dptcefs=,0129² -", max_size=20))
def test_any_text_is_a_layout_or_a_worded_mistake(text):
    try:
        assert Layout.parse(text).devices >= 1
    except UserError as error:
        assert str(error).startswith("--layout")
