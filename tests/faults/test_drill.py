"""`backstay drill`: that it passes, that it can fail, and that it leaves live data alone."""

from backstay.control import promotion
from tests.support.project import MODEL, schema
from tests.support.versions import ONE_STORE, everything

TOOLS = """
    import json
    from urllib.error import HTTPError
    from urllib.request import urlopen

    import backstay

    def launch(case_ids):
        key = backstay.current().idempotency_key
        return json.load(urlopen(f"https://cluster.test/jobs/{key}", json.dumps(case_ids).encode()))

    def find(effect):
        try:
            return backstay.Found(json.load(urlopen(f"https://cluster.test/jobs/{effect.idempotency_key}")))
        except HTTPError:
            return backstay.Absent()

    def stubborn(case_ids):
        try:
            return launch(case_ids)
        except OSError:
            return launch([*case_ids, "again"])  # An equal request would be stopped.
"""


def mismatches(report):
    return [
        (boundary["boundary"], boundary["tool"], seen["expected"], seen["observed"])
        for boundary in report["boundaries"]
        for seen in boundary["observations"]
        if seen["expected"] != seen["observed"]
    ]


def test_the_eight_boundaries_hold_and_the_live_store_is_untouched(project, store_kind):
    project.ship()
    before, on_postgres = everything(project), store_kind == "postgres"

    report = project.json("drill", *(["--postgres", project.database_url] if on_postgres else []))

    assert [(one["boundary"], one["status"]) for one in report["boundaries"]] == [
        (f"A{n}", "passed") for n in range(1, 9)
    ]
    assert everything(project) == before
    if on_postgres:
        assert project.sql("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'backstay%'") == [("backstay",)]


@ONE_STORE
def test_it_fails_when_a_promotion_leaves_the_old_release_live(project, monkeypatch):
    project.describe()
    monkeypatch.setattr(promotion, "supersede", lambda *args: 0)
    assert mismatches(project.json("drill", "--only", "A3", status=1))[0] == ("A3", None, "STALE", "SUCCEEDED")


@ONE_STORE
def test_it_catches_a_users_client_that_retries_and_says_what_it_left_out(project):
    tool = {"schema": schema(), "destinations": ["cluster.test"]}
    tools = {
        "launch": tool | {"python": "tools:launch", "reconcile": "tools:find"},
        "stubborn": tool | {"python": "tools:stubborn"},
        "unprobed": tool | {"python": "tools:launch"},
    }
    probe = {"args": {"case_ids": ["a"]}, "expect": {"requests": [{"request": "POST cluster.test/jobs/*"}]}}
    project.write("tools.py", TOOLS)
    project.write("backstay.yaml", {"agent": "ops", "model": {"id": MODEL}, "tools": tools})
    project.write("probes.yaml", {"probes": {name: probe | {"tool": name} for name in ("launch", "stubborn")}})

    report = project.json("drill", ".", "--only", "A5", status=1)

    found = {one["tool"]: one for one in report["boundaries"]}
    assert (found["launch"]["status"], found["launch"]["not_exercised"]) == ("passed", [])
    assert mismatches(report) == [("A5", "stubborn", 1, 2)]
    assert "no reconciler" in found["stubborn"]["not_exercised"][0]["why"]
    assert "probe --record" in found["unprobed"]["not_exercised"][0]["why"]
    assert not project.root.with_name("store").exists()
