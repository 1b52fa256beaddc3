"""Play the episodes of some prompts: sample, let the environment answer, and start the scoring."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import xxhash

from paceline.data.tokenization.questions import Prompt
from paceline.rl.episodes import Episode, Group
from paceline.rl.sampler import Report, Request, Sampler
from paceline.rl.scoring import Scorer, Turn
from paceline.rl.turns import Turns
from paceline.spec.settings.sections import RlSettings

_GLANCE_S = 0.25


class Played(NamedTuple):
    groups: list[Group]
    sample_s: float
    score_s: float
    """The wait for the scores, after the sampling had ended."""


@dataclass(eq=False)
class _Play:
    """An episode that is not over."""

    group: Group
    episode: Episode
    engine_group: int
    seed: str
    length: int = 0
    turns: int = 0


class Rollouts:
    """What stays the same from one step's episodes to the next."""

    def __init__(self, settings: RlSettings, turns: Turns, scorer: Scorer, seq_len: int) -> None:
        self.settings, self.turns, self.scorer, self.seq_len = settings, turns, scorer, seq_len
        self.numbers = count()

    def play(
        self,
        sampler: Sampler,
        prompts: Mapping[int, Prompt],
        needed: int,
        samples: int,
        seed: str,
        step: int,
    ) -> Played:
        """Play `samples` episodes for each prompt, and give the `needed` groups, scored.

        They are those whose longest episodes have the fewest tokens, so no clock decides anything.
        """
        began, game = time.perf_counter(), _Game(self, step)
        for position, prompt in prompts.items():
            game.add(position, prompt, samples, f"{seed} {position}")
        while game.is_on:
            game.advance(sampler)
            game.give_up_on_the_longest(needed)
        sampler.advance([], game.dropped)
        sampled, kept = time.perf_counter(), sorted(x for _, x in sorted(game.finished)[:needed])
        scores = [game.scores.pop(position) for position in kept]
        for unwanted in game.scores.values():
            unwanted.cancel()
        while wait(scores, _GLANCE_S).not_done:
            sampler.advance([], [])  # which tells other ranks that this one lives
        return Played([x.result() for x in scores], sampled - began, time.perf_counter() - sampled)


class _Game:
    """One call of `play`. An episode is being sampled, is being answered, or is over."""

    def __init__(self, rollouts: Rollouts, step: int) -> None:
        self._rollouts, self._step = rollouts, step
        self._open: dict[int, list[_Play]] = {}
        """By the group's position. It keeps those of its episodes that are over too."""
        self._left: dict[int, int] = {}
        self._sampling: dict[int, _Play] = {}
        self._answering: dict[Future[Turn], _Play] = {}
        self._new: list[Request] = []
        self.dropped: set[int] = set()
        self.finished: list[tuple[int, int]] = []
        """Each group's greatest length, and its position."""
        self.scores: dict[int, Future[Group]] = {}

    @property
    def is_on(self) -> bool:
        return bool(self._open)

    def add(self, position: int, prompt: Prompt, samples: int, seed: str) -> None:
        tokens = self._rollouts.turns.opening(prompt)
        group = Group(position, prompt, [Episode(list(tokens)) for _ in range(samples)])
        plays = [
            _Play(group, x, len(self._left), f"{seed} {n}") for n, x in enumerate(group.episodes)
        ]
        self._open[position], self._left[position] = plays, samples
        for each in plays:
            self._ask(each)

    def advance(self, sampler: Sampler) -> None:
        new, dropped, self._new, self.dropped = self._new, self.dropped, [], set()
        for report in sampler.advance(new, dropped):
            self._hear(report)
        answered = wait(self._answering, 0 if self._sampling else _GLANCE_S, FIRST_COMPLETED).done
        for each in answered:
            self._go_on(self._answering.pop(each), each.result())

    def give_up_on_the_longest(self, needed: int) -> None:
        """Drop each group that is already longer than `needed` others were when they ended."""
        if len(self.finished) < needed:
            return
        bar = sorted(self.finished)[needed - 1]
        for position, plays in [*self._open.items()]:
            if (max(each.length for each in plays), position) > bar:
                del self._open[position]
        self.dropped |= {n for n, x in self._sampling.items() if x.group.position not in self._open}
        self._new = [each for each in self._new if each.number not in self.dropped]
        self._sampling = {n: x for n, x in self._sampling.items() if n not in self.dropped}
        self._answering = {
            k: x for k, x in self._answering.items() if x.group.position in self._open
        }

    def _ask(self, play: _Play) -> None:
        episode, number = play.episode, next(self._rollouts.numbers)
        seed = xxhash.xxh3_64_intdigest(f"{play.seed} {play.turns}".encode())
        room = self._room(episode, [])
        self._new.append(Request(number, play.engine_group, list(episode.tokens), room, seed))
        self._sampling[number] = play
        play.turns += 1

    def _room(self, episode: Episode, more: Sequence[int]) -> int:
        in_context = self._rollouts.seq_len - len(episode.tokens) - len(more)
        return min(self._rollouts.settings.max_tokens - len(episode.drawn), in_context)

    def _hear(self, report: Report) -> None:
        play, rollouts = self._sampling[report.number], self._rollouts
        episode, play.length = play.episode, len(play.episode.drawn) + report.length
        if report.result is None:
            return
        del self._sampling[report.number]
        episode.take(report.result, rollouts.turns.text(report.result.tokens))
        if rollouts.settings.environment and not episode.is_cut_off:
            self._answering[rollouts.scorer.answer(play.group.prompt, episode)] = play
        else:
            self._end(play)

    def _go_on(self, play: _Play, replies: Turn) -> None:
        episode, rollouts = play.episode, self._rollouts
        if replies:
            more = rollouts.turns.between(play.group.prompt, episode, replies)
            if play.turns < rollouts.settings.max_turns and self._room(episode, more) > 0:
                episode.messages += replies
                episode.tokens += more
                return self._ask(play)
            episode.is_cut_off = True
        return self._end(play)

    def _end(self, play: _Play) -> None:
        position = play.group.position
        self._left[position] -= 1
        if not self._left[position]:
            self.finished.append((max(x.length for x in self._open.pop(position)), position))
            self.scores[position] = self._rollouts.scorer.score(play.group, self._step)
