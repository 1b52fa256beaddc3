"""`paceline profile`."""

import argparse
import re
from collections import defaultdict
from collections.abc import Sequence

from paceline import api
from paceline.cli.arguments import add_setting_flags, flags_given, overrides_from
from paceline.cli.output import print_json, print_table
from paceline.spec.terminal import printable
from paceline.spec.units import duration, scaled

HELP = "count a training step for a GPU that need not be here, or time each module on this machine"

_TIMED_WITH = ("model.name", "data.seq_len", "lora.rank", "training.precision")
_SHOWN_OPERATORS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, helps={"--cluster": "rehearse a step on these, such as 1xh100"})
    add = parser.add_argument
    add("--rank", type=int, metavar="N", help="with --cluster: the rank to profile")
    add("--layers", type=int, metavar="N", help="without --cluster: build only the first N blocks")


def run(arguments: argparse.Namespace) -> None:
    settings = api.load_settings(arguments.run_file, overrides_from(arguments))
    if settings.parallel.cluster:
        if arguments.layers is not None:
            raise api.UserError("A rehearsal takes no memory for its layers, so drop --layers.")
        step = api.profile_step(settings, rank=arguments.rank or 0)
        (print_json if arguments.json else _print_step)(step)
        return
    unused = [flag for flag, name in flags_given(arguments).items() if name not in _TIMED_WITH]
    if unused := unused + ["--rank"] * (arguments.rank is not None):
        raise api.UserError(f"{unused[0]} is for a whole step. Add --cluster, as in 1xh100.")
    (print_json if arguments.json else _print)(api.profile_model(settings, layers=arguments.layers))


def _print_step(step: "api.StepProfile") -> None:
    where = "" if step.layout == "dp=1" else f" (rank {step.rank} of {step.layout})"
    print(
        printable(f"One step of {step.model} on {step.device}{where}: {step.tokens:,} tokens. ")
        + f"Micro-batches: {step.micro_batches}. Recomputation: {step.recompute}.\n"
        f"Attention: {step.attention}.\n"
        f"It is counted on fake tensors, and priced at {scaled(step.flops_per_s, 'FLOP/s')} and "
        f"{scaled(step.bytes_per_s, 'B/s')}. Nothing was timed.\n"
    )
    shown, rest = step.operators[:_SHOWN_OPERATORS], step.operators[_SHOWN_OPERATORS:]
    rows = [(each.name, each.part, each.launches, each.seconds) for each in shown]
    if rest:
        totals = sum(each.launches for each in rest), sum(each.seconds for each in rest)
        rows.append((f"{len(rest)} others", "", *totals))
    print_table(
        [
            {"Operator": name, "Part": part, "Launches": f"{count:,}", "ms": f"{1e3 * time:,.2f}"}
            for name, part, count, time in rows
        ]
    )
    graphs = f", or {step.host_launches:,} for the host with CUDA graphs" * step.cuda_graphs
    on_host = f", and {step.host_memory_gib:,.1f} GiB on the host" * bool(step.host_memory_gib)
    print(
        f"\nLarge matmuls {1e3 * step.matmul_s:,.1f} ms, "
        f"attention {1e3 * step.attention_s:,.1f} ms, the rest {1e3 * step.other_s:,.1f} ms.\n"
        f"Launches: {step.launches:,}{graphs}. Waits for the device: {step.syncs:,}.\n"
        f"Peak memory: {step.peak_memory_gib:,.1f} of {step.device_memory_gib:,.1f} GiB{on_host}."
        + " It does not fit, and `paceline plan` says what would."
        * (not step.fits)
    )


def _print(profile: "api.Profile") -> None:
    compute, memory = profile.matmul_flops_per_s, profile.memory_bytes_per_s
    print(
        f"This {profile.device} reaches {scaled(compute, 'FLOP/s')} and {scaled(memory, 'B/s')}, "
        f"so memory is the bound below {compute / memory:.3g} FLOPs a byte.\n"
        "A row includes those beneath it, and sums the modules of its name in all blocks.\n"
    )
    alike: dict[str, list[api.ModuleProfile]] = defaultdict(list)
    for module in profile.modules:
        alike[re.sub(r"\.\d+", "", module.name)] += [module] * (module.kind != "ModuleList")
    print_table([_row(name, modules) for name, modules in alike.items() if modules])


def _row(name: str, modules: Sequence["api.ModuleProfile"]) -> dict[str, str]:
    def total(figure: str) -> float:
        return float(sum(getattr(module, figure) for module in modules))

    flops = total("forward_flops") + total("backward_flops")
    seconds = total("forward_s") + total("backward_s")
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
