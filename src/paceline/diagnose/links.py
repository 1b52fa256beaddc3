"""Analyse the output of nccl-tests."""

from paceline.diagnose.findings import Lines, Recording
from paceline.spec.cluster.nccl_output import Row
from paceline.spec.units import duration, scaled

_MIN_DIP = 0.3


def explain(rows: list[Row], out: Recording) -> None:
    rows = sorted(each for each in rows if each.size) or rows
    best = max(rows, key=lambda row: row.bus_gb_per_s)
    half = next(row for row in rows if row.bus_gb_per_s >= best.bus_gb_per_s / 2)
    out.facts = {"peak_bus_gb_per_s": best.bus_gb_per_s, "half_rate_bytes": half.size}
    out.summary = {
        "Peak bus bandwidth": f"{best.bus_gb_per_s:,.1f} GB/s",
        "Shortest time": duration(min(x.time_us for x in rows) / 1e6),
    }
    out.add_finding(
        f"These links need messages of {scaled(half.size, 'B')} for half of their best rate",
        f"The best is {best.bus_gb_per_s:,.1f} GB/s, at {scaled(best.size, 'B')}.",
        "Keep gradient buckets above that. `paceline probe --from` makes a cluster file of "
        "this test.",
    )
    before = rows[0]
    for row in rows:
        has_dipped = row.bus_gb_per_s < (1 - _MIN_DIP) * before.bus_gb_per_s
        if has_dipped and before.bus_gb_per_s > best.bus_gb_per_s / 10:
            out.add_finding(
                f"The rate falls at {scaled(row.size, 'B')}",
                f"It is {row.bus_gb_per_s:,.1f} GB/s, after {before.bus_gb_per_s:,.1f} at "
                f"{scaled(before.size, 'B')}.",
                "Run the test again. If it stays, try another NCCL_ALGO or NCCL_PROTO.",
                1 - row.bus_gb_per_s / before.bus_gb_per_s,
            )
            break
        before = row
    series = {"Bus bandwidth": ([x.size for x in rows], [x.bus_gb_per_s for x in rows])}
    out.panels.append(Lines("Bandwidth", "Bytes", "GB/s", series, log_axes="x"))
