"""A real API server. No kubelet runs, so the tests play its part."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import yaml

from benchmarks.hosts import ADDRESSES, two_hosts
from paceline import api
from tests.support.island import island, program, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.alone]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    etcd, api_server, kubectl = map(program, ("etcd", "kube-apiserver", "kubectl"))
    folder = tmp_path_factory.mktemp("kubernetes")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    (folder / "tokens").write_text("admin,admin,1,system:masters\nguest,guest,2\n")
    cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    users = ("admin", "guest")
    config = {
        "current-context": "admin",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": each, "user": {"token": each}} for each in users],
        "contexts": [{"name": x, "context": {"cluster": "test", "user": x}} for x in users],
    }
    (folder / "config").write_text(json.dumps(config))
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "cert-dir": folder,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "service-account-issuer": "test",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "token-auth-file": folder / "tokens",
        "authorization-mode": "RBAC",
        "disable-admission-plugins": "ServiceAccount",
    }
    with island(folder) as place:
        place.environment["KUBECONFIG"] = str(folder / "config")
        place.kubectl = lambda *given, **options: place.run(kubectl, *given, **options).stdout
        place.start(etcd, f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        started = place.start(api_server, *(f"--{key}={value}" for key, value in flags.items()))
        wait_until(
            lambda: place.kubectl("get", "--raw=/readyz", status=None) == "ok", 90, started.shown
        )
        yield place


def everything(project, **more):
    site = {
        "volumes": {str(project.path): "runs", "/nfs": {"nfs": {"server": "files", "path": "/"}}},
        "secrets": {"HF_TOKEN": "hub/token"},
        "node_selector": {"pool": "true"},
        "rdma": {"rdma/hca": 1},
        "pod": {"tolerations": [{"key": "gpu", "operator": "Exists"}]},
    }
    job = {"image": "paceline:1", "env": {"NOTE": "no: $(HOME)\n- 'x'"}, "host_memory_gib": 64}
    project.cluster(device="h100", per_node=2, bad_nodes=["slow"], job=job, kubernetes=site | more)


def objects(server, kinds="jobs,services"):
    found = server.kubectl("get", kinds, "-l", "app.kubernetes.io/part-of=paceline", "-o", "json")
    return json.loads(found)["items"]


def set_status(server, kind, name, status):
    patch = json.dumps({"status": status})
    server.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "-p", patch)


def test_a_job_is_accepted_followed_and_cancelled(server, project):
    everything(project)
    shown = project.submit(server, "kubernetes", "--devices=4", "--dry-run").stdout
    server.kubectl("create", "--validate=strict", "--dry-run=server", "-f-", input=shown)
    assert not objects(server) and not project.folder.path.exists()
    project.submit(server, "kubernetes", "--devices=4")
    (job, service), sent = objects(server), next(yaml.safe_load_all(shown))
    name, pod = job["metadata"]["name"], job["spec"]["template"]
    container = pod["spec"]["containers"][0]
    assert container["command"] == sent["spec"]["template"]["spec"]["containers"][0]["command"]
    assert container["resources"]["limits"] == {
        "nvidia.com/gpu": "2",
        "rdma/hca": "1",
        "memory": "128Gi",
    }
    assert service["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert project.ask(server)["state"] == "queued"

    pod["metadata"]["name"] = f"{name}-0"
    server.kubectl("create", "-f-", input=json.dumps({"apiVersion": "v1", "kind": "Pod"} | pod))
    unmet = {"type": "PodScheduled", "status": "False", "message": "no GPU is free"}
    set_status(server, "pod", f"{name}-0", {"conditions": [unmet]})
    assert "no GPU is free" in project.ask(server)["detail"]
    set_status(server, "pod", f"{name}-0", {"phase": "Running"})
    assert project.ask(server)["state"] == "running"
    assert project.ask(server, "logs") == {"log": ""}  # of a pod on no node
    assert project.ask(server, "cancel")["state"] == "cancelled"
    assert project.ask(server)["detail"] == "its pods are ending"
    server.kubectl("delete", "pod", f"{name}-0")
    assert project.ask(server)["state"] == "cancelled"
    assert not objects(server)


def test_prepare_goes_as_a_job_without_gpus(server, project):
    everything(project)
    project.submit(server, "kubernetes", "--prepare=5", f"--out={project.out}")
    (job,) = objects(server)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert job["spec"]["completions"] == 5 and [*container["resources"]["limits"]] == ["memory"]
    assert expanded(container["command"][-1], {"JOB_COMPLETION_INDEX": "3"}) == "--shard=3/5"
    project.ask(server, "cancel")


def test_a_ray_job_is_accepted_followed_and_cancelled(server, project, shared, tmp_path):
    everything(project, queue="team")
    assert "Is KubeRay installed?" in project.submit(server, "kuberay", status=2).stderr
    schema = gzip.decompress((shared / "kubernetes/rayjobs.crd.yaml.gz").read_bytes()).decode()
    server.kubectl("create", "-f-", input=schema)
    wait_until(lambda: server.kubectl("get", "rayjobs", "-o", "json", status=None))
    project.submit(server, "kuberay", "--devices=4")
    (job,) = objects(server, "rayjobs")
    assert job["spec"]["suspend"] and project.ask(server)["state"] == "queued"
    assert job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"] == 2
    name = job["metadata"]["name"]
    set_status(server, "rayjob", name, {"jobDeploymentStatus": "Complete", "jobStatus": "FAILED"})
    assert project.ask(server)["state"] == "failed"
    set_status(server, "rayjob", name, {"jobDeploymentStatus": "Running"})
    assert project.ask(server)["state"] == "running"
    project.ask(server, "cancel")
    assert not objects(server, "rayjobs")


@pytest.mark.parametrize(
    ("site", "reason"),
    [
        ({"pod": {"toleration": []}}, 'unknown field "spec.template.spec.toleration"'),
        ({"namespace": "none"}, 'namespaces "none" not found'),
        ({"context": "guest"}, 'User "guest" cannot create'),
        ({"context": "other"}, "The kubeconfig cannot be used"),
    ],
)
def test_a_refusal_gives_the_servers_reason_and_leaves_nothing(server, project, site, reason):
    everything(project, **site)
    assert reason in project.submit(server, "kubernetes", "--devices=4", status=2).stderr
    assert not objects(server) and not (project.path / "runs").exists()


def test_a_server_that_is_away_is_named(server, project, tmp_path):
    everything(project)
    config = (server.folder / "config").read_text().replace("6443", "6444")
    (tmp_path / "config").write_text(config)
    done = project.submit(server, "kubernetes", status=2, KUBECONFIG=str(tmp_path / "config"))
    assert "cannot be reached at https://127.0.0.1:6444" in done.stderr and "refused" in done.stderr


def expanded(text, variables):
    """As the kubelet does it."""
    return re.sub(r"\$(\$|\((\w+)\))", lambda x: variables.get(x[2], x[0]) if x[2] else "$", text)


@pytest.mark.skipif(os.geteuid() != 0, reason="test hosts need root")
def test_the_jobs_own_command_trains_on_two_hosts_and_outlives_a_pod(
    project, tmp_path, monkeypatch
):
    job = {"image": "paceline:1", "python": sys.executable, "env": project.paced}
    project.cluster(job=job, kubernetes={"volumes": {str(tmp_path): "runs"}})
    monkeypatch.chdir(project.path)
    settings = api.load_settings("run.toml", {"recovery.node_timeout_s": 6})
    job, service = yaml.safe_load_all(api.submit(settings, "kubernetes", dry_run=True).sent)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    (names := tmp_path / "hosts").write_text(local := "127.0.0.1 localhost\n")

    def pod(index, names=names):
        variables = {"JOB_COMPLETION_INDEX": str(index), "OMP_NUM_THREADS": "1"}
        variables |= {each["name"]: each.get("value", f"node-{index}") for each in container["env"]}
        command = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names]
        command += [expanded(each, os.environ | variables) for each in container["command"]]
        return hosts.start(index, command, cwd=container["workingDir"], env=os.environ | variables)

    with two_hosts() as hosts:
        pods = [pod(1)]
        project.wait_until(project.folder.lock_file.exists)
        with pytest.raises(subprocess.TimeoutExpired):  # the name does not resolve yet
            pods[0].wait(3)
        first = f"{job['metadata']['name']}-0.{service['metadata']['name']}"
        names.write_text(f"{local}{ADDRESSES[0]} {first}\n")
        inward = tmp_path / "inward"
        inward.write_text(f"{local}127.0.1.1 {first}\n")  # as Debian has it
        pods.append(pod(0, inward))
        project.wait_for_steps(3)
        pods[1].terminate()
        assert pods.pop().wait(60) == 128 + signal.SIGTERM
        pods.append(pod(0))
        project.hurry()
        assert [each.wait(150) for each in pods] == [0, 0]
    assert {x["host"] for x in project.folder.events("worker_started") if not x["rank"]} == {
        "node-0"
    }
    project.assert_is_the_unbroken_run()
