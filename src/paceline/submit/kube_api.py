"""Ask a Kubernetes API server for things, and word its refusals."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from paceline.spec.errors import UserError, require_extra

_PATHS = {
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "RayJob": "/apis/ray.io/v1/namespaces/{}/rayjobs",
    "Service": "/api/v1/namespaces/{}/services",
    "Pod": "/api/v1/namespaces/{}/pods",
}
_PATIENCE_S = 30


class NotFound(UserError):
    pass


class Server:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        """As the kubeconfig has it."""
        require_extra("kubernetes", "Sending a job to Kubernetes")
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            contexts, current = config.list_kube_config_contexts()
            self.context = context or current["name"]
            config.load_kube_config(context=self.context, client_configuration=settings)
            usual = next(x["context"] for x in contexts if x["name"] == self.context)
        except Exception as error:  # the file's parser, and any plug-in for credentials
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
        query, wait_s = {"follow": str(follow).lower()}, None if follow else _PATIENCE_S
        with self._asking("GET", "Pod", f"{pod}/log", query, None, wait_s) as response:
            yield from response.stream(1 << 16)

    def _json(
        self, method: str, kind: str, name: str, query: dict[str, str], body: Any = None
    ) -> dict[str, Any]:
        with self._asking(method, kind, name, query, body, _PATIENCE_S) as response:
            return dict(json.loads(response.data))

    @contextmanager
    def _asking(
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
            response = self._client.call_api(*request, (_PATIENCE_S, wait_s)).response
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
