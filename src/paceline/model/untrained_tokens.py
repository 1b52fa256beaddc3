"""Find tokens whose embedding rows the base model never trained.

A base model often has the tokens of a chat, such as the end of a turn, as some of many spare rows
that are all alike. With that table frozen, no adapter can make one likelier than the others.
"""

from collections.abc import Collection

import torch

from paceline.model.weight_files import WeightFiles

_ALIKE = 0.15
"""Rows are alike if they are nearer than this share of the usual distance between two rows."""
_SAMPLED_ROWS = 256


def untrained_tokens(
    weights: WeightFiles, targets: Collection[int], spare: Collection[int]
) -> list[int]:
    """Those `targets` whose row of the output layer is like that of another `spare` token."""
    spec = (weights.model.original or weights.model).spec
    table = spec.output_table.name
    ids = sorted(each for each in {*targets, *spare} if each < spec.vocab_size)
    if not (places := [place for place, each in enumerate(ids) if each in targets]):
        return []
    sample = weights.rows(table, range(0, spec.vocab_size, -(-spec.vocab_size // _SAMPLED_ROWS)))
    rows, usual = weights.rows(table, ids), torch.pdist(sample).quantile(0.9)
    near = torch.cdist(rows[places], rows, compute_mode="donot_use_mm_for_euclid_dist")
    counts = (near <= _ALIKE * usual).sum(1).tolist()
    return [ids[place] for place, count in zip(places, counts, strict=True) if count > 1]
