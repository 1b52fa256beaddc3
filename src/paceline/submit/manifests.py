"""Write an order as Kubernetes objects: an Indexed Job and its Service, or a KubeRay RayJob."""

import json
import posixpath
import signal
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.spec.cluster.hosts import NODE_NAME
from paceline.spec.errors import UserError
from paceline.spec.settings.parsers import DEFAULT_PORT
from paceline.submit.entry import ARGUMENTS
from paceline.submit.order import Order

Manifest = dict[str, Any]

CONTAINER = "paceline"
_MOST_FAILED_PODS = 6  # for each node; pre-emptions do not count
_HEAD_RESOURCES = {"requests": {"cpu": "2", "memory": "4Gi"}}
_KEPT_S = 7 * 86400  # after its end, for its logs


def indexed_job(order: Order) -> list[Manifest]:
    """The nodes meet at pod 0, which the headless Service gives a name."""
    name, port = order.name, order.site.job.port or DEFAULT_PORT
    meeting = [f"--rendezvous={name}-0.{name}:{port}"] * order.meets
    command = [order.site.job.python or "python", "-m", "paceline", *order.on_nodes, *meeting]
    shard = [f"--shard=$(JOB_COMPLETION_INDEX)/{order.all_nodes}"] * order.is_array
    pod = _pod(order, {"command": [*map(_literal, command), *shard]})
    pod["spec"] |= {"restartPolicy": "Never", "subdomain": name}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "Ignore", "onExitCodes": _exits(128 + signal.SIGTERM)},
        {"action": "FailJob", "onExitCodes": _exits(2)},  # a mistake in the input
    ]
    job = {
        "completionMode": "Indexed",
        "completions": order.all_nodes,
        "parallelism": order.all_nodes,
        "backoffLimit": _MOST_FAILED_PODS * order.all_nodes,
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
    named = {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(order), "spec": service}
    return [_workload(order, "batch/v1", "Job", job), *[named] * bool(meeting)]


def ray_job(order: Order) -> list[Manifest]:
    """A shell reads the entry point more than once, so the arguments go in a variable."""
    nodes = order.nodes[1] + -(-order.samplers // order.devices) + order.site.job.spares
    arguments = {ARGUMENTS: json.dumps(order.on_ray("auto"))}
    cluster = {
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0", "disable-usage-stats": "true"},
            "template": _pod(order, {"resources": _HEAD_RESOURCES}, arguments, is_head=True),
        },
        "workerGroupSpecs": [
            {"groupName": "workers", "replicas": nodes, "minReplicas": nodes, "maxReplicas": nodes}
            | {"rayStartParams": {"num-cpus": str(order.cores)}, "template": _pod(order, {})}
        ],
    }
    spec = {
        "entrypoint": f"{order.site.job.python or 'python'} -m paceline.submit.entry",
        "backoffLimit": 2,
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": cluster,
    }
    return [_workload(order, "ray.io/v1", "RayJob", spec)]


def _workload(order: Order, version: str, kind: str, spec: Manifest) -> Manifest:
    metadata = _metadata(order)
    if queue := order.site.kubernetes.queue:
        metadata["labels"]["kueue.x-k8s.io/queue-name"] = queue
        spec = {"suspend": True} | spec
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _metadata(order: Order) -> Manifest:
    namespace = order.site.kubernetes.namespace
    return {"name": order.name, "labels": _labels(order)} | _given({"namespace": namespace})


def _labels(order: Order) -> dict[str, str]:
    return {"app.kubernetes.io/part-of": "paceline", "app.kubernetes.io/instance": order.name}


def _exits(code: int) -> Manifest:
    return {"containerName": CONTAINER, "operator": "In", "values": [code]}


def _pod(
    order: Order, own: Manifest, more_env: dict[str, str] | None = None, is_head: bool = False
) -> Manifest:
    """`own` has the container's fields that are not the same in all pods.

    Ray's head asks for no GPU, so it would not be let onto nodes that are tainted for those.
    """
    site = order.site.kubernetes
    if order.site.job.image is None:
        raise UserError(
            'Kubernetes needs an image. Add image = "..." under [job] in the cluster file.'
        )
    if ours := {"containers", "volumes", "restartPolicy", "subdomain"} & site.pod.keys():
        raise UserError(f"kubernetes.pod cannot have {min(ours)}, which Paceline sets.")
    shared = {"medium": "Memory", "sizeLimit": f"{max(order.requested_memory_gib // 2, 2)}Gi"}
    sources = {"/dev/shm": {"emptyDir": shared}} | {
        path: {"persistentVolumeClaim": {"claimName": x}} if isinstance(x, str) else x
        for path, x in site.volumes.items()
    }
    container = {
        "name": CONTAINER,
        "image": order.site.job.image,
        "workingDir": _workdir(order),
        "env": _environment(order, more_env or {}),
        "resources": _resources(order),
        "volumeMounts": [{"name": f"volume-{n}", "mountPath": x} for n, x in enumerate(sources)],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}} if site.rdma else None,
    }
    spec = {
        "containers": [_given(container | own)],
        "volumes": [{"name": f"volume-{n}"} | x for n, x in enumerate(sources.values())],
        "terminationGracePeriodSeconds": order.grace_s,
        "nodeSelector": None if is_head else site.node_selector,
        "affinity": _avoiding(order.slow_nodes),
    }
    metadata = {"labels": _labels(order), "annotations": None if is_head else site.annotations}
    return {"metadata": _given(metadata), "spec": _given(spec) | site.pod}


def _workdir(order: Order) -> str:
    site = order.site.kubernetes
    workdir = site.workdir or str(Path.cwd())
    out = PurePosixPath(posixpath.normpath(posixpath.join(workdir, order.out)))
    if order.out.startswith("~") or not any(map(out.is_relative_to, site.volumes)):
        raise UserError(
            f"The run folder would be {out} in the pods, which is on no volume and so would be "
            "lost. Mount one in [kubernetes.volumes], and put kubernetes.workdir or --out on it."
        )
    return workdir


def _environment(order: Order, more: dict[str, str]) -> list[Manifest]:
    values = {"PYTHONUNBUFFERED": "1"} | order.env | more
    sources = {NODE_NAME: {"fieldRef": {"fieldPath": "spec.nodeName"}}} | {
        name: {"secretKeyRef": dict(zip(("name", "key"), reference.split("/"), strict=True))}
        for name, reference in order.site.kubernetes.secrets.items()
    }
    return [
        *({"name": name, "value": _literal(value)} for name, value in values.items()),
        *({"name": name, "valueFrom": source} for name, source in sources.items()),
    ]


def _resources(order: Order) -> Manifest:
    site = order.site.kubernetes
    limits: Manifest = {site.gpu_resource: order.devices * order.has_gpus, **site.rdma}
    limits["memory"] = order.memory_gib and f"{order.memory_gib}Gi"
    memory = order.requested_memory_gib and f"{order.requested_memory_gib}Gi"
    requests = _given({"cpu": str(order.cores), "memory": memory})
    return _given({"requests": requests, "limits": _given(limits)})


def _avoiding(nodes: list[str]) -> Manifest:
    """Only a wish, so that a small cluster still runs the job."""
    if not nodes:
        return {}
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [each]} for each in nodes]
    wishes = [{"weight": 100, "preference": {"matchFields": [each]}} for each in fields]
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wishes}}


def _literal(text: str) -> str:
    """The kubelet would replace `$(NAME)`."""
    return text.replace("$", "$$")


def _given(fields: Manifest) -> Manifest:
    return {key: value for key, value in fields.items() if value}
