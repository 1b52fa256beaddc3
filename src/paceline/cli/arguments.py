"""The flags that stand for run settings. They mean the same in every command."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.api import RunSettings

# Each flag's setting, and what else argparse needs. The settings themselves check the values.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--model": ("model.name", {"metavar": "NAME_OR_DIR", "help": "a Hub name or a folder"}),
    "--data": (
        "data.train",
        {
            "metavar": "FILE",
            "nargs": "+",
            "action": "extend",
            "help": "a file, folder, glob or Hub data set; may be repeated",
        },
    ),
    "--out": ("output.dir", {"metavar": "DIR", "help": "the run folder; a run in it is resumed"}),
    "--objective": (
        "training.objective",
        {"metavar": "NAME", "help": "train: next_token or dpo; rl: grpo, dapo, dr_grpo or rloo"},
    ),
    "--steps": ("training.steps", {"metavar": "N", "help": "stop after N optimiser steps"}),
    "--epochs": ("training.epochs", {"metavar": "N", "help": "passes over the data (default 1)"}),
    "--tokens": ("training.tokens", {"metavar": "N", "help": "stop after N tokens, such as 1.5T"}),
    "--batch-size": (
        "training.batch_size",
        {"metavar": "N", "help": "examples in a step, over all ranks (default 8)"},
    ),
    "--seq-len": ("data.seq_len", {"metavar": "N", "help": "most tokens in an example"}),
    "--lr": ("optimizer.lr", {"metavar": "RATE", "help": "the peak learning rate"}),
    "--seed": ("training.seed", {"metavar": "N", "help": "for the order and fresh weights"}),
    "--from-scratch": (
        "model.from_scratch",
        {"action": "store_const", "const": True, "help": "start from random weights"},
    ),
    "--lora-rank": ("lora.rank", {"metavar": "N", "help": "train adapters of this rank only"}),
    "--eval-data": (
        "data.eval",
        {"metavar": "FILE", "nargs": "+", "action": "extend", "help": "for the held-out loss"},
    ),
    "--devices": (
        "parallel.devices",
        {"metavar": "N", "help": "workers on this machine: GPUs if it has any, else processes"},
    ),
    "--layout": (
        "parallel.layout",
        {
            "metavar": "SIZES",
            "help": "auto, or sizes of dp, fsdp, tp, pp, cp and ep, as in fsdp=4,tp=2",
        },
    ),
    "--nodes": (
        "parallel.nodes",
        {"metavar": "N|MIN:MAX", "help": "machines that run this command; more are spares"},
    ),
    "--rendezvous": (
        "parallel.rendezvous",
        {"metavar": "HOST[:PORT]", "help": "the machine at which the nodes meet"},
    ),
    "--save-every": (
        "checkpoint.every",
        {"metavar": "N", "help": "steps between checkpoints; auto (the default), or 0 for never"},
    ),
    "--cluster": (
        "parallel.cluster",
        {"metavar": "NAME_OR_FILE", "help": "what to plan for, such as 64xh100 or CLUSTER.toml"},
    ),
    "--precision": ("training.precision", {"metavar": "TYPE", "help": "auto, bf16, fp32 or fp8"}),
    "--recompute": (
        "training.recompute",
        {"metavar": "WHAT", "help": "auto, none, selective, full, or a share such as 0.25"},
    ),
}


def add_setting_flags(
    parser: argparse.ArgumentParser, *only: str, helps: Mapping[str, str] | None = None
) -> None:
    """All of them, or `only` some. `helps` has a command's own words for any."""
    parser.add_argument("run_file", nargs="?", metavar="RUN.toml", help="settings; flags win")
    for flag, (setting, options) in _FLAGS.items():
        if not only or flag in only:
            action = parser.add_argument(flag, dest=setting, **options)
            action.help = (helps or {}).get(flag, action.help)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="SECTION.KEY=VALUE",
        help="any other setting; docs/settings.md lists them",
    )


def add_run_flags(parser: argparse.ArgumentParser, dry_run: str) -> None:
    """For a command that trains."""
    add_setting_flags(parser)
    parser.add_argument(
        "--profile",
        dest="output.profile",
        nargs="?",
        const="3-5",
        metavar="STEPS",
        help="trace these steps on every rank, such as 10-12 (default 3-5)",
    )
    parser.add_argument("--fork", metavar="RUN", help="go on from this run, with its settings")
    parser.add_argument("--step", metavar="N|best", help="of --fork; by default its last")
    parser.add_argument("--dry-run", action="store_true", help=dry_run)
    parser.add_argument(
        "--accept-changes", action="store_true", help="resume even if the maths is not as it was"
    )


def add_reward_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reward",
        dest="rl.rewards",
        action="append",
        metavar="REWARD",
        help="FILE.py:NAME, exact_match, final_number, boxed_math or regex:PATTERN; repeatable",
    )


def run_settings(arguments: argparse.Namespace) -> "RunSettings":
    """From what `add_run_flags` takes."""
    from paceline import api

    if arguments.fork is None and arguments.step:
        raise api.UserError("--step says where to fork, so it needs --fork RUN.")
    if arguments.fork is None:
        return api.load_settings(arguments.run_file, overrides_from(arguments))
    if arguments.run_file:
        raise api.UserError("--fork takes that run's settings. Change them with flags.")
    return api.fork_settings(arguments.fork, overrides_from(arguments), step=arguments.step)


def overrides_from(arguments: argparse.Namespace) -> dict[str, Any]:
    from paceline.spec.settings.run_file import parse_assignment

    flags = {name: x for name, x in vars(arguments).items() if "." in name and x is not None}
    return dict(map(parse_assignment, arguments.set)) | flags


def flags_given(arguments: argparse.Namespace) -> dict[str, str]:
    """Each flag for a setting that is on the command line, with that setting's name."""
    given = vars(arguments)
    return {flag: name for flag, (name, _) in _FLAGS.items() if given.get(name) is not None}
