"""`paceline submit`."""

import argparse
import shlex
import sys

from paceline import api
from paceline.cli.arguments import add_reward_flag, add_run_flags, run_settings
from paceline.cli.output import print_json
from paceline.spec.terminal import printable
from paceline.spec.units import counted, duration

HELP = "plan a run, and send it to Slurm, Kubernetes or Ray"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, dry_run="print what would be sent, and stop")
    add_reward_flag(parser)
    add = parser.add_argument
    add("--prepare", type=int, metavar="TASKS", help="send `prepare` instead, as an array job")
    add(
        "--to",
        required=True,
        choices=("slurm", "kubernetes", "kuberay", "ray"),
        help="kuberay makes a Ray cluster on Kubernetes, and ray uses one that exists",
    )


def run(arguments: argparse.Namespace) -> None:
    settings, to, dry_run = run_settings(arguments), arguments.to, arguments.dry_run
    if arguments.prepare is None:
        result = api.submit(settings, to, dry_run=dry_run, accept_changes=arguments.accept_changes)
    elif vars(arguments)["output.dir"] is None:
        raise api.UserError("Give --out, the folder to prepare the data into.")
    else:
        result = api.submit_prepare(settings, to, arguments.prepare, dry_run=dry_run)
    if arguments.json:
        return print_json(result)
    if plan := result.plan:
        print(
            f"Planned for {counted(plan.devices, 'device')} on {counted(result.nodes, 'node')}: "
            f"{plan.layout}, {duration(plan.step_time_s)} a step, {plan.peak_memory_gib:.1f} GiB.",
            file=sys.stderr,
        )
    if result.job is None:
        return print(printable(result.sent) if sys.stdout.isatty() else result.sent, end="")
    folder = printable(shlex.quote(settings.output.dir))
    return print(f"Sent as job {result.job}. To follow it: paceline logs --follow {folder}")
