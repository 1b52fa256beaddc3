"""Run a job on an existing Ray cluster, from a detached actor, which needs no dashboard."""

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
from paceline.submit.job_spec import JobHandle, JobSpec, Status, read_log

_NAMESPACE, _TIMEOUT_S, _MAX_RESTARTS = "paceline", 60, 100


def render(spec: JobSpec) -> str:
    return json.dumps(_request(spec), indent=2) + "\n"


def send(spec: JobSpec) -> JobHandle:
    request = _request(spec)
    with _connected(request["address"]) as ray:
        options = {"namespace": _NAMESPACE, "lifetime": "detached", "max_restarts": _MAX_RESTARTS}
        actor_class = ray.remote(num_cpus=0)(_DriverActor)
        actor = actor_class.options(name=spec.name, **options).remote(request)
        try:
            ray.get(actor.status.remote(), timeout=_TIMEOUT_S)
        except BaseException as error:
            ray.kill(actor)
            if isinstance(error, ray.exceptions.RayError):
                cause = str(error).strip().splitlines()[-1]
                raise UserError(f"Ray could not start the job: {cause}") from None
            raise
    return {"id": spec.name, "address": request["address"]}


def status(handle: JobHandle) -> Status:
    return _ask(handle, "status")


def logs(handle: JobHandle, folder: RunFolder, follow: bool) -> Iterator[str]:
    if not follow:
        yield from read_log(folder.log_file, None)
        return
    with _connected(handle["address"]):
        yield from read_log(folder.log_file, partial(status, handle))


def cancel(handle: JobHandle) -> None:
    _ask(handle, "cancel")


def _request(spec: JobSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "address": spec.site.ray.address or os.environ.get("RAY_ADDRESS") or "auto",
        "python": spec.site.job.python,
        "arguments": spec.ray_arguments("auto"),
        "workdir": str(Path.cwd()),
        "env": spec.env,
        "log": str(spec.folder.log_file),
        "grace_s": spec.grace_s,
    }


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    require_extra("ray", "Sending a job to Ray")
    ray_cluster.configure(address)
    import ray

    with ray_cluster.connected(address):
        yield ray


def _ask(handle: JobHandle, method: str) -> Status:
    with _connected(handle["address"]) as ray:
        try:
            call = getattr(ray.get_actor(handle["id"], _NAMESPACE), method).remote()
            return Status(*ray.get(call, timeout=_TIMEOUT_S))
        except (ray.exceptions.GetTimeoutError, ray.exceptions.ActorUnavailableError):
            if method == "cancel":
                ray.kill(ray.get_actor(handle["id"], _NAMESPACE))
            return Status("queued", "its driver is starting again")
        except (ValueError, ray.exceptions.RayActorError):
            return Status("ended")


class _DriverActor:
    """The actor that runs the job's driver. If its node is lost, Ray restarts it elsewhere."""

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
        threading.Thread(target=self._exit_with_driver, daemon=True).start()

    def status(self) -> Status:
        return Status("running")

    def cancel(self) -> Status:
        self._driver.terminate()
        threading.Timer(self._grace_s, self._driver.kill).start()
        return self.status()

    def _exit_with_driver(self) -> None:
        self._driver.wait()
        time.sleep(1)  # so that `send` gets its answer
        self._leave()
