"""Web pages, and clients that never finish a request."""

import socket
from urllib.parse import urlsplit

import pytest

from paceline.serve.server import HEADERS_TIMEOUT_S


@pytest.fixture(scope="module")
def server(start, tiny):
    return start(tiny(), key=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "page.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_server_without_a_key_answers_no_web_page(server, headers, status):
    body, headers = '{"prompt": "a", "max_tokens": 1}', {"Content-Type": "text/plain"} | headers
    assert server.http.post("/v1/completions", content=body, headers=headers).status_code == status


@pytest.mark.slow
def test_headers_have_a_deadline(server):
    address, half = ("127.0.0.1", urlsplit(server.url).port), b"GET /health HTTP/1.1\r\nHost: x\r\n"
    clients = [socket.create_connection(address, HEADERS_TIMEOUT_S + 10) for _ in range(3)]
    clients[1].sendall(half)
    clients[2].sendall(half + b"\r\n")
    answer = b""
    while not answer.endswith(b"}"):
        answer += clients[2].recv(999)
    clients[2].sendall(half)
    for each in clients:
        with each:
            assert each.recv(1) == b""
