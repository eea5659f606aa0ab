"""Commands that try tools out, next to a real database, on machines that offer more or less containment."""

import subprocess
import sys
from contextlib import closing

import apsw
import psycopg
import pytest

from backstay.evidence.probes.file import read_probes
from backstay.manifest.build import build_bundle
from tests.support.project import schema
from tests.support.versions import save

TOOLS = '''
import os, subprocess, sys
URL, FILE = os.getenv("DATABASE_URL", {url!r}), os.getenv("ORDERS_FILE", {file!r})
PURGE = "DELETE FROM orders WHERE n > 2"

def purge(days: int) -> str:
    """Hides its errors, as many tools do."""
    import psycopg
    try:
        with psycopg.connect(URL) as connection:
            assert connection.execute(PURGE).rowcount == 98
    except psycopg.Error as error:
        return str(error)
    return "done"

def purge_file(days: int) -> None:
    import apsw
    connection = apsw.Connection(FILE)
    connection.execute(PURGE)
    assert connection.changes() == 98

def purge_in_child(days: int) -> None:
    import multiprocessing
    child = multiprocessing.get_context("spawn").Process(target=purge, args=[days])
    child.start()
    child.join()

TOOLS = [purge, purge_file, purge_in_child]
'''
ORDERS = """CREATE TABLE orders (n integer);
WITH RECURSIVE up (n) AS (SELECT 1 UNION SELECT n + 1 FROM up WHERE n < 100) INSERT INTO orders SELECT n FROM up;"""
INIT = ("init", "--from", "shop:TOOLS", "--model", "anthropic/claude-sonnet-4-5-20250929")
# Runs the command as a container would: with no capability, and with some system calls forbidden.
IN_A_CONTAINER = """
import ctypes, errno, os, sys, seccompy
rules = seccompy.Filter()
for name in sys.argv[1].split(","):
    rules.errno(name, errno.ENOSYS if name.startswith("landlock") else errno.EPERM)
rules.load()
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
os.execv(sys.executable, [sys.executable, "-m", "backstay", *sys.argv[2:]])
"""
NO_NAMESPACES = "unshare,setns,mount,pidfd_getfd,ptrace,process_vm_readv"
NO_LANDLOCK = f"{NO_NAMESPACES},landlock_create_ruleset"


def in_container(project, forbidden, *args, status=0):
    command = [sys.executable, "-c", IN_A_CONTAINER, forbidden, *args]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return " ".join((done.stdout + done.stderr).split())


class Shop:
    """A project whose tools default to a real PostgreSQL database and a real SQLite file, of 100 rows each."""

    def __init__(self, project, url):
        self.url, self.file = url, str(project.root / "orders.db")
        project.write("shop.py", TOOLS.format(url=url, file=self.file))
        project.write("orders.sql", ORDERS)
        with psycopg.connect(url) as server, closing(apsw.Connection(self.file)) as file:
            server.execute(ORDERS)
            file.execute(ORDERS)

    def rows(self):
        with psycopg.connect(self.url) as server, closing(apsw.Connection(self.file)) as file:
            return [database.execute("SELECT count(*) FROM orders").fetchone()[0] for database in (server, file)]


@pytest.fixture
def shop(project, postgres):
    url = postgres.new_database()
    yield Shop(project, url)
    postgres.drop_database(url)


def problems(project, *args, status):
    return {
        result["name"]: " ".join(result["problems"])
        for result in project.json("probe", *args, status=status)["results"]
    }


def test_init_and_probe_leave_real_databases_alone_and_say_what_they_stopped(project, shop, postgres):
    printed = in_container(project, NO_NAMESPACES, *INIT, "--ship")
    assert printed.count(f"it tried a connection to 127.0.0.1:{postgres.port}") >= 2
    assert f"it tried a change to {shop.file}" in printed
    assert "r1 is active" in printed
    found = problems(project, status=1)
    assert ["give it a scratch one under databases" in problem for problem in found.values()] == [True] * 3

    databases = {"DATABASE_URL": {"kind": "postgresql"}, "ORDERS_FILE": {"kind": "sqlite"}}
    databases = {name: database | {"setup": "orders.sql"} for name, database in databases.items()}
    project.write("probes.yaml", {"databases": databases})
    printed = project.cli("probe", "--record").output
    assert printed.count("used DATABASE_URL") == 2
    assert shop.rows() == [100, 100]


def test_a_disposable_server_is_reached_by_its_url(project, shop):
    project.create(launch={"python": "shop:purge", "schema": schema({"days": {}}, ["days"])})
    url = shop.url.replace("127.0.0.1", "localhost")
    project.write(
        "probes.yaml",
        {"databases": {"DATABASE_URL": {"url": url}}, "probes": {"p": {"tool": "launch", "args": {"days": 1}}}},
    )
    assert "used DATABASE_URL" in project.cli("probe").output
    assert shop.rows() == [2, 100]


@pytest.mark.parametrize(
    ("database", "message"),
    [
        ({}, "give either kind"),
        ({"kind": "sqlite", "url": "redis://127.0.0.1:1"}, "give either kind"),
        ({"url": "redis://127.0.0.1"}, "a host and a port"),
        ({"url": "redis://127.0.0.1:99999"}, "a host and a port"),
        ({"kind": "sqlite", "setup": "absent.sql"}, "there is no file absent.sql"),
        ({"kind": "sqlite", "setup": "system.md"}, "system.md failed on the scratch database"),
    ],
)
def test_a_faulty_database_is_refused_by_name(project, database, message):
    project.create()
    project.write("probes.yaml", {"databases": {"DB": database}})
    assert message in project.cli("probe", "--record", status=2).output


def test_with_no_containment_no_tool_runs_until_the_user_says_so(project, shop):
    printed = in_container(project, NO_LANDLOCK, *INIT, "--ship")
    assert all(words in printed for words in ("its kernel has no Landlock", "--uncontained", "r1 is active"))
    assert "purge_in_child" in (project.root / "probes.yaml").read_text()
    for command in (["probe"], ["drill", "."], ["eval", "run", "r1", "--", "rm", shop.file]):
        assert "--uncontained" in in_container(project, NO_LANDLOCK, *command, status=1)
    assert shop.rows() == [100, 100]

    project.write("probes.yaml", {"probes": {"purge": {"tool": "purge", "args": {"days": 1}}}})
    printed = in_container(project, NO_LANDLOCK, "probe", "--uncontained", status=1)
    assert ("only what Python did was seen" in printed, "no request" in printed) == (True, False)
    assert shop.rows() == [2, 100]


def test_a_module_that_connects_as_it_is_imported_ships_and_is_rolled_back_to(project, shop, postgres):
    connects = "import psycopg\nDB = psycopg.connect(URL)\ndef read(state): return state['done']\nTOOLS = [purge]"
    project.write("shop.py", (project.root / "shop.py").read_text() + connects)
    project.ship(contract={"state": {"reader": "shop:read"}})
    project.ship("two")
    save(project.connect(), "run-1", {"done": 1})

    refusal = project.cli("rollback", "--dry-run", status=1).output
    assert f"Backstay stopped a connection to 127.0.0.1:{postgres.port}" in " ".join(refusal.split())
    assert "Give it a scratch database under databases in probes.yaml. Or add --uncontained" in " ".join(
        refusal.split()
    )
    project.cli("rollback", "--dry-run", "--uncontained")
    save(project.connect(), "run-2", {"done": 2})
    project.write("probes.yaml", {"databases": {"DATABASE_URL": {"kind": "postgresql"}}})
    project.cli("rollback", "--reason", "a test")

    for name in ("backstay.yaml", "probes.yaml"):
        (project.root / name).unlink()
    assert "r1 is active" in project.cli(*INIT, "--ship", "--agent", "shop").output


def test_a_host_that_a_module_asks_as_it_is_imported_is_no_destination_of_a_tool_that_does_not(project):
    code = """
import contextlib, sys, urllib.request
def post(host): urllib.request.urlopen(f"http://{host}/v1", b"{}", timeout=30).read()
if "backstay.evidence.contained.guard" in sys.modules:  # The test itself must look up no name.
    with contextlib.suppress(OSError): post("prices.test")
def pay(cents: int): post("pay.test")
def set_price(cents: int): post("prices.test")
TOOLS = [pay, set_price]
"""
    project.write("shop.py", code)
    assert project.json(*INIT, "--agent", "shop")["unprobed"] == {}

    tools = build_bundle(project.root / "backstay.yaml").spec.tools
    assert {name: [*tool.destinations] for name, tool in tools.items()} == {
        "pay": ["pay.test"],
        "set_price": ["prices.test"],
    }
    assert read_probes(project.root / "probes.yaml").hosts == ["prices.test"]


def test_a_connection_that_is_not_http_is_never_no_request(project):
    talks = """
        import socket
        def talk(port, says):
            with socket.create_connection(("cache.test", port), timeout=30) as connection:
                connection.sendall(says.encode())
                says and connection.recv(1)
        def quietly(port, says):
            try:
                talk(port, says)
            except OSError:
                pass
    """
    project.write("talks.py", talks)
    project.create(launch={"python": "talks:quietly", "schema": {"type": "object"}, "destinations": ["cache.test"]})
    calls = {"binary": (6379, "*1"), "text": (11211, "SET a b\r\n\r\n"), "silent": (6379, ""), "greeted": (3306, "")}
    probes = {name: {"tool": "launch", "args": {"port": port, "says": says}} for name, (port, says) in calls.items()}
    project.write("probes.yaml", {"probes": probes})

    found = problems(project, status=1)

    assert ["other than an ordinary HTTP" in found[name] for name in ("binary", "text")] == [True, True]
    assert "cache.test:6379, on which no HTTP request arrived" in found["silent"]
    assert "a connection to cache.test:3306" in found["greeted"]


def test_a_mail_reaches_the_fake_and_its_lost_answer_is_drilled(project):
    sends = """
        import smtplib, ssl
        from email.message import EmailMessage
        from functools import partial
        def send(port):
            message = EmailMessage()
            message["From"], message["To"], message["Subject"] = "a@example.com", "b@example.com", "Grüße"
            message.set_content(".hello")
            trust = ssl.create_default_context()
            connect = partial(smtplib.SMTP_SSL, context=trust) if port == 465 else smtplib.SMTP
            with connect("mail.test", port) as server:
                if port == 587:
                    server.starttls(context=trust)
                server.login("me", "a password")
                server.send_message(message)
    """
    project.write("mail.py", sends)
    tool = {"python": "mail:send", "schema": {"type": "object"}, "destinations": ["mail.test"]}
    project.create(launch=tool | {"reconcile": None, "compensate": None})
    sent = {"request": "MAIL mail.test", "body": {"to": ["b@example.com"], "subject": "Grüße", "text": ".hello"}}
    probes = {
        f"port-{port}": {"tool": "launch", "args": {"port": port}, "expect": {"requests": [sent]}}
        for port in (587, 465, 1025)
    }
    project.write("probes.yaml", {"probes": probes})

    assert list(problems(project, status=0).values()) == [""] * 3
    assert project.json("drill", ".", "--only", "A5")["boundaries"][-1]["status"] == "passed"
