"""`paceline prepare`."""

import argparse
import dataclasses
import json

from paceline import api
from paceline.cli.arguments import add_setting_flags, overrides_from
from paceline.spec.terminal import printable
from paceline.spec.units import counted

HELP = "tokenise data ahead of time, into a folder that --data takes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, "--model", "--data", "--seq-len", "--objective")
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="a new folder, or an unfinished one to resume")
    add(
        "--shard", type=_shard, default=(0, 1), metavar="I/N", help="this is machine I of N, from 0"
    )
    add("--cores", type=int, metavar="N", help="by default, all")


def run(arguments: argparse.Namespace) -> None:
    settings = api.load_settings(arguments.run_file, overrides_from(arguments))
    results = api.prepare(settings, arguments.out, shard=arguments.shard, cores=arguments.cores)
    if arguments.json:
        print(json.dumps({"sources": [*map(dataclasses.asdict, results)]}, indent=2, default=str))
    for each in () if arguments.json else results:
        if each.tokens is None or each.rows is None:
            done = f"{each.parts_done:,} of its {each.parts:,} parts"
            line = f"has {done}. Other shards have the rest"
        else:
            line = f"has {counted(each.tokens, 'token')} from {counted(each.rows, 'row')}"
        print(printable("\n".join([*each.notices, f"{each.data_dir} {line}."])))


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form 3/16")
    return int(number), int(count)
