"""What a run would train on, for a person to check before it starts."""

import itertools

import numpy as np

from paceline.data.loading.example import NO_TARGET, Example
from paceline.data.loading.loader import DataLoader
from paceline.data.tokenization.tokenizer import Tokenizer
from paceline.spec.run.result import Passage, Preview
from paceline.spec.settings.sections import RowKind


def preview_data(data: DataLoader, notices: list[str], samples: int, kind: RowKind) -> Preview:
    corpus, counts = data.datasets.train, data.datasets.train.summary.counts
    tokenizer = data.datasets.tokenizer
    spread = np.linspace(0, len(corpus) - 1, min(samples, len(corpus))).round().astype(int)
    return Preview(
        rows=corpus.summary.rows,
        examples=data.sampler.order.per_epoch,
        held_out_examples=data.datasets.held_out_size,
        tokens=corpus.tokens,
        targets=corpus.targets,
        steps=data.sampler.steps,
        seq_len=data.datasets.seq_len,
        empty_rows=counts.get("empty", 0),
        too_long_rows=counts.get("too_long", 0),
        cut_rows=counts.get("cut", 0),
        notices=notices,
        samples=[_sample(corpus[index], tokenizer, kind) for index in spread.tolist()],
    )


def _sample(example: Example, tokenizer: Tokenizer, kind: RowKind) -> list[Passage]:
    if kind == "prompts":
        text = tokenizer.backend.decode(example.tokens.tolist(), skip_special_tokens=False)
        return [Passage(text, False)]
    if kind == "replies":
        return passages(example, tokenizer)
    middle, found = example.lengths[0], []
    for title, side in (("Chosen:\n", slice(middle)), ("\nRejected:\n", slice(middle, None))):
        own = Example(example.tokens[side], example.labels[side], [])
        found += [Passage(title, False), *passages(own, tokenizer)]
    return found


def passages(example: Example, tokenizer: Tokenizer) -> list[Passage]:
    flags = [False, *(example.labels[:-1] != NO_TARGET).tolist()]
    tokens, found, end = example.tokens.tolist(), [], 0
    for is_target, run in itertools.groupby(flags):
        start, end = end, end + len(list(run))
        # Decoding from a token earlier keeps the space that SentencePiece drops at a start.
        lead, text = (
            tokenizer.backend.decode(tokens[max(start - 1, 0) : stop], skip_special_tokens=False)
            for stop in (start, end)
        )
        found.append(Passage(text[len(lead) :], is_target))
    return found
