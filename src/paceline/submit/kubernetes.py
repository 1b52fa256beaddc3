"""The Kubernetes scheduler, which runs a job as an Indexed Job or as a RayJob."""

import codecs
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import yaml

from paceline.spec.errors import UserError, require_extra
from paceline.spec.run.folder import RunFolder
from paceline.submit.job_spec import JobHandle, JobSpec, State, Status
from paceline.submit.manifests import Manifest

_POLL_S = 2.0
_CONDITIONS: dict[str, State] = {"Complete": "finished", "Failed": "failed", "Suspended": "queued"}
_DEPLOYMENTS: dict[str, State] = {
    **dict.fromkeys(("Failed", "ValidationFailed"), "failed"),
    "Running": "running",
    "Complete": "finished",
}
_PATHS = {
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "RayJob": "/apis/ray.io/v1/namespaces/{}/rayjobs",
    "Service": "/api/v1/namespaces/{}/services",
    "Pod": "/api/v1/namespaces/{}/pods",
}
_TIMEOUT_S = 30


class NotFound(UserError):
    pass


class KubeClient:
    """A small client of the Kubernetes API, set up from the kubeconfig. It raises `UserError`."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        require_extra("kubernetes", "Sending a job to Kubernetes")
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            contexts, current = config.list_kube_config_contexts()
            self.context = context or current["name"]
            config.load_kube_config(context=self.context, client_configuration=settings)
            usual = next(x["context"] for x in contexts if x["name"] == self.context)
        except Exception as error:  # from the YAML parser, or any credentials plug-in
            raise UserError(f"The kubeconfig cannot be used: {error}") from None
        self.namespace: str = namespace or usual.get("namespace", "default")
        settings.retries = 0
        self._client, self._host = client.ApiClient(settings), settings.host

    def create(self, manifest: dict[str, Any], **query: str) -> dict[str, Any]:
        query = {"fieldValidation": "Strict", **query}
        return self._json("POST", manifest["kind"], "", query, manifest)

    def get(self, kind: str, name: str = "", **query: str) -> dict[str, Any]:
        return self._json("GET", kind, name, query)

    def delete(self, kind: str, name: str) -> None:
        self._json("DELETE", kind, name, {"propagationPolicy": "Background"})

    def log(self, pod: str, follow: bool) -> Iterator[bytes]:
        query, wait_s = {"follow": str(follow).lower()}, None if follow else _TIMEOUT_S
        with self._request("GET", "Pod", f"{pod}/log", query, None, wait_s) as response:
            yield from response.stream(1 << 16)

    def _json(
        self, method: str, kind: str, name: str, query: dict[str, str], body: Any = None
    ) -> dict[str, Any]:
        with self._request(method, kind, name, query, body, _TIMEOUT_S) as response:
            return dict(json.loads(response.data))

    @contextmanager
    def _request(
        self,
        method: str,
        kind: str,
        name: str,
        query: dict[str, str],
        body: Any,
        wait_s: int | None,
    ) -> Iterator[Any]:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        path = _PATHS[kind].format(quote(self.namespace, safe="")) + f"/{name}" * bool(name)
        request = self._client.param_serialize(
            method,
            path,
            query_params=[*query.items()],
            header_params={"Accept": "*/*", "Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._client.call_api(*request, (_TIMEOUT_S, wait_s)).response
            if response.status >= 300:
                raise (NotFound if response.status == 404 else UserError)(_reason(response, kind))
            yield response
        except (ApiException, HTTPError) as error:
            reason = getattr(error, "reason", error)
            raise UserError(f"Kubernetes cannot be reached at {self._host}: {reason}") from None


def _reason(response: Any, kind: str) -> str:
    try:
        return f"Kubernetes says: {json.loads(response.data)['message']}"
    except (ValueError, TypeError, KeyError):
        if response.status == 404:
            return f"This cluster knows no {kind}. Is KubeRay installed?"
        return f"Kubernetes says: {response.reason}"


@dataclass(frozen=True)
class Kubernetes:
    manifests: Callable[[JobSpec], list[Manifest]]
    """Builds the manifests. The first is the job, which owns the others."""

    def render(self, spec: JobSpec) -> str:
        return yaml.safe_dump_all(self.manifests(spec), sort_keys=False, explicit_start=True)

    def send(self, spec: JobSpec) -> JobHandle:
        site, (job, *others) = spec.site.kubernetes, self.manifests(spec)
        kube = KubeClient(site.context, site.namespace)
        for each in (job, *others):
            kube.create(each, dryRun="All")
        uid = kube.create(job)["metadata"]["uid"]
        owner = {key: job[key] for key in ("apiVersion", "kind")} | {"name": spec.name, "uid": uid}
        try:
            for each in others:
                kube.create(each | {"metadata": each["metadata"] | {"ownerReferences": [owner]}})
        except BaseException:
            kube.delete(job["kind"], spec.name)
            raise
        where = {"context": kube.context, "namespace": kube.namespace}
        return {"id": spec.name, "kind": job["kind"], **where}

    def status(self, handle: JobHandle) -> Status:
        kube = _client(handle)
        try:
            status = kube.get(handle["kind"], handle["id"]).get("status", {})
        except NotFound:
            is_saving = any(x["status"]["phase"] == "Running" for x in _pods(kube, handle))
            return Status("running", "its pods are ending") if is_saving else Status("ended")
        if handle["kind"] == "RayJob":
            state = _DEPLOYMENTS.get(words := status.get("jobDeploymentStatus", ""), "queued")
            is_failed = state == "finished" and status.get("jobStatus") != "SUCCEEDED"
            return Status("failed" if is_failed else state, status.get("message") or words)
        for each in status.get("conditions", ()):
            if each["status"] == "True" and each["type"] in _CONDITIONS:
                return Status(_CONDITIONS[each["type"]], each.get("message", ""))
        pods = [each["status"] for each in _pods(kube, handle)]
        running = sum(each["phase"] == "Running" for each in pods)
        reasons = [_why_waiting(each) for each in pods if each["phase"] == "Pending"]
        detail = "; ".join(filter(None, [f"pods running: {running}", *dict.fromkeys(reasons)]))
        return Status("running" if running else "queued", detail)

    def logs(self, handle: JobHandle, folder: RunFolder, follow: bool) -> Iterator[str]:
        """Yield the logs of node 0's pods, or of a RayJob's submitter pods, in order."""
        kube, shown = _client(handle), set()
        while True:
            is_live = self.status(handle).is_live
            for pod in _pods(kube, handle):
                name, notes = pod["metadata"]["name"], pod["metadata"].get("annotations", {})
                is_first = notes.get("batch.kubernetes.io/job-completion-index", "0") == "0"
                if is_first and name not in shown and pod["status"]["phase"] != "Pending":
                    shown.add(name)
                    try:
                        yield from codecs.iterdecode(kube.log(name, follow), "utf-8", "replace")
                    except UserError as error:  # as when its node is gone
                        yield f"The log of {name} cannot be read. {error}\n"
            if not (follow and is_live):
                return
            time.sleep(_POLL_S)

    def cancel(self, handle: JobHandle) -> None:
        kube = _client(handle)
        for kind in (handle["kind"], "Service"):
            with suppress(NotFound):
                kube.delete(kind, handle["id"])


def _client(handle: JobHandle) -> KubeClient:
    return KubeClient(handle["context"], handle["namespace"])


def _pods(kube: KubeClient, handle: JobHandle) -> list[Manifest]:
    pods = kube.get("Pod", labelSelector=f"batch.kubernetes.io/job-name={handle['id']}")["items"]
    return sorted(pods, key=lambda each: each["metadata"]["creationTimestamp"])


def _why_waiting(status: Manifest) -> str:
    waits = [each["state"].get("waiting", {}) for each in status.get("containerStatuses", ())]
    unmet = [each for each in status.get("conditions", ()) if each["status"] == "False"]
    return next(filter(None, (x.get("message") or x.get("reason") for x in (*waits, *unmet))), "")
