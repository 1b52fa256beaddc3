"""A real S3 server and a really full disk, each in a namespace of its own."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from paceline import api
from paceline.spec.run.folder import RunFolder
from tests.support.examples import write_chats
from tests.support.stopping import before_step, train_until, weights
from tests.support.training import settings, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="unshare needs root")]

ROOT = Path(__file__).parents[2]
MINIO = shutil.which("minio", path=f"{ROOT}/.venv/services/bin:{os.environ['PATH']}")
KEY = "only-for-this-test"


def apart(function, *arguments, **environment):
    """With loopback as the only network, and mounts and processes that end with it."""
    script = (
        f"import sys, pathlib, tests.checkpoint.test_real_storage as module; "
        f"module.{function.__name__}(*map(pathlib.Path, sys.argv[1:]))"
    )
    command = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
    command += ['ip link set lo up && "$@"', "sh", sys.executable, "-c", script, *arguments]
    options = {"cwd": ROOT, "env": os.environ | environment, "timeout": 200, "text": True}
    result = subprocess.run(command, capture_output=True, **options)
    assert result.returncode == 0, result.stderr


def on_s3(model, scratch):
    import s3fs

    options = ["server", "--quiet", "--address=127.0.0.1:9000", scratch / "objects"]
    server = subprocess.Popen([MINIO, *options], env=os.environ | {"HOME": str(scratch)})
    while socket.socket().connect_ex(("127.0.0.1", 9000)):
        assert server.poll() is None
        time.sleep(0.1)
    (files := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
    chats, values = write_chats(scratch / "chats.jsonl"), {"training__steps": 9}
    whole = train(model, chats, scratch / "unbroken", **values)
    values |= {"checkpoint__dir": "s3://bucket/run", "checkpoint__every": 2}
    job = settings(model, chats, scratch / "run", **values)

    train_until(7, job)
    with pytest.raises(api.UserError, match="holds the checkpoints of the run in"):
        train(model, chats, scratch / "stranger", **values)
    kept = {key.removeprefix("bucket/run/") for key in files.ls("bucket/run")}
    assert kept == {"owner.json", "step-00000006", "step-00000007"}
    files.pipe_file("bucket/run/step-00000008/__0_0.distcp", b"from a writer that was killed")
    key = "bucket/run/step-00000007/__0_0.distcp"
    files.pipe_file(key, bytes(4) + files.cat_file(key)[4:])
    api.train(job)
    run = RunFolder(scratch / "run")
    assert [each["step"] for each in run.events("checkpoint_damaged", "resumed")] == [7, 6]
    assert weights(run) == weights(whole) and not (run.path / "checkpoints").exists()
    exported = api.export("s3://bucket/run/step-00000009", scratch / "exported").model_dir
    assert (exported / "model.safetensors").read_bytes() == weights(whole)

    values["checkpoint__dir"] = "s3://bucket/sharded"
    sharded = train(model, chats, scratch / "two", parallel__layout="fsdp=2", **values)
    exported = api.export(sharded.path, scratch / "of-two").model_dir
    assert (exported / "model.safetensors").read_bytes() == weights(sharded)

    values["checkpoint__dir"] = "s3://no-such-bucket/run"
    with pytest.raises(api.UserError, match=r"s3://no-such-bucket.*does not exist"):
        train(model, chats, scratch / "other", **values)


@pytest.mark.skipif(MINIO is None, reason="`make test-slow` installs MinIO if it finds micromamba")
def test_a_run_saves_to_s3_and_resumes_and_exports_from_it(tiny, tmp_path):
    server = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": KEY, "MINIO_UPDATE": "off"}
    client = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": KEY}
    client |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9000", "AWS_EC2_METADATA_DISABLED": "true"}
    apart(on_s3, tiny(), tmp_path, NO_PROXY="*", no_proxy="*", **server, **client)


def on_a_full_disk(model, scratch):
    (disk := scratch / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], check=True)
    chats, values = write_chats(scratch / "chats.jsonl"), {"training__steps": 60}
    values |= {"checkpoint__every": 10, "checkpoint__keep": 1, "checkpoint__snapshot": False}

    def fill():
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(12 << 20))

    def make_room():
        assert os.listdir(disk / "run/checkpoints") == ["step-00000010"]  # noqa: PTH208
        assert api.export(disk / "run", scratch / "exported").step == 10
        (disk / "filler").unlink()

    with before_step(15, fill), before_step(45, make_room):
        run = train(model, chats, disk / "run", **values)
    failures = run.events("checkpoint_failed")
    assert [each["step"] for each in failures] == [20, 30, 40]
    assert "No space left on device. Earlier checkpoints are whole." in failures[0]["cause"]
    assert [each["step"] for each in run.metrics()] == [*range(1, 61)]


def test_a_full_disk_costs_neither_a_checkpoint_nor_the_run(tiny, tmp_path):
    apart(on_a_full_disk, tiny(), tmp_path)
