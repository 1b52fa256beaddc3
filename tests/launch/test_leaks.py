"""What a job listens on, what it unpickles, and what it shows or stores of a URL."""

import base64
import pickle
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch.distributed as dist

from paceline import api
from paceline.cli.main import main
from paceline.launch.rendezvous import Rendezvous, _SignedBackend
from paceline.runtime import secret
from paceline.spec.credentials import is_secret, without_credentials
from paceline.spec.run.folder import RunFolder
from tests.support.examples import chat, write_chats, write_jsonl
from tests.support.ranks import on_ranks


@pytest.mark.slow
def test_a_job_on_one_machine_listens_only_on_loopback(commands):
    job = commands.start("--devices=2", "--steps=500", fault="time.sleep(0.2)")
    commands.wait_for_steps(1)
    family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    sockets = [each for process in family for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_state_without_the_secret_is_never_handed_to_pickle():
    store = dist.HashStore()
    ours, theirs = _SignedBackend(store, "ours"), _SignedBackend(store, "theirs")
    assert ours.set_state(b"state") == (b"state", ours.get_state()[1], True)
    assert theirs.get_state() is None
    store.set(ours._key, base64.b64encode(pickle.dumps("unsigned")))
    assert ours.get_state() is None and ours.set_state(b"anew")[2]


def gather_with_own_secrets(world):
    world.secret = f"of rank {world.rank}"
    with pytest.raises(secret.Forged):
        world.gather(None)


def test_workers_take_no_value_from_a_peer_without_the_secret():
    on_ranks(2, gather_with_own_secrets)


def test_nodes_share_the_run_folders_secret_or_the_users(tmp_path, monkeypatch):
    def node(folder, port):
        asked = {"parallel.nodes": 2, "parallel.rendezvous": f"127.0.0.1:{port}"}
        (rendezvous := Rendezvous(api.load_settings(None, asked))).share_secret(RunFolder(folder))
        return rendezvous

    host = node(tmp_path / "run", 1)
    host._port = 0
    assert host._connect() and node(tmp_path / "run", host._port)._connect()
    assert RunFolder(tmp_path / "run").secret_file.stat().st_mode & 0o777 == 0o600
    with pytest.raises(api.UserError, match=secret.VARIABLE):
        node(tmp_path / "other", host._port)._connect()
    monkeypatch.setenv(secret.VARIABLE, host.secret)
    assert node(tmp_path / "other", host._port)._connect()


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.mark.parametrize("url", ["http://me:hunter2@{}/a.jsonl", "http://{}/a.jsonl?sig=hunter2"])
def test_no_credential_in_a_url_is_shown_or_stored(tiny, tmp_path, capsys, url):
    write_chats(tmp_path / "a.jsonl")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, cache = (
            url.format(f"127.0.0.1:{server.server_port}"),
            f"--set=data.cache_dir={tmp_path}/c",
        )
        for command, name, status in [("train", "a", 0)] * 2 + [
            ("prepare", "a", 0),
            ("train", "b", 2),
        ]:
            flags = (
                f"--data={url.replace('/a.', f'/{name}.')}",
                f"--out={tmp_path}/{command}-{name}",
            )
            assert main([command, f"--model={tiny()}", *flags, cache]) == status
        server.shutdown()
    shown = "".join(capsys.readouterr())
    assert "already finished" in shown and "/b.jsonl" in shown and "hunter2" not in shown
    assert not [x for x in tmp_path.rglob("*") if x.is_file() and b"hunter2" in x.read_bytes()]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            "See https://a:p@ss@h.org/x.csv?download=true&X-Amz-Signature=f0.",
            "See https://h.org/x.csv?download=true.",
        ),
        ("zip://*.json::https://token@h.org/a.zip", "zip://*.json::https://h.org/a.zip"),
        ("'http://h/a?download&auth[key]=x&n*=UTF-8''a&Signature=y'", "'http://h/a'"),
        ("sftp://me:pass@h/x", "sftp://me@h/x"),
        ("abfs://box@account.net/a?.csv", None),
        ("hf://datasets/a/b@main/*.parquet", None),
    ],
)
def test_what_is_left_of_a_url(given, shown):
    assert without_credentials(given) == (shown or given)


def test_secrets_are_told_from_other_variables():
    secrets = "WANDB_KEY PGPASSWORD OPENAI_APIKEY DB_PASS AZURE_STORAGE_KEY MYSQL_PWD"
    secrets += " DB_PW OPENAI_KEY_2 GH_PAT hf_token"
    assert all(is_secret(name, "s3cr3t-text") for name in secrets.split())
    values = ("hf_" + "a" * 34, "postgres://a:b@c/d", "Bearer abc", "me:pass@proxy:80")
    assert all(is_secret("ANY", each) for each in values)
    plain = {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN_PATH": "/a", "NCCL_IB_PKEY": "0x8001"}
    assert not any(is_secret(*each) for each in (plain | {"MAX_TOKEN_LEN": "4096"}).items())


def test_a_columns_name_cannot_steer_the_terminal(tiny, tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a"), "\x1b[2J id": 1}])
    assert main(["train", f"--model={tiny()}", f"--data={data}", f"--out={tmp_path}/run"]) == 0
    shown = "".join(capsys.readouterr())
    assert "\\x1b[2J id" in shown and "\x1b" not in shown and " 1 steps" not in shown
