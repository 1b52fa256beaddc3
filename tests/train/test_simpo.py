import pytest
import torch

from paceline import api
from tests.support import oracle, training
from tests.support.examples import write_jsonl
from tests.support.post_training import each_watched, watched
from tests.support.ranks import on_ranks

BETA, GAMMA = 2.5, 1.4
ROWS = [
    {"prompt": "Count" + " on" * n + ":", "chosen": f" {n}" * (1 + n % 3), "rejected": " no" * n}
    for n in range(1, 6)
]


def simpo(model, out, **values):
    usual = {"training__objective": "simpo", "simpo__beta": BETA, "simpo__gamma": GAMMA}
    usual |= {"data__raw_prompts": True, "training__batch_size": 5, "training__steps": 1}
    data = write_jsonl(out.with_suffix(".jsonl"), ROWS)
    return training.settings(model, data, out, **usual | values)


def the_papers_loss(model):
    """The loss of arXiv 2405.14734, and the mean margin. A token is a byte, or the closing one."""

    def reward(prompt, reply):
        tokens = torch.tensor([*(prompt + reply).encode(), model.config.eos_token_id])
        log_probs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        of_reply = log_probs.gather(1, tokens[1:, None])[len(prompt) - 1 :]
        return BETA / len(of_reply) * of_reply.sum()

    margins = torch.stack(
        [reward(x["prompt"], x["chosen"]) - reward(x["prompt"], x["rejected"]) for x in ROWS]
    )
    return -(margins - GAMMA).sigmoid().log().mean(), margins.mean()


def test_the_loss_and_gradients_equal_the_papers_in_float64(tiny, tmp_path):
    model = oracle.load(tiny(), torch.float64)
    loss, margin = the_papers_loss(model)
    loss.backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    layouts = ("fsdp", "tp", "pp", "cp")
    jobs = [simpo(tiny(), tmp_path / x, parallel__layout=f"{x}=2") for x in layouts]
    alone = watched(simpo(tiny(), tmp_path / "alone", training__micro_batch_tokens=50))
    for seen in (alone, *on_ranks(2, each_watched, jobs)[0]):
        (step,) = seen.folder.metrics()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-6)
        assert step["margin"] == pytest.approx(margin.item(), abs=1e-5)
        oracle.assert_equal(seen.gradients[0], expected)
        assert not seen.folder.events("reference_scored")


def test_its_settings_are_refused_under_another_objective(tiny, tmp_path):
    with pytest.raises(api.UserError, match="no effect without --objective simpo"):
        api.train(simpo(tiny(), tmp_path / "run", training__objective="dpo"))
