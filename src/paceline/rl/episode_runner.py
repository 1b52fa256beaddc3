"""Run the episodes of some prompts: sample, let the environment answer, and start the scoring."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import count
from typing import Any

import xxhash

from paceline.data.formats.messages import Message
from paceline.data.tokenization.prompts import Prompt
from paceline.data.tokenization.tokenizer import Tokenizer
from paceline.rl.episodes import Episode, Group, RolloutBatch
from paceline.rl.sampler import SampleOutput, Sampler, SampleRequest
from paceline.rl.scoring import Scorer, Turn
from paceline.spec.errors import RunError, UserError
from paceline.spec.settings.sections import RlSettings

_MARK = "zq7tu4rn"
_POLL_S = 0.25


class Turns:
    """The template's tokens around the model's turns. Sampled tokens are never retokenized."""

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: set[int], tools: list[Any] | None, seq_len: int
    ) -> None:
        """`tools` are the environment's, for the prompts that list none."""
        self._tokenizer, self._stop_ids, self._seq_len = tokenizer, stop_ids, seq_len
        self._tools = tools

    def opening(self, prompt: Prompt) -> list[int]:
        if prompt.tools or not self._tools:
            return prompt.tokens
        text = self._tokenizer.prompt(prompt.messages, self._tools, prompt.template_args)
        tokens = self._ids(text)
        if len(tokens) >= self._seq_len:
            raise RunError(
                f"With the environment's tools, a prompt has {len(tokens):,} tokens. Raise "
                "--seq-len."
            )
        return tokens

    def text(self, tokens: list[int]) -> str:
        content = tokens[:-1] if tokens[-1] in self._stop_ids else tokens
        return str(self._tokenizer.backend.decode(content, skip_special_tokens=True))

    def between(self, prompt: Prompt, episode: Episode, replies: list[Message]) -> list[int]:
        """The tokens between the end of the model's turn and the start of its next.

        The template renders the replies after a placeholder for that turn, since it may rewrite the
        real one, for example by dropping its reasoning.
        """
        placeholder = episode.messages[-1] | {"content": _MARK}
        placeholder.pop("tool_calls", None)
        messages, tools = [*prompt.messages, placeholder, *replies], prompt.tools or self._tools
        try:
            text = self._tokenizer.prompt(messages, tools, prompt.template_args)
        except UserError as error:
            raise RunError(f"The environment's reply cannot be laid out: {error}") from None
        tokens = self._ids(text.partition(_MARK)[2])
        # The template ends the turn too, perhaps after a space.
        ends = [place for place, token in enumerate(tokens[:2]) if token in self._stop_ids]
        return tokens[ends[0] + 1 :] if ends else tokens

    def _ids(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode([text])[0].ids)


@dataclass(eq=False)
class _Running:
    """An episode that is not over."""

    group: Group
    episode: Episode
    engine_group: int
    seed: str
    length: int = 0
    turns: int = 0


class EpisodeRunner:
    """Moves each episode between sampling and the environment's reply, until it is over."""

    def __init__(self, settings: RlSettings, turns: Turns, scorer: Scorer, seq_len: int) -> None:
        self._settings, self._turns, self._scorer, self._seq_len = settings, turns, scorer, seq_len
        self._numbers = count()

    def run(
        self,
        sampler: Sampler,
        prompts: Mapping[int, Prompt],
        needed: int,
        samples: int,
        seed: str,
        step: int,
    ) -> RolloutBatch:
        """Run `samples` episodes for each prompt, and return the `needed` groups, scored.

        The groups with the shortest longest episodes are kept, so timing never affects the result.
        """
        start = time.perf_counter()
        self._reset(step)
        for position, prompt in prompts.items():
            self._add(position, prompt, samples, f"{seed} {position}")
        while self._open:
            self._advance(sampler)
            self._abort_the_longest(needed)
        sampler.step([], self._aborted)
        sampled, kept = time.perf_counter(), sorted(x for _, x in sorted(self._finished)[:needed])
        scores = [self._scores.pop(position) for position in kept]
        for unwanted in self._scores.values():
            unwanted.cancel()
        while wait(scores, _POLL_S).not_done:
            sampler.step([], [])  # which tells other ranks that this one lives
        groups = [each.result() for each in scores]
        return RolloutBatch(groups, sampled - start, time.perf_counter() - sampled)

    def _reset(self, step: int) -> None:
        self._step = step
        self._open: dict[int, list[_Running]] = {}
        """The unfinished groups by position, each with all its episodes, finished or not."""
        self._left: dict[int, int] = {}
        self._sampling: dict[int, _Running] = {}
        self._answering: dict[Future[Turn], _Running] = {}
        self._new: list[SampleRequest] = []
        self._aborted: set[int] = set()
        self._finished: list[tuple[int, int]] = []
        """(longest episode, position) for each finished group."""
        self._scores: dict[int, Future[Group]] = {}

    def _add(self, position: int, prompt: Prompt, samples: int, seed: str) -> None:
        tokens = self._turns.opening(prompt)
        group = Group(position, prompt, [Episode(list(tokens)) for _ in range(samples)])
        episodes = [
            _Running(group, x, len(self._left), f"{seed} {n}") for n, x in enumerate(group.episodes)
        ]
        self._open[position], self._left[position] = episodes, samples
        for each in episodes:
            self._request_turn(each)

    def _advance(self, sampler: Sampler) -> None:
        new, aborted, self._new, self._aborted = self._new, self._aborted, [], set()
        for output in sampler.step(new, aborted):
            self._on_output(output)
        answered = wait(self._answering, 0 if self._sampling else _POLL_S, FIRST_COMPLETED).done
        for each in answered:
            self._on_reply(self._answering.pop(each), each.result())

    def _abort_the_longest(self, needed: int) -> None:
        """Drop each group that is already longer than `needed` others were when they ended."""
        if len(self._finished) < needed:
            return
        cutoff = sorted(self._finished)[needed - 1]
        for position, episodes in [*self._open.items()]:
            if (max(each.length for each in episodes), position) > cutoff:
                del self._open[position]
        sampling, answering = self._sampling.items(), self._answering.items()
        self._aborted |= {n for n, x in sampling if x.group.position not in self._open}
        self._new = [each for each in self._new if each.number not in self._aborted]
        self._sampling = {n: x for n, x in sampling if n not in self._aborted}
        self._answering = {k: x for k, x in answering if x.group.position in self._open}

    def _request_turn(self, running: _Running) -> None:
        episode, number = running.episode, next(self._numbers)
        seed = xxhash.xxh3_64_intdigest(f"{running.seed} {running.turns}".encode())
        room, tokens = self._room(episode, []), list(episode.tokens)
        self._new.append(SampleRequest(number, running.engine_group, tokens, room, seed))
        self._sampling[number] = running
        running.turns += 1

    def _room(self, episode: Episode, more: Sequence[int]) -> int:
        in_context = self._seq_len - len(episode.tokens) - len(more)
        return min(self._settings.max_tokens - len(episode.sampled_positions), in_context)

    def _on_output(self, output: SampleOutput) -> None:
        running = self._sampling[output.number]
        episode = running.episode
        running.length = len(episode.sampled_positions) + output.length
        if not output.tokens:
            return
        del self._sampling[output.number]
        episode.take(output, self._turns.text([*output.tokens]))
        if self._settings.environment and not episode.is_cut_off:
            self._answering[self._scorer.answer(running.group.prompt, episode)] = running
        else:
            self._end(running)

    def _on_reply(self, running: _Running, replies: Turn) -> None:
        episode = running.episode
        if replies:
            more = self._turns.between(running.group.prompt, episode, replies)
            if running.turns < self._settings.max_turns and self._room(episode, more) > 0:
                episode.messages += replies
                episode.tokens += more
                return self._request_turn(running)
            episode.is_cut_off = True
        return self._end(running)

    def _end(self, running: _Running) -> None:
        position = running.group.position
        self._left[position] -= 1
        if not self._left[position]:
            self._finished.append((max(x.length for x in self._open.pop(position)), position))
            self._scores[position] = self._scorer.score(running.group, self._step)
