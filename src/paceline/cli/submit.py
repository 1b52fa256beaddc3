"""`paceline submit`."""

import argparse
import shlex
import sys

from paceline.cli.arguments import add_run_flags, overrides_from
from paceline.cli.output import print_json, printable
from paceline.spec.units import counted, duration

HELP = "plan a run, and send it to Slurm, Kubernetes or Ray"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, dry_run="print what would be sent, and stop")
    parser.add_argument(
        "--to",
        required=True,
        choices=("slurm", "kubernetes", "kuberay", "ray"),
        help="kuberay makes a Ray cluster on Kubernetes, and ray uses one that exists",
    )


def run(arguments: argparse.Namespace) -> None:
    from paceline import api

    settings = api.load_settings(arguments.run_file, overrides_from(arguments))
    options = {"dry_run": arguments.dry_run, "accept_changes": arguments.accept_changes}
    result = api.submit(settings, arguments.to, **options)
    if arguments.json:
        return print_json(result)
    plan = result.plan
    print(
        f"Planned for {counted(plan.devices, 'device')} on {counted(result.nodes, 'node')}: "
        f"{plan.layout}, {duration(plan.step_time_s)} a step, {plan.peak_memory_gib:.1f} GiB.",
        file=sys.stderr,
    )
    if result.job is None:
        return print(printable(result.sent) if sys.stdout.isatty() else result.sent, end="")
    folder = printable(shlex.quote(settings.output.dir))
    return print(f"Sent as job {result.job}. To follow it: paceline logs --follow {folder}")
