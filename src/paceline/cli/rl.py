"""`paceline rl`."""

import argparse
from typing import TYPE_CHECKING

from paceline.cli.arguments import add_reward_flag, add_run_flags, run_settings
from paceline.cli.output import is_first_of_job, print_json, print_table
from paceline.cli.train import print_samples, shortened, steps_taken
from paceline.spec.terminal import printable

if TYPE_CHECKING:
    from paceline.api import Preview, TrainResult

HELP = "improve a model by reinforcement learning from rewards"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, dry_run="show the prompts, score the data's own answers, and stop")
    add_reward_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    from paceline import api

    settings = run_settings(arguments)
    result = (
        api.preview_rl(settings)
        if arguments.dry_run
        else api.rl(settings, accept_changes=arguments.accept_changes)
    )
    if not is_first_of_job():
        return
    if arguments.json:
        print_json(result)
    elif isinstance(result, api.Preview):
        _print_preview(result)
    else:
        _print_result(result)


def _print_result(result: "TrainResult") -> None:
    from paceline.spec.run.result import headline

    if result.samples_per_s:
        print(
            f"Trained {steps_taken(result)} in {result.train_time_s:,.0f} s: "
            f"{result.samples_per_s:,.1f} samples/s, peak memory {result.peak_memory_gib:.1f} GiB."
        )
        last = headline({"reward": result.reward}) or "reward unknown"
        print(f"Last {last}." + f" Held-out {headline(result.held_out)}." * bool(result.held_out))
    print(printable(f"The result is in {result.model_dir}"))


def _print_preview(preview: "Preview") -> None:
    print_samples(preview)
    print(
        f"Rows: {preview.rows:,}. Prompts: {preview.examples:,} to train on, "
        f"{preview.held_out_examples:,} held out. Steps: {preview.steps:,}."
    )
    for notice in preview.notices:
        print(printable(notice))
    if not any(each.scored + each.not_applicable + each.failed for each in preview.rewards):
        print("The rewards load, but the data has no answers to try them on.")
        return
    print("\nThe data's own answers, as the rewards score them:")
    print_table(
        [
            {
                "Reward": each.name,
                "Scored": f"{each.scored:,}",
                "Mean": "" if each.mean is None else f"{each.mean:.3f}",
                "Least": "" if each.least is None else f"{each.least:.3f}",
                "Not applicable": f"{each.not_applicable:,}",
                "Failed": f"{each.failed:,}",
            }
            for each in preview.rewards
        ]
    )
    for each in preview.rewards:
        if each.least_answer and each.least is not None and each.least < max(each.mean or 0, 1e-9):
            print(
                printable(f"\n{each.name} gives {each.least:g} to: {shortened(each.least_answer)}")
            )
        if each.first_failure:
            print(printable(f"\n{each.name} failed:\n{each.first_failure}"))
