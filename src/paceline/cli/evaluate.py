"""`paceline eval`."""

import argparse

from paceline.cli.arguments import add_setting_flags, overrides_from
from paceline.cli.output import is_first_of_job, print_json, printable

HELP = "measure the loss and perplexity of a model, run or checkpoint"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data = ("--model", "--data", "--seq-len", "--batch-size", "--steps", "--tokens", "--seed")
    add_setting_flags(parser, *data, "--devices", "--layout", "--precision")
    parser.add_argument("--step", metavar="N|best", help="of a run, another than the newest")


def run(arguments: argparse.Namespace) -> None:
    from paceline import api

    overrides = overrides_from(arguments)
    if "data.train" in overrides:
        overrides["data.eval"] = ()
    result = api.evaluate(api.load_settings(arguments.run_file, overrides), step=arguments.step)
    if not is_first_of_job():
        return
    if arguments.json:
        print_json(result)
        return
    step = "" if result.step is None else f" at step {result.step:,}"
    print(
        f"{printable(result.model)}{step}: loss {result.loss:.4f}, perplexity "
        f"{result.perplexity:,.2f}, on {result.targets:,} targets in {result.examples:,} examples."
    )
    for name, loss in result.sources.items():
        print(f"{name}: loss {loss:.4f}")
