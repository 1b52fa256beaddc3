"""llama.cpp's server as a peer, with weights, keys and values in fp32."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import gguf
import httpx
from safetensors.torch import load_file

from benchmarks.chats import Request
from benchmarks.harness import MODEL
from paceline.spec.model.source import locate_model


def write_gguf(path: Path) -> None:
    source = locate_model(MODEL, weights=True)
    config, writer = source.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    pairs = json.loads((source.folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pairs["vocab"], key=pairs["vocab"].get))
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in pairs["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source.folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbouring channels together
            tensor = (
                tensor.unflatten(0, (-1, 2, source.spec.layers[0].mixer.head_dim // 2))
                .transpose(1, 2)
                .flatten(0, 2)
            )
        theirs = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(str(theirs), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_for(program: str, requests: Sequence[Request], slots: int, flags: str) -> float:
    with tempfile.TemporaryDirectory() as name, socket.socket() as free:
        write_gguf(path := Path(name, "model.gguf"))
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        context = slots * (max(len(x.prompt) + x.new_tokens for x in requests) + 16)
        command = [program, "-m", str(path), "--host", "127.0.0.1", "--port", str(port)]
        command += f"-t {os.cpu_count()} -np {slots} -c {context} {flags}".split()
        command += ["--threads-http", str(len(requests) + 2)]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                return _time(
                    httpx.Client(
                        base_url=f"http://127.0.0.1:{port}", timeout=1800, trust_env=False
                    ),
                    requests,
                )
            finally:
                server.kill()


def _time(client: httpx.Client, requests: Sequence[Request]) -> float:
    def ask(request: Request) -> None:
        body = {
            "prompt": request.prompt,
            "n_predict": request.new_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        reply = client.post("/completion", json=body).raise_for_status().json()
        assert reply["tokens_predicted"] == request.new_tokens

    for _ in range(600):
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                break
        time.sleep(0.1)
    ask(Request([5, 6], 8))
    start = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(ask, requests))
    return time.perf_counter() - start
