"""Training data, as examples and as files."""

import json

import numpy as np

from paceline.data.loading.example import NO_TARGET, Example


def document(length, prompt=0, seed=0):
    """Random tokens, of which those after the first `prompt` are targets."""
    tokens = np.random.default_rng([seed, length]).integers(0, 257, length)
    labels = np.append(tokens[1:], NO_TARGET)
    labels[: max(prompt - 1, 0)] = NO_TARGET
    return Example(tokens, labels, [length])


def unequal_documents(seed=0):
    sizes = [(23, 20), (5, 1), (31, 4), (9, 9), (14, 6), (3, 2), (40, 11), (18, 1)]
    return [document(length, prompt, seed) for length, prompt in sizes]


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_chats(path, count=12):
    rows = [
        {"messages": chat(f"Say {n}" + "!" * (n % 7), str(n) * (1 + n % 5))} for n in range(count)
    ]
    return write_jsonl(path, rows)
