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

    options = ("--model", "openai/gpt-4.1-2025-04-14", "--read", "look_up", "--observe")

    done = json.loads(backstay("init", "--from", "desk:TOOLS", *options, "--ship", "--json").stdout)

    assert done["tools"] == {"look_up": "read", "refund": "write"}
    assert [check["name"] for check in done["promotion"]["checks"] if check["status"] == "waived"] == ["eval"]
    status = json.loads(backstay("status", "--json").stdout)
    assert (status["active"], status["mode"]) == ("r1", "observe")


def test_a_draft_whose_model_was_not_found_is_shipped_only_once_it_names_one(backstay, tmp_path):
    (tmp_path / "desk.py").write_text("def refund(order: int):\n    return order\n")
    manifest = tmp_path / "backstay.yaml"

    assert "model: {id: PROVIDER/MODEL}" in backstay("init", "--from", "desk", "--ship", status=1).stdout
    assert "Set model.id" in backstay("init", "--ship", status=1).stderr
    assert json.loads(backstay("release", "list", "--json").stdout) == []

    manifest.write_text(manifest.read_text().replace("id: unknown", "id: openai/gpt-4.1-2025-04-14"))
    assert "r1 is active" in backstay("init", "--ship").stdout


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


def test_a_secret_that_a_tool_reads_becomes_its_credential_and_stays_out_of_the_ledger(backstay, tmp_path, monkeypatch):
    monkeypatch.setenv("PAY_TOKEN", "a-real-value-1234")
    monkeypatch.setenv("PAY_REGION", "eu-west")
    (tmp_path / "pay.py").write_text(
        "import os\ndef refund():\n    return [os.environ['PAY_TOKEN'], os.environ['PAY_REGION']]\n"
    )

    said = backstay("init", "--from", "pay", "--model", "openai/gpt-5.6-sol", "--ship").stdout

    assert "refund read PAY_TOKEN" in said
    assert YAML().load(tmp_path / "backstay.yaml")["tools"]["refund"]["credentials"] == {"PAY_TOKEN": []}
    code = "import backstay\nwith backstay.connect().run('one') as run:\n    run.call('refund')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    effects = backstay("effects", "--json").stdout
    assert ("eu-west" in effects, "a-real-value" in effects) == (True, False)


def test_a_draft_that_a_gate_refuses_is_still_described(backstay, tmp_path):
    (tmp_path / "pay.py").write_text("import os\ndef refund():\n    return len(os.environ['UNSET_PAY_TOKEN'])\n")

    said = backstay("init", "--from", "pay", "--model", "openai/gpt-5.6-sol", "--ship", status=1).stdout

    assert "refund read UNSET_PAY_TOKEN" in said
    assert "backstay init --ship" in said


def test_a_read_is_proposed_from_what_its_probe_did_and_takes_one_line(backstay, tmp_path):
    (tmp_path / "shop.py").write_text(
        "from urllib.request import urlopen\n"
        "def stock(item: str):\n    return urlopen(f'https://shop.example.com/stock/{item}').read().decode()\n"
        "def total(price: int):\n    return price * 2\n"
        "def get_label(item: str):\n    return urlopen('https://shop.example.com/labels', b'{}').read().decode()\n"
        "def find_note(text: str):\n    open('notes.txt', 'a').write(text)\n"
        "def cancel_order(order_id: str):\n    return 'no such order'\n"
    )

    done = json.loads(backstay("init", "--from", "shop", "--model", "openai/gpt-4.1-2025-04-14", "--json").stdout)

    assert set(done["tools"].values()) == {"write"}
    assert done["read_evidence"] == {"stock": "only_gets", "total": "no_actions"}
    manifest = YAML().load(tmp_path / "backstay.yaml")
    for name in done["proposed_reads"]:
        manifest["tools"][name]["effect"] = "read"
    YAML().dump(manifest, tmp_path / "backstay.yaml")
    checks = json.loads(backstay("init", "--ship", "--json").stdout)["checks"]
    assert [check["name"] for check in checks if check["status"] == "waived"] == ["eval"]
    probes = YAML().load(tmp_path / "probes.yaml")["probes"]
    assert probes["get_label"]["expect"]["calls"][0]["effect"] == "write"


def test_the_first_ship_evaluates_the_release_of_init_so_a_rollback_needs_no_waiver(backstay, tmp_path):
    assert "backstay eval run r1" in backstay("init", "--ship").stdout
    (tmp_path / "system.md").write_text("A second prompt.")
    (tmp_path / "evals.py").write_text(
        "import json, os\ncase = {'name': os.environ['BACKSTAY_RELEASE'], 'status': 'passed'}\n"
        "json.dump({'suite': 'smoke', 'cases': [case]}, open('out.json', 'w'))\n"
    )
    ship = ("ship", "--json", "--suite", "smoke")

    assert json.loads(backstay(*ship, "--", "false", status=1).stdout)["active_eval"] is None
    shipped = json.loads(backstay(*ship, "--report", "out.json", "--", sys.executable, "evals.py").stdout)

    assert (shipped["eval"]["release"], shipped["active_eval"]["release"]) == ("r2", "r1")
    assert json.loads((tmp_path / "out.json").read_text())["cases"][0]["name"] == "r2"
    assert "r1 is active" in backstay("rollback", "--reason", "a test").stdout


def test_a_first_release_that_fails_the_eval_is_still_no_target_for_a_rollback(backstay, tmp_path):
    backstay("init", "--ship")
    (tmp_path / "system.md").write_text("A second prompt.")

    assert "r1 fails" in backstay("ship", "--", "grep", "-q", "second", "system.md").stdout

    assert "--waive eval" in backstay("rollback", "--reason", "a test", status=1).stdout


def test_a_release_with_no_entry_is_evaluated_with_the_agent_that_a_later_one_holds(backstay, tmp_path):
    backstay("init", "--ship")
    with (tmp_path / "backstay.yaml").open("a") as manifest:
        manifest.write("entry: note_agent\n")

    assert "r1 passes" in backstay("ship", "--", sys.executable, "note_agent.py").stdout


def test_init_says_that_no_eval_makes_a_moving_model_known_good(backstay):
    assert "will always need --waive pinned" in backstay("init", "--model", "openai/gpt-4o", "--ship").stdout


def test_init_overwrites_nothing(backstay, tmp_path):
    (tmp_path / "system.md").write_text("Mine.")

    assert "system.md" in backstay("init", status=1).stderr
    assert "write_note" in backstay("init", "--read", "write_not", status=2).stderr

    assert [path.name for path in tmp_path.iterdir()] == ["system.md"]
    assert (tmp_path / "system.md").read_text() == "Mine."
