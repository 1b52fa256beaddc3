"""`paceline eval`."""

import argparse

from paceline import api
from paceline.cli.arguments import add_setting_flags, overrides_from
from paceline.cli.output import show
from paceline.spec.terminal import printable
from paceline.spec.units import counted

HELP = "measure the loss and perplexity of a model, run or checkpoint"
_OWN_HELP = {
    "--model": "a Hub name, or the folder of a model, adapter, run or checkpoint",
    "--steps": "only N random batches",
    "--tokens": "only random batches of N tokens in all",
    "--batch-size": "examples in a batch (default 8)",
    "--seed": "for the choice of batches",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = ("--data", "--seq-len", "--devices", "--layout", "--precision")
    add_setting_flags(parser, *usual, *_OWN_HELP, helps=_OWN_HELP)
    parser.add_argument("--step", metavar="N|best", help="a run's checkpoint (default: newest)")


def run(arguments: argparse.Namespace) -> None:
    overrides = overrides_from(arguments)
    if "data.train" in overrides:
        overrides = {"data.eval": (), "data.holdout": 0} | overrides
    result = api.evaluate(api.load_settings(arguments.run_file, overrides), step=arguments.step)
    show(result, arguments.json, _print_result)


def _print_result(result: "api.EvalResult") -> None:
    step = "" if result.step is None else f" at step {result.step:,}"
    print(
        f"{printable(result.model)}{step}: loss {result.loss:.4f}, perplexity "
        f"{result.perplexity:,.2f}, on {counted(result.targets, 'target')} in "
        f"{counted(result.examples, 'example')}."
    )
    for name, loss in result.sources.items():
        print(f"{name}: loss {loss:.4f}")
