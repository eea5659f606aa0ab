"""The tutorial, followed from an empty folder, prints what it says and leaves the provider as it says."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def start_provider(stack, folder, port):
    provider = stack.enter_context(subprocess.Popen([sys.executable, "payments.py"], cwd=folder))
    stack.callback(provider.kill)
    while provider.poll() is None:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise AssertionError("payments.py exited")


def run_commands(block, folder):
    """Runs each `$` line. The lines below it must be among those that it prints; `…` is any text."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, (command, done.stdout, done.stderr)
        for line in shown:
            pattern = re.escape(line).replace("…", ".*")
            assert re.search(f"^{pattern}$", done.stdout, re.MULTILINE), (command, line, done.stdout)


def test_the_tutorial_ships_a_mistake_rolls_it_back_and_undoes_its_refunds(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    page = PAGE.read_text().replace("8765", str(port))

    with ExitStack() as stack:
        for language, block in re.findall(r"```(python|yaml|console)\n(.*?)```", page, re.DOTALL):
            if language == "console":
                run_commands(block, tmp_path)
                continue
            file = tmp_path / block.splitlines()[0].removeprefix("# ")
            if file.name == "backstay.yaml":
                drafted = [line for line in file.read_text().splitlines() if "#" not in line]
                assert drafted == [line for line in block.splitlines() if "#" not in line]
            file.write_text(block)
            if file.name == "payments.py":
                start_provider(stack, tmp_path, port)
        refunds = httpx.get(f"http://127.0.0.1:{port}/refunds").json()

    assert [(refund["order"], refund["cents"], refund["status"]) for refund in refunds] == [
        ("A-1", 900, "paid"),
        ("A-2", 9000, "cancelled"),
        ("A-3", 9000, "cancelled"),
        ("A-4", 900, "paid"),
    ]
