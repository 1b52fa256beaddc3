"""An existing Ray cluster. A detached actor keeps the job's driver, so it needs no dashboard."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from paceline.runtime import ray_cluster, signals
from paceline.spec.errors import UserError, require_extra
from paceline.spec.run.folder import RunFolder
from paceline.submit.log_file import read_log
from paceline.submit.order import Order, Standing, Ticket

_NAMESPACE, _PATIENCE_S, _MOST_RESTARTS = "paceline", 60, 100


def render(order: Order) -> str:
    return json.dumps(_request(order), indent=2) + "\n"


def send(order: Order) -> Ticket:
    request = _request(order)
    with _connected(request["address"]) as ray:
        options = {"namespace": _NAMESPACE, "lifetime": "detached", "max_restarts": _MOST_RESTARTS}
        keeper = ray.remote(num_cpus=0)(_Keeper).options(name=order.name, **options).remote(request)
        try:
            ray.get(keeper.standing.remote(), timeout=_PATIENCE_S)
        except BaseException as error:
            ray.kill(keeper)
            if isinstance(error, ray.exceptions.RayError):
                cause = str(error).strip().splitlines()[-1]
                raise UserError(f"Ray could not start the job: {cause}") from None
            raise
    return {"id": order.name, "address": request["address"]}


def standing(ticket: Ticket) -> Standing:
    return _ask(ticket, "standing")


def logs(ticket: Ticket, folder: RunFolder, follow: bool) -> Iterator[str]:
    if not follow:
        yield from read_log(folder.log_file, None)
        return
    with _connected(ticket["address"]):
        yield from read_log(folder.log_file, partial(standing, ticket))


def cancel(ticket: Ticket) -> None:
    _ask(ticket, "cancel")


def _request(order: Order) -> dict[str, Any]:
    return {
        "name": order.name,
        "address": order.site.ray.address or os.environ.get("RAY_ADDRESS") or "auto",
        "python": order.site.job.python,
        "arguments": order.on_ray("auto"),
        "workdir": str(Path.cwd()),
        "env": order.env,
        "log": str(order.folder.log_file),
        "grace_s": order.grace_s,
    }


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    require_extra("ray", "Sending a job to Ray")
    ray_cluster.configure(address)
    import ray

    with ray_cluster.connected(address):
        yield ray


def _ask(ticket: Ticket, method: str) -> Standing:
    with _connected(ticket["address"]) as ray:
        try:
            call = getattr(ray.get_actor(ticket["id"], _NAMESPACE), method).remote()
            return Standing(*ray.get(call, timeout=_PATIENCE_S))
        except (ray.exceptions.GetTimeoutError, ray.exceptions.ActorUnavailableError):
            if method == "cancel":
                ray.kill(ray.get_actor(ticket["id"], _NAMESPACE))
            return Standing("queued", "its driver is starting again")
        except (ValueError, ray.exceptions.RayActorError):
            return Standing("ended")


class _Keeper:
    """If its node is lost, Ray makes it again on another, and the run resumes."""

    def __init__(self, request: dict[str, Any]) -> None:
        import ray

        context, self._grace_s = ray.get_runtime_context(), request["grace_s"]
        command = [request["python"] or sys.executable, "-m", "paceline", *request["arguments"]]
        told = {
            "RAY_ADDRESS": context.gcs_address,
            ray_cluster.WORKERS_ENV: json.dumps(request["env"]),
        }
        with Path(request["log"]).open("ab") as log:
            self._driver = subprocess.Popen(
                command,
                cwd=request["workdir"],
                env=os.environ | request["env"] | told,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=signals.end_with_parent,
            )
        self._leave = partial(ray.kill, context.current_actor)
        threading.Thread(target=self._see_out, daemon=True).start()

    def standing(self) -> Standing:
        return Standing("running")

    def cancel(self) -> Standing:
        self._driver.terminate()
        threading.Timer(self._grace_s, self._driver.kill).start()
        return self.standing()

    def _see_out(self) -> None:
        self._driver.wait()
        time.sleep(1)  # for `send` to have its answer
        self._leave()
