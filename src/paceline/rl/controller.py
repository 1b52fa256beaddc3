"""Rank 0's part of a run: the prompts' queue, the episodes and their rewards. It needs no torch."""

from typing import NamedTuple

from paceline.data.loading.run_data import RunData
from paceline.inference.vocabulary import Vocabulary
from paceline.rl.episodes import Group
from paceline.rl.failures import FailureWatch
from paceline.rl.rollouts import Played, Rollouts
from paceline.rl.rounds import Round, plan_round
from paceline.rl.sampler import Sampler
from paceline.rl.scoring import Scorer
from paceline.rl.turns import Turns
from paceline.spec.model.source import ModelSource
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RunSettings

_HELD_OUT_AT_ONCE = 1024


class Experience(NamedTuple):
    played: Played
    round: Round
    deferred: tuple[int, ...]
    """After this round."""


class Controller:
    def __init__(
        self, settings: RunSettings, source: ModelSource, data: RunData, folder: RunFolder
    ) -> None:
        self._settings, self._data, self._failures = settings, data, FailureWatch(folder)
        vocabulary, self._scorer = Vocabulary(source), Scorer(settings.rl, data.order.steps)
        turns = Turns(vocabulary.tokenizer, vocabulary.stop_ids, self._scorer.tools, data.seq_len)
        self._rollouts = Rollouts(settings.rl, turns, self._scorer, data.seq_len)
        self.deferred: tuple[int, ...] = ()

    def close(self) -> None:
        self._scorer.close()

    def experience(self, step: int, sampler: Sampler) -> Experience:
        """For one step after another. A draw follows from the seed, the step and the prompt."""
        order, rl = self._data.order, self._settings.rl
        round = plan_round(order, step, self.deferred, rl.tail_batching)
        prompts = map(self._data.train.prompt, order.at(round.started))
        played = self._rollouts.play(
            sampler,
            dict(zip(round.started, prompts, strict=True)),
            round.needed,
            rl.group_size,
            f"{order.seed} {step}",
            step,
        )
        self._failures.check(played.groups, step, is_last=step == order.steps)
        self.deferred = round.deferred_after({group.position for group in played.groups})
        return Experience(played, round, self.deferred)

    def held_out(self, step: int, sampler: Sampler) -> list[Group]:
        """With the same random numbers every time, so that only the weights differ."""
        (corpus, indices), samples = self._data.held_out_part, self._settings.rl.eval_samples
        groups, seed = [], f"{self._data.order.seed} held out"
        for start in range(0, len(indices), size := max(_HELD_OUT_AT_ONCE // samples, 1)):
            prompts = {index: corpus.prompt(index) for index in indices[start : start + size]}
            groups += self._rollouts.play(sampler, prompts, size, samples, seed, step + 1).groups
        self._failures.check(groups, step)
        return groups
