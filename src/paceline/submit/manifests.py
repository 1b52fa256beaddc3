"""Build Kubernetes manifests: an Indexed Job and its Service, or a KubeRay RayJob."""

import json
import posixpath
import signal
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.spec.cluster.hosts import NODE_NAME
from paceline.spec.errors import UserError
from paceline.spec.settings.parsers import DEFAULT_PORT
from paceline.submit.entry import ARGUMENTS
from paceline.submit.job_spec import JobSpec

Manifest = dict[str, Any]

CONTAINER = "paceline"
_MAX_FAILED_PODS = 6  # for each node; pre-emptions do not count
_HEAD_RESOURCES = {"requests": {"cpu": "2", "memory": "4Gi"}}
_KEPT_S = 7 * 86400  # how long a finished job is kept, for its logs


def indexed_job(spec: JobSpec) -> list[Manifest]:
    """Build an Indexed Job. The rendezvous is pod 0, which a headless Service gives a name."""
    name, port = spec.name, spec.site.job.port or DEFAULT_PORT
    meeting = [f"--rendezvous={name}-0.{name}:{port}"] * spec.needs_rendezvous
    command = [spec.site.job.python or "python", "-m", "paceline", *spec.node_arguments, *meeting]
    shard = [f"--shard=$(JOB_COMPLETION_INDEX)/{spec.all_nodes}"] * spec.is_array
    pod = _pod(spec, {"command": [*map(_literal, command), *shard]})
    pod["spec"] |= {"restartPolicy": "Never", "subdomain": name}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "Ignore", "onExitCodes": _exits(128 + signal.SIGTERM)},
        {"action": "FailJob", "onExitCodes": _exits(2)},  # a mistake in the input
    ]
    job = {
        "completionMode": "Indexed",
        "completions": spec.all_nodes,
        "parallelism": spec.all_nodes,
        "backoffLimit": _MAX_FAILED_PODS * spec.all_nodes,
        "podFailurePolicy": {"rules": rules},
        "ttlSecondsAfterFinished": _KEPT_S,
        "template": pod,
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"app.kubernetes.io/instance": name},
        "ports": [{"name": "rendezvous", "port": port}],
    }
    named = {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(spec), "spec": service}
    return [_workload(spec, "batch/v1", "Job", job), *[named] * bool(meeting)]


def ray_job(spec: JobSpec) -> list[Manifest]:
    """Build a RayJob. The arguments go in a variable, as shells re-parse the entry point."""
    nodes = spec.nodes[1] + -(-spec.samplers // spec.devices) + spec.site.job.spares
    arguments = {ARGUMENTS: json.dumps(spec.ray_arguments("auto"))}
    cluster = {
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0", "disable-usage-stats": "true"},
            "template": _pod(spec, {"resources": _HEAD_RESOURCES}, arguments, is_head=True),
        },
        "workerGroupSpecs": [
            {"groupName": "workers", "replicas": nodes, "minReplicas": nodes, "maxReplicas": nodes}
            | {"rayStartParams": {"num-cpus": str(spec.cores)}, "template": _pod(spec, {})}
        ],
    }
    body = {
        "entrypoint": f"{spec.site.job.python or 'python'} -m paceline.submit.entry",
        "backoffLimit": 2,
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": cluster,
    }
    return [_workload(spec, "ray.io/v1", "RayJob", body)]


def _workload(spec: JobSpec, version: str, kind: str, body: Manifest) -> Manifest:
    metadata = _metadata(spec)
    if queue := spec.site.kubernetes.queue:
        metadata["labels"]["kueue.x-k8s.io/queue-name"] = queue
        body = {"suspend": True} | body
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": body}


def _metadata(spec: JobSpec) -> Manifest:
    namespace = spec.site.kubernetes.namespace
    return {"name": spec.name, "labels": _labels(spec)} | _non_empty({"namespace": namespace})


def _labels(spec: JobSpec) -> dict[str, str]:
    return {"app.kubernetes.io/part-of": "paceline", "app.kubernetes.io/instance": spec.name}


def _exits(code: int) -> Manifest:
    return {"containerName": CONTAINER, "operator": "In", "values": [code]}


def _pod(
    spec: JobSpec, own: Manifest, more_env: dict[str, str] | None = None, is_head: bool = False
) -> Manifest:
    """Build a pod template. `own` has the container fields that differ between pods.

    Ray's head requests no GPU, so it gets no node selector: GPU nodes' taints would keep it out.
    """
    site = spec.site.kubernetes
    if spec.site.job.image is None:
        raise UserError(
            'Kubernetes needs an image. Add image = "..." under [job] in the cluster file.'
        )
    if ours := {"containers", "volumes", "restartPolicy", "subdomain"} & site.pod.keys():
        raise UserError(f"kubernetes.pod cannot have {min(ours)}, which Paceline sets.")
    shared = {"medium": "Memory", "sizeLimit": f"{max(spec.requested_memory_gib // 2, 2)}Gi"}
    sources = {"/dev/shm": {"emptyDir": shared}} | {
        path: {"persistentVolumeClaim": {"claimName": x}} if isinstance(x, str) else x
        for path, x in site.volumes.items()
    }
    container = {
        "name": CONTAINER,
        "image": spec.site.job.image,
        "workingDir": _workdir(spec),
        "env": _environment(spec, more_env or {}),
        "resources": _resources(spec),
        "volumeMounts": [{"name": f"volume-{n}", "mountPath": x} for n, x in enumerate(sources)],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}} if site.rdma else None,
    }
    body = {
        "containers": [_non_empty(container | own)],
        "volumes": [{"name": f"volume-{n}"} | x for n, x in enumerate(sources.values())],
        "terminationGracePeriodSeconds": spec.grace_s,
        "nodeSelector": None if is_head else site.node_selector,
        "affinity": _anti_affinity(spec.slow_nodes),
    }
    metadata = {"labels": _labels(spec), "annotations": None if is_head else site.annotations}
    return {"metadata": _non_empty(metadata), "spec": _non_empty(body) | site.pod}


def _workdir(spec: JobSpec) -> str:
    site = spec.site.kubernetes
    workdir = site.workdir or str(Path.cwd())
    out = PurePosixPath(posixpath.normpath(posixpath.join(workdir, spec.out)))
    if spec.out.startswith("~") or not any(map(out.is_relative_to, site.volumes)):
        raise UserError(
            f"The run folder would be {out} in the pods, which is on no volume and so would be "
            "lost. Mount one in [kubernetes.volumes], and put kubernetes.workdir or --out on it."
        )
    return workdir


def _environment(spec: JobSpec, more: dict[str, str]) -> list[Manifest]:
    values = {"PYTHONUNBUFFERED": "1"} | spec.env | more
    sources = {NODE_NAME: {"fieldRef": {"fieldPath": "spec.nodeName"}}} | {
        name: {"secretKeyRef": dict(zip(("name", "key"), reference.split("/"), strict=True))}
        for name, reference in spec.site.kubernetes.secrets.items()
    }
    return [
        *({"name": name, "value": _literal(value)} for name, value in values.items()),
        *({"name": name, "valueFrom": source} for name, source in sources.items()),
    ]


def _resources(spec: JobSpec) -> Manifest:
    site = spec.site.kubernetes
    limits: Manifest = {site.gpu_resource: spec.devices * spec.has_gpus, **site.rdma}
    limits["memory"] = spec.memory_gib and f"{spec.memory_gib}Gi"
    memory = spec.requested_memory_gib and f"{spec.requested_memory_gib}Gi"
    requests = _non_empty({"cpu": str(spec.cores), "memory": memory})
    return _non_empty({"requests": requests, "limits": _non_empty(limits)})


def _anti_affinity(nodes: list[str]) -> Manifest:
    """Return a soft anti-affinity for these nodes, so that a small cluster still runs the job."""
    if not nodes:
        return {}
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [each]} for each in nodes]
    preferences = [{"weight": 100, "preference": {"matchFields": [each]}} for each in fields]
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}}


def _literal(text: str) -> str:
    """Escape `$`, since the kubelet would expand `$(NAME)`."""
    return text.replace("$", "$$")


def _non_empty(fields: Manifest) -> Manifest:
    return {key: value for key, value in fields.items() if value}
