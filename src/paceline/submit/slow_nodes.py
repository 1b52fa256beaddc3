"""Find the nodes that a run's earlier jobs found slow. As a script, print them for a run folder."""

import sys
from pathlib import Path

from paceline.health.probes import SLOW_FACTOR
from paceline.spec.run.folder import RunFolder


def slow_nodes(folder: RunFolder) -> list[str]:
    """Return the hosts that were excluded, or that a probe found slow and did not recover."""
    found: list[str] = []
    slow_now: dict[int, str] = {}
    for each in folder.events("slow_rank", "rank_recovered", "node_left_out", "worker_started"):
        match each["event"]:
            case "slow_rank" if each["probe_factor"] >= SLOW_FACTOR:
                slow_now[each["rank"]] = each["host"]
            case "rank_recovered":
                slow_now.pop(each["rank"], None)
            case "node_left_out":
                found.append(each["host"])
            case "worker_started":  # the ranks may be on other nodes now
                found, slow_now = [*found, *slow_now.values()], {}
    return list(dict.fromkeys(reversed([*found, *slow_now.values()])))


if __name__ == "__main__":
    print(*slow_nodes(RunFolder(Path(sys.argv[1]))), sep="\n")
