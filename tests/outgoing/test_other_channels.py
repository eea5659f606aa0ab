"""Mail, files, processes, sockets and threads: each way to change something and then raise."""

import asyncio
import csv
import getpass
import importlib
import logging
import logging.handlers
import os
import platform
import queue
import shutil
import smtplib
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

import anyio
import prometheus_client
import pytest
import requests
import uvloop
from tqdm import tqdm

from tests.support.services import outcome, watched


def then_raising(step):
    def tool():
        step()
        raise ValueError("no such order")

    return tool


def test_mail(mail, api):
    def sender(to, text, port=mail.port, hidden=(), tries=1):
        def send():
            for _ in range(tries):
                with suppress(hidden), smtplib.SMTP("127.0.0.1", port, "client") as client:
                    client.sendmail("shop@example.com", to, text)

        return send

    for hidden in ((), OSError):
        assert outcome(sender("nobody", "hi", hidden=hidden)) == "FAILED"
        assert outcome(sender("ann", "spam", hidden=hidden)) == "FAILED"
        assert outcome(sender("ann", "hi", api.closed_port, hidden)) == "NOT_SENT"
    assert not mail.got
    assert (outcome(sender("ann", "lose", hidden=OSError, tries=3)), len(mail.got)) == ("UNKNOWN", 1)
    assert outcome(sender(["nobody", "ann"], "hi")) == "SUCCEEDED"
    assert outcome(then_raising(sender("ann", "hi"))) == "UNKNOWN"


@pytest.mark.parametrize(("recipients", "sent"), [(["ann"] * 3, 1), (["ann", "bo", "cy"], 3)])
def test_a_lost_mail_is_not_sent_again_with_a_new_date_id_and_boundary(mail, recipients, sent):
    def tool():
        for number, recipient in enumerate(recipients):
            message = EmailMessage()
            message["From"], message["To"] = "shop@example.com", recipient
            message["Date"], message["Message-ID"] = formatdate(number), make_msgid(domain="example.com")
            message.set_content("lose")
            message.add_attachment("5 cents", filename="invoice.txt")
            with suppress(OSError), smtplib.SMTP("127.0.0.1", mail.port, "client") as client:
                client.send_message(message)

    assert (outcome(tool), len(mail.got)) == ("UNKNOWN", sent)


def test_a_change_to_a_file_or_by_a_process_leaves_an_error_unknown(tmp_path):
    note, other = tmp_path / "note", tmp_path / "other"

    async def by_a_child():
        await (await asyncio.create_subprocess_exec("true")).wait()

    for step in (
        lambda: note.write_text("x"),
        lambda: os.close(os.open(note, os.O_WRONLY)),
        lambda: note.chmod(0o600),
        lambda: shutil.copy(note, other),
        lambda: note.rename(other),
        lambda: other.unlink(),
        lambda: (tmp_path / "folder").mkdir(),
        lambda: shutil.rmtree(tmp_path / "folder"),
        lambda: subprocess.run(["true"]),
        lambda: os.system("true"),
        lambda: asyncio.run(by_a_child()),
        lambda: uvloop.run(by_a_child()),
    ):
        found = watched(then_raising(step))
        assert found.outcome == "UNKNOWN", step
        assert "`failed_on: [ValueError]`" in found.advice


def test_a_file_or_program_that_was_never_opened_is_a_failure(tmp_path):
    missing = tmp_path / "missing" / "note"
    for tool in (lambda: missing.write_text("x"), missing.unlink, lambda: subprocess.run([str(missing)])):
        assert outcome(tool) == "FAILED"
    (twice := tmp_path / "twice").touch()
    assert outcome(lambda: [twice.unlink(), twice.unlink()]) == "UNKNOWN"


def test_what_was_opened_before_the_call(tmp_path):
    near, far = socket.socketpair()
    reading, writing = os.pipe()
    jobs, send = queue.SimpleQueue(), near.sendall
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    class Outbox:
        def __init__(self):
            self.waiting, self.stop = [], threading.Event()
            self.thread = threading.Thread(target=self.stop.wait)
            self.thread.start()

    outbox = Outbox()
    with near, far, child, (tmp_path / "orders").open("a") as orders:
        rows = csv.writer(orders)
        for step in (
            lambda: near.sendall(b"x"),
            lambda: send(b"x"),
            lambda: os.write(writing, b"x"),
            lambda: orders.write("x"),
            lambda: child.stdin.write(b"x"),
            lambda: rows.writerow("x"),
            lambda: jobs.put("x"),
            lambda: outbox.waiting.append("x"),
        ):
            try:
                assert outcome(then_raising(step)) == "UNKNOWN", step
            except AssertionError:
                outbox.stop.set()
                raise
    outbox.stop.set()
    os.close(reading), os.close(writing)


def test_a_connection_of_uvloops_and_a_queue_of_asyncios_are_out_of_sight(api):
    port, jobs = api.port, asyncio.Queue()

    async def send():
        transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, "127.0.0.1", port)
        transport.write(b"POST /200 HTTP/1.1\r\n\r\n")
        transport.close()

    assert outcome(then_raising(lambda: uvloop.run(send()))) == "UNKNOWN"
    assert outcome(then_raising(lambda: jobs.put_nowait(1))) == "UNKNOWN"


def test_an_error_about_a_connection_that_was_never_seen_is_unknown():
    def tool():
        raise RuntimeError from ConnectionResetError()

    assert outcome(tool) == "UNKNOWN"


def test_threads_pools_and_tasks_are_followed(api):
    url, pool = api.url, ThreadPoolExecutor(1)
    pool.submit(int).result()

    def in_a_thread(send):
        thread = threading.Thread(target=send)
        thread.start()
        thread.join()

    ways = (
        in_a_thread,
        lambda send: list(tqdm((send() for _ in range(1)), file=sys.stdout)),
        lambda send: in_a_thread(lambda: in_a_thread(send)),
        lambda send: pool.submit(send).result(),
        lambda send: asyncio.run(asyncio.to_thread(send)),
        lambda send: anyio.run(anyio.to_thread.run_sync, send),
    )
    for way in ways:
        for status, expected in ((200, "UNKNOWN"), (422, "FAILED")):
            found = watched(then_raising(lambda: way(lambda: requests.post(f"{url}/{status}"))))  # noqa: B023
            assert (found.outcome, found.actions[0].status) == (expected, status), (way, found)


def test_work_that_outlives_the_tool_may_yet_change_something():
    done, pool, tasks = threading.Event(), ThreadPoolExecutor(1), []

    async def leaves_a_task():
        tasks.append(asyncio.create_task(asyncio.sleep(0.01)))
        raise ValueError

    try:
        assert outcome(then_raising(lambda: threading.Thread(target=done.wait).start())) == "UNKNOWN"
        assert outcome(then_raising(lambda: pool.submit(done.wait))) == "UNKNOWN"
        assert outcome(lambda: pool.submit(done.wait) and None) == "SUCCEEDED"
        assert outcome(leaves_a_task) == "UNKNOWN"
    finally:
        done.set()


def test_logging_importing_and_looking_things_up_change_nothing(tmp_path, monkeypatch, api):
    log = logging.Logger("shop")
    log.addHandler(logging.handlers.RotatingFileHandler(tmp_path / "log", maxBytes=1, backupCount=1, delay=True))
    log.addHandler(logging.handlers.HTTPHandler(f"127.0.0.1:{api.port}", "/500", "POST"))
    log.addHandler(logging.handlers.QueueHandler(queue.Queue()))
    (tmp_path / "prices_of_today.py").write_text("PRICE = 5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(tempfile, "tempdir", None)
    in_memory = {"orders": [1]}

    def tool():
        log.error("a refund of %s", importlib.import_module("prices_of_today").PRICE)
        log.error("again")
        print("refunding", file=sys.stderr)
        socket.getaddrinfo("localhost", 80), getpass.getuser(), uuid.uuid1(), tempfile.gettempdir()
        platform.architecture(), os.getpid(), (tmp_path / "log").read_text()
        tmp_path.mkdir(exist_ok=True)
        return in_memory["refunds"]

    found = watched(tool)
    assert (found.outcome, found.actions) == ("FAILED", [])
    assert (tmp_path / "__pycache__").exists()
    assert api.changes == ["/500", "/500"]


def test_a_metric_is_no_change_but_another_datagram_is():
    counter = prometheus_client.Counter("refunds", "Refunds", ["shop"], registry=None)
    with socket.socket(type=socket.SOCK_DGRAM) as collector, socket.socket(type=socket.SOCK_DGRAM) as client:
        collector.bind(("127.0.0.1", 0))
        address = collector.getsockname()

        def count():
            counter.labels("eu").inc()
            client.sendto(b"shop.refunds:1|c", address)
            client.sendto(b"shop.latency:0.25|ms|#shop:eu\n", address)

        assert outcome(then_raising(count)) == "FAILED"
        assert outcome(then_raising(lambda: client.sendto(b"valve:open", address))) == "UNKNOWN"


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("ValueError", "FAILED"),
        ("Exception", "FAILED"),
        ("builtins.ValueError", "FAILED"),
        ("shop.ValueError", "UNKNOWN"),
    ],
)
def test_failed_on_names_the_errors_that_mean_that_nothing_changed(listed, expected):
    assert outcome(then_raising(lambda: os.system("true")), failed_on=[listed]) == expected


@pytest.mark.parametrize(
    "result", ["Error: no such order", {"error": "sold out"}, {"status": "error", "why": "?"}, {"is_error": True}]
)
def test_a_result_that_reads_as_an_error_is_a_failure_only_if_nothing_can_have_changed(result, tmp_path):
    jobs = queue.Queue()

    def writes():
        (tmp_path / "log").write_text("sent")
        return result

    def queues():
        jobs.put("send")
        return result

    assert [outcome(tool) for tool in (lambda: result, writes, queues)] == ["FAILED", "SUCCEEDED", "SUCCEEDED"]


@pytest.mark.parametrize("result", ["Errors: 0", {"error": None}, {"error": ""}, {"error": "x", "id": 1}])
def test_a_result_that_only_mentions_errors_is_a_success(result):
    assert outcome(lambda: result) == "SUCCEEDED"


def test_no_manifest_makes_a_timeout_a_failure():
    def tool():
        raise TimeoutError

    assert outcome(tool, failed_on=["Exception"]) == "UNKNOWN"


@pytest.mark.parametrize(
    ("schema", "failure"),
    [({"pattern": "^Sorry"}, "Sorry, sold out"), ({"properties": {"status": {"const": "no"}}}, {"status": "no"})],
)
def test_failed_when_matches_only_results_that_have_what_it_describes(schema, failure):
    assert outcome(lambda: failure, failed_when=schema) == "FAILED"
    for success in (None, "Done", {"id": 1}, {"status": "yes"}, [1]):
        assert outcome(lambda: success, failed_when=schema) == "SUCCEEDED"  # noqa: B023
