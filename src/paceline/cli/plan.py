"""`paceline plan`."""

import argparse
import csv
import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence

from paceline import api
from paceline.cli.arguments import add_setting_flags, overrides_from
from paceline.cli.output import print_json, print_table
from paceline.spec.errors import UserError
from paceline.spec.terminal import printable
from paceline.spec.units import duration, scaled

HELP = "predict a job's speed, memory and cost, and find its best layout"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser)
    add = parser.add_argument
    add("--price", type=float, metavar="COST", help="of one device for an hour")
    add("--framework", default="paceline", metavar="NAME", help="plan for another trainer")
    add("--top", type=int, default=5, metavar="N", help="how many layouts to show (default 5)")
    add("--scale", action="store_true", help="compare time and cost across numbers of devices")
    add("--new-tokens", type=int, default=256, metavar="N", help="in a reply, for --serve")
    add("--html", metavar="FILE", help="also write the layouts and the roofline as one page")
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--write", metavar="RUN.toml", help="write a run file for the best plan")
    one_of("--serve", action="store_true", help="estimate serving prompts of --seq-len instead")
    one_of("--table", metavar="RUNS.csv", help="predict each run in this table instead")


def run(arguments: argparse.Namespace) -> None:
    overrides = overrides_from(arguments)
    if arguments.html and (arguments.table or arguments.serve):
        raise UserError("--html is for a plan of training, not for --table or --serve.")
    if arguments.table:
        others = (arguments.run_file, arguments.price, arguments.scale)
        if overrides or any(others) or arguments.framework != "paceline":
            raise UserError("--table takes every setting from the table. Drop the others.")
        _print_rows(api.plan_table(arguments.table), arguments.json)
        return
    settings = api.load_settings(arguments.run_file, overrides)
    if arguments.serve:
        serving = api.plan_serving(settings, new_tokens=arguments.new_tokens)
        (print_json if arguments.json else _print_serving)(serving)
        return
    options = {name: getattr(arguments, name) for name in ("framework", "top", "scale", "html")}
    report = api.plan(settings, price_per_hour=arguments.price, **options)
    (print_json if arguments.json else _print_report)(report)
    if arguments.write:
        planned = api.planned_settings(settings, report)
        api.save_settings(planned, arguments.write)
        print(f"Wrote {arguments.write}, for {planned.parallel.layout}.", file=sys.stderr)


def _print_report(report: "api.PlanReport") -> None:
    from paceline.report.plans import bound_by, plan_row, remedy, scaling_rows, shortfall

    best = report.plans[0]
    length = f", {scaled(report.tokens)} tokens in all" if report.tokens else ""
    print(
        printable(
            f"{report.model} ({scaled(report.parameters)} parameters) on {best.devices:,} x "
            f"{report.device} with {report.framework}, in {report.precision}\n"
            f"{report.batch_size:,} examples of up to {report.seq_len:,} tokens a step{length}"
        )
    )
    print(*map(printable, report.notices), "", sep="\n")
    print_table([plan_row(each, report) for each in report.plans])
    for reason in dict.fromkeys(each.plan_only for each in report.plans if each.plan_only):
        print(f"* Paceline can plan this but not train it: {printable(reason)}.")
    low, high = map(duration, best.step_time_range_s)
    print(f"\n{best.layout}: a step takes {duration(best.step_time_s)}, likely {low} to {high}.")
    graphs = " CUDA graphs spare the host its launches." * best.cuda_graphs
    print(f"It is bound by {bound_by(best)}.{graphs}\n")
    _print_parts(best.time_parts_s, best.memory_parts_gib)
    if not best.fits:
        print(f"\nNothing fits. {shortfall(report)}\n{remedy(report)}")
    if report.scaling:
        print()
        print_table(scaling_rows(report))


def _print_parts(times: Mapping[str, float], sizes: Mapping[str, float]) -> None:
    total = sum(times.values())
    left = [f"{name:<18}{t / total:>6.1%}" for name, t in times.items() if t / total >= 0.0005]
    right = [f"{name:<13}{gib:>9,.1f}" for name, gib in sizes.items() if gib]
    print(f"{'Time':<30}{'Memory':<13}{'GiB':>9}")
    for line in range(max(len(left), len(right))):
        print(f"{''.join(left[line : line + 1]):<30}{''.join(right[line : line + 1])}".rstrip())


def _print_serving(report: "api.ServingReport") -> None:
    print(
        printable(f"Serving {report.model} on {report.device}, with prompts of ")
        + f"{report.prompt_tokens:,} tokens and replies of {report.new_tokens:,}\n"
    )
    print_table(
        [
            {
                "Weights": f"{each.weight_bits}-bit",
                "tp": str(each.tp),
                "GiB each": f"{each.weights_gib:,.1f}",
                "Prefill": duration(each.prefill_s) if each.fits else "",
                "A token": duration(each.decode_s) if each.fits else "",
                "Largest batch": f"{each.largest_batch:,}" if each.fits else "does not fit",
                "A token then": duration(each.batch_decode_s) if each.batch_decode_s else "",
                "Tokens/s": f"{each.tokens_per_s:,.0f}" if each.tokens_per_s else "",
            }
            for each in report.plans
        ]
    )


def _print_rows(rows: Sequence["api.RowPrediction"], as_json: bool) -> None:
    if as_json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["id", "step_time_s", "peak_memory_gib", "fits"])
    for row in rows:
        name = printable("'" * row.id.startswith(tuple("=+-@")) + row.id)  # never a formula
        figures = (f"{row.step_time_s:.6g}", f"{row.peak_memory_gib:.5g}")
        writer.writerow([name, *figures, str(row.fits).lower()])
