"""`paceline export`."""

import argparse

from paceline import api
from paceline.cli.output import print_json
from paceline.spec.terminal import printable

HELP = "turn a checkpoint into a Hugging Face folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN_OR_CHECKPOINT", help="a path or URL; a run's newest is the default")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--step", metavar="N|best", help="a run's checkpoint (default: newest)")
    add("--merge", action="store_true", help="fold a LoRA adapter into its base")
    add("--dtype", choices=("fp32", "bf16"), help="by default, as the run would have written it")
    add("--model", metavar="NAME_OR_DIR", help="an adapter's base, if that has moved")


def run(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("merge", "dtype", "model", "step")}
    result = api.export(arguments.source, arguments.out, **options)
    if arguments.json:
        print_json(result)
    else:
        print(printable(f"Wrote step {result.step:,} to {result.model_dir}"))
