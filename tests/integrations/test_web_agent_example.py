"""examples/web_agent, with the commands of its Dockerfile, Compose file and workflow, but with no container."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.fleet import request
from tests.support.project import wait_until
from tests.support.supervised import Supervised

EXAMPLE = Path(__file__).parents[2] / "examples/web_agent"
WORKFLOW = ".github/workflows/ship.yml"


def run(command, folder, **variables):
    words = shlex.split(command) if isinstance(command, str) else command
    done = subprocess.run(words, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def start(stack, command, folder, fds=(), **variables):
    options = {"cwd": folder, "env": os.environ | variables, "pass_fds": fds, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)
    return process


def uvicorn(stack, app, folder, **variables):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        start(stack, ["uvicorn", app, "--fd", str(fd), "--no-access-log"], folder, [fd], **variables)
        return listener.getsockname()[1]


def install_wheel(repository, site):
    run("python -m hatchling build --target wheel", repository)
    with zipfile.ZipFile(next(repository.glob("dist/shop-*.whl"))) as wheel:
        wheel.extractall(site)
    return str(site)


def refund(port, order):
    status, text = request(port, "/chat", {"chat": order, "message": "1", "text": f"Refund 5 cents of order {order}."})
    return json.loads(text).get("release", status)


@pytest.mark.timeout(480)
@pytest.mark.parametrize("store_kind", ["postgres"], indirect=True)
def test_it_ships_serves_only_an_identical_wheel_and_rolls_back_under_exec(database_url, tmp_path, monkeypatch):
    repository, empty = shutil.copytree(EXAMPLE, tmp_path / "repository"), tmp_path / "srv"
    empty.mkdir()
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    jobs = YAML().load(repository / WORKFLOW)["jobs"]
    check, ship = (
        step["run"] for job in jobs.values() for step in job["steps"] if "backstay ship" in step.get("run", "")
    )
    with ExitStack() as stack:
        run("python -m trustme --identities 127.0.0.1", tmp_path)
        serve = ["backstay", "serve", "--port", "0", "--tls", "server.pem", "server.key"]
        server = start(stack, serve, tmp_path, BACKSTAY_URL=database_url)
        url = re.search(r"https://\S+", server.stdout.readline())[0]
        fakes = uvicorn(stack, "fakes:app", repository)

        def token(role):
            created = run(f"backstay token create --role {role} --json", repository, BACKSTAY_URL=database_url)
            return {"BACKSTAY_TOKEN": json.loads(created)["token"]}

        ci, operator, agent = map(token, ("ci", "operator", "agent"))
        for name in ("MODEL_URL", "PAYMENTS_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{fakes}")
        monkeypatch.setenv("MODEL_API_KEY", "none")
        monkeypatch.setenv("BACKSTAY_URL", url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "client.pem"))

        run(["sh", "-c", check], repository, RUNNER_TEMP=str(tmp_path), **ci)
        assert "eval" in (tmp_path / "checklist.md").read_text()
        run(["sh", "-c", ship], repository, IMAGE="shop:1", **operator)
        identical = install_wheel(repository, tmp_path / "identical")
        tools = repository / "src/shop/tools.py"
        tools.write_text(tools.read_text().replace('"cents": cents', '"cents": cents * 100'))
        edited = install_wheel(repository, tmp_path / "edited")

        with ExitStack() as wheels:
            good, bad = (uvicorn(wheels, "shop.app:app", empty, PYTHONPATH=at, **agent) for at in (identical, edited))
            assert (request(good, "/ready")[0], refund(good, "A"), refund(good, "A")) == (200, "r1", "r1")
            assert (request(bad, "/ready")[0], refund(bad, "B")) == (503, 503)

        # The image's own command runs each release's code, whichever wheel is installed.
        words = json.loads(re.search(r"^CMD (.*)", (repository / "Dockerfile").read_text(), re.MULTILINE)[1])
        words = [word.replace("0.0.0.0:8000", "127.0.0.1:0") for word in words[2:]]
        image = Supervised(empty, *words, PYTHONPATH=edited, BACKSTAY_AGENT="shop", **agent)
        stack.enter_context(closing(image))
        assert refund(image.port, "C") == "r1"
        tools.write_text(tools.read_text().replace("cents * 100", "cents if order != 'D' else 0"))
        run(["sh", "-c", ship], repository, IMAGE="shop:2", **operator)
        wait_until(lambda: "moving from r1 to r2" in image.log, 120)
        assert refund(image.port, "D") == "r2"
        run("backstay rollback --reason wrong", repository, **operator)
        assert refund(image.port, "E") == "r1"

        sent = {refund["order"]: refund["cents"] for refund in json.loads(request(fakes, "/refunds")[1])}
        assert sent == {"A": 5, "C": 5, "D": 0, "E": 5}
        assert len(json.loads(request(fakes, "/refunds")[1])) == len(sent)


@pytest.mark.parametrize("command", ["docker-compose config --quiet", f"actionlint {WORKFLOW}"])
def test_its_compose_file_and_workflow_are_valid(command):
    if not shutil.which(program := command.split()[0]):
        pytest.skip(f"{program} is not installed")
    run(command, EXAMPLE, POSTGRES_PASSWORD="a-test")
