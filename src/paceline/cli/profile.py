"""`paceline profile`."""

import argparse
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from paceline.cli.arguments import add_setting_flags, overrides_from
from paceline.cli.output import print_json, print_table
from paceline.spec.units import duration, scaled

if TYPE_CHECKING:
    from paceline.api import ModuleProfile, Profile

HELP = "count and time each module of a model, on this machine"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, "--model", "--seq-len", "--lora-rank", "--precision")
    parser.add_argument("--layers", type=int, metavar="N", help="build only the first N blocks")


def run(arguments: argparse.Namespace) -> None:
    from paceline import api

    settings = api.load_settings(arguments.run_file, overrides_from(arguments))
    (print_json if arguments.json else _print)(api.profile_model(settings, layers=arguments.layers))


def _print(profile: "Profile") -> None:
    compute, memory = profile.matmul_flops_per_s, profile.memory_bytes_per_s
    print(
        f"This {profile.device} reaches {scaled(compute, 'FLOP/s')} and {scaled(memory, 'B/s')}, "
        f"so memory is the bound below {compute / memory:.3g} FLOPs a byte.\n"
        "A row includes those beneath it, and sums the modules of its name in all blocks.\n"
    )
    alike: dict[str, list[ModuleProfile]] = defaultdict(list)
    for module in profile.modules:
        alike[re.sub(r"\.\d+", "", module.name)] += [module] * (module.kind != "ModuleList")
    print_table([_row(name, modules) for name, modules in alike.items() if modules])


def _row(name: str, modules: Sequence["ModuleProfile"]) -> dict[str, str]:
    def total(figure: str) -> float:
        return float(sum(getattr(module, figure) for module in modules))

    flops, seconds = (
        total("forward_flops") + total("backward_flops"),
        total("forward_s") + total("backward_s"),
    )
    least = sum(each.roofline_share * (each.forward_s + each.backward_s) for each in modules)
    label = "  " * (name.count(".") + 1) + name.rpartition(".")[2] if name else "model and loss"
    return {
        "Module": label,
        "Parameters": scaled(total("parameters")),
        "FLOPs": scaled(flops, "F") if flops else "",
        "Moved": scaled(total("moved_bytes"), "B"),
        "Saved": scaled(total("saved_bytes"), "B"),
        "Forward": duration(total("forward_s")),
        "Backward": duration(total("backward_s")),
        "FLOPs/byte": f"{modules[0].intensity:.1f}",
        "Bound": modules[0].bound if seconds else "",
        "Of roofline": f"{least / seconds:.0%}" if seconds else "",
    }
