"""Kubernetes, for an Indexed Job or a RayJob."""

import codecs
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import yaml

from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder
from paceline.submit.kube_api import NotFound, Server
from paceline.submit.manifests import Manifest
from paceline.submit.order import Order, Standing, State, Ticket

_GLANCE_S = 2.0
_CONDITIONS: dict[str, State] = {"Complete": "finished", "Failed": "failed", "Suspended": "queued"}
_DEPLOYMENTS: dict[str, State] = {
    **dict.fromkeys(("Failed", "ValidationFailed"), "failed"),
    "Running": "running",
    "Complete": "finished",
}


@dataclass(frozen=True)
class Kubernetes:
    manifests: Callable[[Order], list[Manifest]]
    """The first is the job, which owns the others."""

    def render(self, order: Order) -> str:
        return yaml.safe_dump_all(self.manifests(order), sort_keys=False, explicit_start=True)

    def send(self, order: Order) -> Ticket:
        site, (job, *others) = order.site.kubernetes, self.manifests(order)
        server = Server(site.context, site.namespace)
        for each in (job, *others):
            server.create(each, dryRun="All")
        uid = server.create(job)["metadata"]["uid"]
        owner = {
            "apiVersion": job["apiVersion"],
            "kind": job["kind"],
            "name": order.name,
            "uid": uid,
        }
        try:
            for each in others:
                server.create(each | {"metadata": each["metadata"] | {"ownerReferences": [owner]}})
        except BaseException:
            server.delete(job["kind"], order.name)
            raise
        where = {"context": server.context, "namespace": server.namespace}
        return {"id": order.name, "kind": job["kind"], **where}

    def standing(self, ticket: Ticket) -> Standing:
        server = _server(ticket)
        try:
            status = server.get(ticket["kind"], ticket["id"]).get("status", {})
        except NotFound:
            is_saving = any(x["status"]["phase"] == "Running" for x in _pods(server, ticket))
            return Standing("running", "its pods are ending") if is_saving else Standing("ended")
        if ticket["kind"] == "RayJob":
            state = _DEPLOYMENTS.get(words := status.get("jobDeploymentStatus", ""), "queued")
            is_failed = state == "finished" and status.get("jobStatus") != "SUCCEEDED"
            return Standing("failed" if is_failed else state, status.get("message") or words)
        for each in status.get("conditions", ()):
            if each["status"] == "True" and each["type"] in _CONDITIONS:
                return Standing(_CONDITIONS[each["type"]], each.get("message", ""))
        pods = [each["status"] for each in _pods(server, ticket)]
        running = sum(each["phase"] == "Running" for each in pods)
        reasons = [_why_waiting(each) for each in pods if each["phase"] == "Pending"]
        detail = "; ".join(filter(None, [f"pods running: {running}", *dict.fromkeys(reasons)]))
        return Standing("running" if running else "queued", detail)

    def logs(self, ticket: Ticket, folder: RunFolder, follow: bool) -> Iterator[str]:
        """Of the first node's pods, or a RayJob's submitters, one after another."""
        server, shown = _server(ticket), set()
        while True:
            is_live = self.standing(ticket).is_live
            for pod in _pods(server, ticket):
                name, notes = pod["metadata"]["name"], pod["metadata"].get("annotations", {})
                is_first = notes.get("batch.kubernetes.io/job-completion-index", "0") == "0"
                if is_first and name not in shown and pod["status"]["phase"] != "Pending":
                    shown.add(name)
                    try:
                        yield from codecs.iterdecode(server.log(name, follow), "utf-8", "replace")
                    except UserError as error:  # as when its node is gone
                        yield f"The log of {name} cannot be read. {error}\n"
            if not (follow and is_live):
                return
            time.sleep(_GLANCE_S)

    def cancel(self, ticket: Ticket) -> None:
        server = _server(ticket)
        for kind in (ticket["kind"], "Service"):
            with suppress(NotFound):
                server.delete(kind, ticket["id"])


def _server(ticket: Ticket) -> Server:
    return Server(ticket["context"], ticket["namespace"])


def _pods(server: Server, ticket: Ticket) -> list[Manifest]:
    pods = server.get("Pod", labelSelector=f"batch.kubernetes.io/job-name={ticket['id']}")["items"]
    return sorted(pods, key=lambda each: each["metadata"]["creationTimestamp"])


def _why_waiting(status: Manifest) -> str:
    waits = [each["state"].get("waiting", {}) for each in status.get("containerStatuses", ())]
    unmet = [each for each in status.get("conditions", ()) if each["status"] == "False"]
    return next(filter(None, (x.get("message") or x.get("reason") for x in (*waits, *unmet))), "")
