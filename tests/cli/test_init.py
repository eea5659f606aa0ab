import json
import shlex
import subprocess
import sys

from ruamel.yaml import YAML


def test_the_commands_that_init_prints_lead_to_a_fenced_call(backstay, tmp_path):
    for step in backstay("init").stdout.partition("Next:\n")[2].splitlines():
        program, *args = shlex.split(step)
        if program == "backstay":
            backstay(*args)
        else:
            subprocess.run([sys.executable, *args], cwd=tmp_path, check=True)

    [effect] = json.loads(backstay("effects", "--json").stdout)
    assert (effect["release"], effect["policy"], effect["outcome"]) == ("r1", "p1", "SUCCEEDED")
    assert (tmp_path / "notes.txt").read_text() == "My first fenced call.\n"


def test_ship_makes_existing_functions_the_active_release_with_only_the_eval_waived(backstay, tmp_path):
    (tmp_path / "desk.py").write_text(
        "def look_up(order: int):\n    return order\n\ndef refund(order: int):\n    return order\n\n"
        "TOOLS = [look_up, refund]\n"
    )

    done = json.loads(
        backstay("init", "--from", "desk:TOOLS", "--read", "look_up", "--observe", "--ship", "--json").stdout
    )

    assert done["tools"] == {"look_up": "read", "refund": "write"}
    assert [check["name"] for check in done["promotion"]["checks"] if check["status"] == "waived"] == ["eval"]
    status = json.loads(backstay("status", "--json").stdout)
    assert (status["active"], status["mode"]) == ("r1", "observe")


def test_the_hosts_that_a_tool_asks_for_become_its_destinations(backstay, tmp_path):
    (tmp_path / "pay.py").write_text(
        "import httpx\nfrom backstay.integrations import http\n"
        "def refund():\n    return http.Client().post('https://pay.example.com/refunds').json()\n"
        "def notify():\n    return httpx.post('https://chat.example.com/posts').json()\n"
    )

    done = json.loads(backstay("init", "--from", "pay", "--json").stdout)

    assert done["unprobed"] == {}
    tools = YAML().load(tmp_path / "backstay.yaml")["tools"]
    assert [tools[name]["destinations"] for name in ("refund", "notify")] == [["pay.example.com"], ["chat.example.com"]]


def test_init_overwrites_nothing(backstay, tmp_path):
    (tmp_path / "system.md").write_text("Mine.")

    assert "system.md" in backstay("init", status=1).stderr
    assert "write_note" in backstay("init", "--read", "write_not", status=2).stderr

    assert [path.name for path in tmp_path.iterdir()] == ["system.md"]
    assert (tmp_path / "system.md").read_text() == "Mine."
