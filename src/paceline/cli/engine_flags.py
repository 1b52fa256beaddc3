"""The flags that `generate` and `serve` share."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline.api import EngineSettings

_SIZES = {
    "--devices": "split each layer over so many GPUs, or else processes",
    "--max-len": "most tokens in a prompt and its completion",
    "--max-batch": "completions that run at once",
    "--batch-tokens": "tokens in one step; a longer prompt goes in chunks",
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_DIR", help="a Hub name, a model or a run folder")
    add("--precision", choices=("auto", "bf16", "fp32"), default="auto")
    add("--weight-bits", type=int, choices=(4, 8), help="hold the matrices in so many bits; lossy")
    add("--cache-gib", type=float, metavar="N", help="for keys and values, on each device")
    add("--no-prefix-cache", action="store_true", help="share nothing between requests")
    for flag, meaning in _SIZES.items():
        add(flag, type=int, metavar="N", help=meaning)


def engine_settings(arguments: argparse.Namespace) -> "EngineSettings":
    from paceline import api

    names = ["precision", "weight_bits", "cache_gib", *(x[2:].replace("-", "_") for x in _SIZES)]
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    return api.EngineSettings(prefix_cache=not arguments.no_prefix_cache, **given)
