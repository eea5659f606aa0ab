"""The proxy of `backstay exec --listen` passes HTTP on unchanged, in front of a real uvicorn."""

import asyncio
import hashlib
import json
import socket
import threading
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse

import pytest
import uvicorn

from backstay.integrations.supervisor.proxy import Proxy, private_socket, wait_for_answer
from tests.support.project import wait_until

hung_up = threading.Event()


async def app(scope, receive, send):
    async def body(data, more=False):
        await send({"type": "http.response.body", "body": data, "more_body": more})

    digest = hashlib.sha256()
    while scope["path"] != "/early":
        digest.update((message := await receive())["body"])
        if not message["more_body"]:
            break
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"set-cookie", b"a"), (b"set-cookie", b"b")]}
    )
    if scope["path"] == "/stream":
        await body(b"first\n", more=True)
        await receive()
        hung_up.set()
        return
    headers = {name.decode(): value.decode() for name, value in scope["headers"]}
    await body(
        json.dumps({"digest": digest.hexdigest(), "headers": headers, "path": scope["raw_path"].decode()}).encode()
    )


@pytest.fixture(scope="module")
def upstream():
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with private_socket() as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        assert wait_for_answer(port)
        yield port
        server.should_exit = True
        thread.join()


@pytest.fixture
def proxy(upstream):
    with closing(Proxy("127.0.0.1", 0)) as proxy:
        proxy.route_to(upstream)
        yield proxy


@pytest.fixture
def client(proxy):
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=30)) as connection:
        connection.connect()
        connection.auto_open = 0
        yield connection


def response_on(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read()


def test_bodies_paths_and_headers_pass_on_one_connection(client):
    large = bytes(range(256)) * 20_000
    for body in (large, iter([large[:5], large[5:]])):
        client.request(
            "POST", "/a%2Fb?c=1", body, {"X-Forwarded-For": "192.0.2.1", "SCRIPT_NAME": "/a", "Host": "shop"}
        )
        response = client.getresponse()
        seen = json.loads(response.read())
        assert (seen["digest"], seen["path"]) == (hashlib.sha256(large).hexdigest(), "/a%2Fb")
        assert (seen["headers"]["x-forwarded-for"], seen["headers"]["host"]) == ("192.0.2.1, 127.0.0.1", "shop")
        assert "script_name" not in seen["headers"]
        assert response.headers.get_all("set-cookie") == ["a", "b"]
    for method in ("HEAD", "GET"):
        client.request(method, "/")
        assert bool(client.getresponse().read()) == (method == "GET")


def test_a_stream_arrives_as_it_is_made_and_its_server_sees_the_client_go(proxy, client):
    client.request("GET", "/stream")
    with closing(client.getresponse()) as response:
        assert response.readline() == b"first\n"
        assert proxy.is_busy()
    client.close()
    assert hung_up.wait(30)
    wait_until(lambda: not proxy.is_busy())


def test_continue_old_http_an_early_answer_and_garbage(proxy, client):
    client.sock.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")
    assert client.sock.recv(100).startswith(b"HTTP/1.1 100")
    client.sock.sendall(b"x")
    assert response_on(client.sock)[0] == 200
    unfinished = b"POST /early HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n"
    for sent, status in [(b"GET / HTTP/1.0\r\n\r\n", 200), (unfinished, 200), (b"garbage\r\n\r\n", 400)]:
        with socket.create_connection(("127.0.0.1", proxy.port), 30) as connection:
            connection.sendall(sent)
            assert response_on(connection)[0] == status
            assert connection.recv(1) == b""


def test_a_request_waits_for_a_process_but_is_never_sent_twice(proxy, upstream, client):
    proxy.route_to(None)
    client.request("GET", "/")
    wait_until(proxy.is_busy)
    proxy.route_to(upstream)
    assert json.loads(client.getresponse().read())["path"] == "/"

    with private_socket() as dying:
        proxy.route_to(dying.getsockname()[1])
        client.request("POST", "/", "once")
        with dying.accept()[0] as accepted:
            accepted.recv(1000)
            proxy.route_to(upstream)
    with closing(client.getresponse()) as response:
        assert response.status == 502


def test_an_upgraded_connection_carries_bytes_both_ways_and_holds_up_no_change(proxy, client):
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    with private_socket() as server:
        proxy.route_to(server.getsockname()[1])
        client.sock.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n" + upgrade)
        with server.accept()[0] as accepted, client.sock.makefile("rb") as incoming:
            assert b"Upgrade: websocket" in accepted.recv(1000)
            accepted.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade + b"hello\n")
            assert b"hello\n" in iter(incoming.readline, b"")
            client.sock.sendall(b"back")
            assert accepted.recv(10) == b"back"
            assert not proxy.is_busy()
