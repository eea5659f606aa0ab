import json
import subprocess
import sys

import httpx
import pytest

from tests.console.conftest import Visitor


def test_the_demo_opens_the_console_on_the_incident_and_takes_its_server_with_it(tmp_path):
    command = [sys.executable, "-m", "backstay", "demo", "--serve", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as demo:
        try:
            link = json.loads(demo.stdout.readline())["link"]
            with Visitor(link.partition("/console")[0]) as operator:
                operator.get(link)
                plan = operator.page("/rollback")
                assert "Roll back from r2 to r1" in plan.text
                stands = operator.submit(plan, "confirm", reason="it re-runs broken cases").text
                assert "200 of 200 effects still stand" in stands
                assert "No worker can serve r1" in stands
        finally:
            demo.terminate()
    assert demo.returncode == 0
    with pytest.raises(httpx.ConnectError):
        httpx.get(link, trust_env=False)
