"""Slurm, through its own commands."""

import shlex
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial

from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder
from paceline.submit.batch_script import batch_script
from paceline.submit.log_file import read_log
from paceline.submit.order import Order, Standing, State, Ticket

_PATIENCE_S = 120
_STATES: dict[State, str] = {
    "running": "RUNNING COMPLETING RESIZING SIGNALING STAGE_OUT STOPPED SUSPENDED",
    "queued": "PENDING CONFIGURING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    "cancelled": "CANCELLED",
    "failed": "",  # and all others
    "finished": "COMPLETED",
}


def render(order: Order) -> str:
    script, end = batch_script(order), "END"
    while end in script:
        end += "_"
    return f"{shlex.join(_sbatch(order))} <<'{end}'\n{script}{end}\n"


def send(order: Order) -> Ticket:
    answer = _call(*_sbatch(order), given=batch_script(order)).strip().splitlines()[-1]
    number, _, cluster = answer.partition(";")
    return {
        "id": number,
        "name": order.name,
        "cluster": cluster,
        "saves": "" if order.is_array else "yes",
    }


def logs(ticket: Ticket, folder: RunFolder, follow: bool) -> Iterator[str]:
    return read_log(folder.log_file, partial(standing, ticket) if follow else None)


def cancel(ticket: Ticket) -> None:
    """A plain `scancel` leaves only the site's `KillWait` to save in, which is often 30 s."""
    can_save = bool(ticket["saves"]) and standing(ticket).detail.startswith("RUNNING")
    gently = ["--batch", "--signal=USR2"] * can_save
    _call("scancel", *_cluster(ticket), *gently, ticket["id"])


def standing(ticket: Ticket) -> Standing:
    """By name, since asking for a job that Slurm has forgotten is an error."""
    which, found = [*_cluster(ticket), f"--name={ticket['name']}", "--states=all", "--all"], []
    for line in _call("squeue", "--noheader", *which, "--format=%F|%T|%r").splitlines():
        number, *words = line.split("|", 2)
        if number == ticket["id"]:
            state = next((x for x, names in _STATES.items() if words[0] in names.split()), None)
            found.append(Standing(state or "failed", ", ".join(x for x in words if x != "None")))
    # Of an array's tasks, one that is least done speaks for all.
    return min(found, key=lambda each: [*_STATES].index(each.state), default=Standing("ended"))


def _cluster(ticket: Ticket) -> list[str]:
    return [f"--clusters={ticket['cluster']}"] * bool(ticket["cluster"])


def _sbatch(order: Order) -> list[str]:
    """Text goes here and not into the script, whose `#SBATCH` lines cannot hold all of it."""
    slurm, log = order.site.slurm, str(order.folder.log_file)
    values = {
        "job-name": order.name,
        # In a name with a backslash, Slurm takes a percent sign as it is.
        "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "exclude": ",".join(_excluded(order)),
    }
    return ["sbatch", "--parsable", *(f"--{key}={x}" for key, x in values.items() if x)]


def _excluded(order: Order) -> list[str]:
    """Only nodes that Slurm knows, and only as many as leave the job enough."""
    if not order.slow_nodes or shutil.which("sinfo") is None:
        return order.slow_nodes
    partition = [f"--partition={each}" for each in [order.site.slurm.partition] if each]
    known = set(_call("sinfo", "--noheader", "--Node", *partition, "--format=%N").split())
    return [x for x in order.slow_nodes if x in known][: max(len(known) - order.all_nodes, 0)]


def _call(*command: str, given: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, text=True, timeout=_PATIENCE_S, check=True
        )
    except FileNotFoundError:
        raise UserError(
            f"{command[0]} is not on the PATH. Run this on a login node, or install Slurm's "
            "commands, as with `apt install slurm-client`."
        ) from None
    except subprocess.TimeoutExpired:
        raise UserError(f"{command[0]} gave no answer in {_PATIENCE_S} s.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(f"Slurm says: {(error.stderr or error.stdout).strip()}") from None
    return done.stdout
