"""Score the data's own answers, as if the model had written them."""

from contextlib import closing

import numpy as np

from paceline.data.run_data import RunData
from paceline.data.tokenizer import Tokenizer
from paceline.rl.episodes import Episode, Group
from paceline.rl.sampler import Sampled
from paceline.rl.scoring import Scorer
from paceline.spec.preview import RewardCheck
from paceline.spec.settings import RlSettings

_MOST_ROWS, _MOST_FAILURES = 1000, 16


def check_rewards(settings: RlSettings, data: RunData, tokenizer: Tokenizer) -> list[RewardCheck]:
    """On rows from all over the data. Those without an answer are passed over."""
    count = min(len(data.train), _MOST_ROWS)
    indices = np.linspace(0, len(data.train) - 1, count).round().astype(int).tolist()
    groups, failures = [], 0
    with closing(Scorer(settings, data.order.steps)) as scorer:
        scores = []
        for index in indices:
            if (prompt := data.train.prompt(index)).reply.strip():
                ids = tokenizer.backend.encode(prompt.reply, add_special_tokens=False).ids
                episode = Episode(list(prompt.tokens))
                episode.take(Sampled([*ids, tokenizer.eos_id], [], True), prompt.reply)
                scores.append(scorer.score(Group(index, prompt, [episode]), 0))
        for each in scores:
            groups.append(each.result())
            if (failures := failures + bool(groups[-1].episodes[0].failures)) == _MOST_FAILURES:
                break  # each may have taken the whole timeout
    return [_check(name, groups) for name in scorer.names]


def _check(name: str, groups: list[Group]) -> RewardCheck:
    pairs = [(group.episodes[0].rewards.get(name), group.prompt) for group in groups]
    scored = [(reward, prompt) for reward, prompt in pairs if reward is not None]
    failures = [text for group in groups if (text := group.episodes[0].failures.get(name))]
    least, worst = min(scored, key=lambda each: each[0], default=(None, None))
    return RewardCheck(
        name=name,
        scored=len(scored),
        not_applicable=len(groups) - len(scored) - len(failures),
        failed=len(failures),
        mean=sum(reward for reward, _ in scored) / len(scored) if scored else None,
        least=least,
        least_answer=worst.reply if worst else None,
        first_failure=failures[0] if failures else None,
    )
