"""`paceline probe`."""

import argparse
import sys
from pathlib import Path

from paceline import api
from paceline.cli.output import is_rank_zero
from paceline.spec.errors import UserError
from paceline.spec.terminal import printable

HELP = "measure the local devices, and write a cluster file for plan and train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--devices", type=int, metavar="N", help="workers to measure (default: every GPU, or one)")
    add("--out", metavar="CLUSTER.toml", help="a new file to write the result to")
    add(
        "--from",
        dest="recordings",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="calibrate from nccl-tests output or finished runs instead",
    )
    add("--cluster", metavar="NAME_OR_FILE", help="what --from calibrates, such as 64xh100")


def run(arguments: argparse.Namespace) -> None:
    from paceline.spec.text_files import write_new

    if arguments.out and Path(arguments.out).expanduser().exists():
        raise UserError(f"--out {arguments.out} exists. Choose a new name; nothing was changed.")
    cluster = api.probe(
        arguments.devices, cluster=arguments.cluster, recordings=arguments.recordings
    )
    if not is_rank_zero():
        return
    as_json = cluster.model_dump_json(indent=2, exclude_none=True)
    print(as_json if arguments.json else printable(cluster.to_toml().strip()))
    if arguments.out:
        write_new(Path(arguments.out), cluster.to_toml())
        print(f"Wrote it. Give plan or train --cluster {arguments.out}", file=sys.stderr)
