import pytest

from tests.support import oracle
from tests.support.post_training import each_watched, rl_settings, watched
from tests.support.ranks import on_ranks

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
USUAL = {"rl__kl_weight": 0.2, "rl__tail_batching": 0.5, "data__holdout": 0.2}
KINDS = {"full": {}, "lora": {"lora__rank": 3, "optimizer__lr": 3e-3}, "experts": {}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "cases"),
    [
        (2, ["full fsdp=2", "full tp=2", "lora pp=2", "experts dp=2,ep=2"]),
        (
            2,
            [
                "full dp=2",
                "full pp=2",
                "full cp=2",
                "lora tp=2",
                "lora fsdp=2",
                "experts tp=2,ep=2",
                "full fsdp=2 2",
                "full tp=2 1",
            ],
        ),
        (4, ["full fsdp=2,tp=2", "lora pp=2,cp=2 2"]),
    ],
)
def test_any_layout_draws_the_same_tokens_and_has_the_same_gradients(
    terse, tiny, tmp_path, size, cases
):
    """A last number is the sampler's own `tp`."""

    def settings(name, kind, layout="auto", tp=None):
        model = (
            tiny("qwen3_moe", tie_word_embeddings=True, **EXPERTS) if kind == "experts" else terse
        )
        values = USUAL | KINDS[kind] | {"parallel__layout": layout, "rl__sampler_tp": tp}
        return rl_settings(model, tmp_path / name, **values)

    alone = {kind: watched(settings(kind, kind)) for kind in {each.split()[0] for each in cases}}
    jobs = [settings(str(number), *each.split()) for number, each in enumerate(cases)]
    for case, seen in zip(cases, on_ranks(size, each_watched, jobs)[0], strict=True):
        expected = alone[case.split()[0]]
        assert seen.tokens == expected.tokens, case
        # After one update an adapter's B is next to zero, so some of A's gradients are mostly
        # cancellation: other micro-batches in one process move them by 6e-5.
        tolerances = (1e-4, 1e-3 if case.startswith("lora") else 1e-4)
        for each in zip(seen.gradients, expected.gradients, tolerances, strict=True):
            oracle.assert_equal(*each)
        last, theirs = seen.folder.metrics()[-1], expected.folder.metrics()[-1]
        assert last["max_log_prob_gap"] < 1e-4 < last["kl"], case
        for name in ("loss", "kl", "reward", "eval_reward", "entropy"):
            assert last[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6), (case, name)
