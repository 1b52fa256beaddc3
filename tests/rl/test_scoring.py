"""Rewards as people write them."""

import pytest

from paceline import api
from paceline.rl.rewards import final_number
from paceline.spec.run.folder import RunFolder
from tests.support import training
from tests.support.examples import write_jsonl

REWARDS = """
import asyncio
loops = set()

async def judge(completions):
    loops.add(asyncio.get_running_loop())
    return [len(loops)] * len(completions)

def coding(completions, tests):
    return [None if each is None else 1 for each in tests]

def ranking(completions):
    return [1 / (len(completions) == 1)]
"""


@pytest.fixture
def settings(tiny, tmp_path):
    (file := tmp_path / "own.py").write_text(REWARDS)
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2", "tests": "x"}] * 2
    data, values = (
        write_jsonl(tmp_path / "a.jsonl", rows),
        {"rl__reward_workers": 1, "rl__max_tokens": 2},
    )
    return lambda name: training.settings(
        tiny(), data, tmp_path / "run", rl__rewards=f"{file}:{name}", **values
    )


def test_an_async_reward_keeps_its_event_loop(settings):
    assert api.preview_rl(settings("judge")).rewards[0].mean == 1


def test_a_column_that_only_some_rows_have_is_none_in_the_others(settings):
    (check,) = api.preview_rl(settings("coding")).rewards
    assert (check.scored, check.not_applicable, check.failed) == (2, 2, 0)


def test_a_reward_that_fails_only_on_groups_is_shown(settings):
    (event,) = RunFolder(api.rl(settings("ranking")).run_dir).events("reward_failed")
    assert "ZeroDivisionError" in event["cause"]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [("1e-05", "0.00001", "5"), ("1.2E+06", "1,200,000", "6"), (r"\frac{1}{2}", "0.5", "2")],
)
def test_a_number_is_read_whole(answer, right, wrong):
    assert final_number(right, answer) and not final_number(wrong, answer)


@pytest.mark.parametrize("answer", ["1000,5", "1.000.000", "1 000"])
def test_an_answer_in_another_notation_is_not_guessed_at(answer):
    with pytest.raises(ValueError, match="is not one number"):
        final_number("5", answer)
