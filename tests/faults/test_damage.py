"""What is restored or loaded is checked against its hashes and digests."""

import json
from contextlib import closing

import apsw
import pytest
from msgspec.structs import replace

import backstay
from backstay.engine.catalog import Catalog
from tests.faults.test_backup import KEYED, RECONCILED, dispatch, export, lose_the_store
from tests.support.project import cases
from tests.support.versions import ONE_STORE, OVER_HTTP, save


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup.db"


def edit(path, statement):
    with closing(apsw.Connection(str(path))) as database:
        database.execute(statement)
        assert database.changes(), statement


@ONE_STORE
def test_a_backup_with_anything_changed_is_refused(project, backup):
    project.ship(**KEYED)
    project.set_policy(limits={"retries": 7})
    dispatch(project, "paid", "a")
    save(project.connect(), "saved", {"owed": "four hundred"})
    project.cli("backup", backup)
    whole = backup.read_bytes()
    lose_the_store(project)

    for old, new, said in [
        (b"the flaky cases", b"the flaky vases", "r1 no longer has the digest"),
        (b"def launch", b"def lAunch", "cluster.py of r1"),
        (b'"retries":7', b'"retries":9', "p1 no longer has the digest"),
        (b"four hundred", b"five hundred", "table states"),
        (b"job-1", b"job-2", "was edited"),
        (b"the flaky cases", b"the flaky \xffases", "damaged"),
        (b'"prompts":{', b'"prompts":[', "r1 no longer has the digest"),
    ]:
        assert old in whole
        backup.write_bytes(whole.replace(old, new))
        assert said in project.cli("restore", backup, status=2).output
    for statement in (
        "UPDATE intents SET outcome = 'FAILED'",
        "UPDATE intents SET turn = 1",
        "DELETE FROM agents",
        "UPDATE events SET agent = x'00' WHERE id = 1",
    ):
        backup.write_bytes(whole)
        edit(backup, statement)
        assert "is damaged" in project.cli("restore", backup, status=2).output

    backup.write_bytes(whole.replace(b"job-1", b"job-2"))
    assert "was edited" in project.cli("restore", backup, "--accept-damage").output
    assert "was edited" in project.cli("restore", "--in-place", status=1).output
    assert "--accept-damage" in project.cli("backup", backup.with_name("later.db"), status=1).output


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("UPDATE intents SET hold = NULL", "no longer holds its key"),
        ("UPDATE intents SET hold = 'x' || hold", "key"),
        ("UPDATE intents SET hold = 'x' || hold, slot = 'x' || slot", "key"),
        ("UPDATE intents SET slot = NULL", "key"),
        ("UPDATE intents SET keyed = 0", "key"),
        ("UPDATE intents SET digest = 'x'", "digest"),
        ("UPDATE intents SET tenant = 'acme'", "tenant"),
        ("UPDATE intents SET idempotency_key = 'x'", "key"),
        ("UPDATE intents SET is_write = 0", "was edited"),
        ("UPDATE intents SET approval = 'approved'", "approval"),
        ("UPDATE intents SET compensated_by = id", "undid"),
        ("UPDATE agents SET policy = 'p0'", "the ledger says p1"),
        ("UPDATE agents SET halted = NULL", "not halted"),
        ("UPDATE releases SET stage = 'active'", "the ledger says that r1 is active"),
        ("UPDATE releases SET revoked = 0", "r2 was rolled back from"),
        ("UPDATE evidence SET summary = '{}' WHERE kind = 'eval'", "not what the ledger recorded"),
        ("DELETE FROM blobs", "cluster.py of r1"),
    ],
)
def test_a_row_that_differs_from_its_intact_events_is_found(project, statement, said):
    project.ship("One.", **KEYED)
    project.ship("Two.", **KEYED)
    project.set_policy(limits={"retries": 7})
    dispatch(project, "paid", "a")
    project.cli("rollback", "--reason", "it got worse")
    project.cli("halt")
    project.cli("ledger", "verify")

    assert project.sql(statement)

    assert said in " ".join(project.json("ledger", "verify", status=1)["problems"])


@ONE_STORE
def test_the_keys_of_converted_and_redacted_arguments_verify(project):
    code = """
        from datetime import datetime
        from decimal import Decimal
        def pay(amount: Decimal, due: datetime, count: int = 1, rate: float = 1.0, password: str = ""): pass
    """
    project.write("pay.py", code)
    tools = {"pay": {"python": "pay:pay"}, "keyed": {"python": "pay:pay", "key": "{amount}:{due}:{rate}:{password}"}}
    project.ship(tools=tools)
    due = {"due": "2027-01-02T03:04:05+01:00"}
    for tenant in (None, "acme"):
        with project.connect().run(f"run-{tenant}", tenant=tenant) as run:
            for args in (
                {"amount": "5.00", "count": "2"},
                {"amount": 6.5, "rate": 2},
                {"amount": 7, "password": "kX9fQ2vLm8"},
            ):
                run.call("pay", args | due)
                run.call("pay", args | due, step=str(args["amount"]))
                run.call("keyed", args | due)

    assert project.outcomes() == ["SUCCEEDED"] * 18
    assert project.json("ledger", "verify")["problems"] == []


def test_an_export_with_anything_changed_is_refused_and_no_payment_repeats(project, provider, backup):
    project.ship(**KEYED)
    dispatch(project, "known", "k")
    project.cli("backup", backup)
    paid = dispatch(project, "paid", "a").intent_id
    project.cli("halt", "--reason", "très tard")
    lines = [json.loads(line) for line in export(project).read_text().splitlines()]
    known, cleared, settled, halted = lines[-4:]
    lose_the_store(project)
    project.cli("restore", backup)

    def restored_with(line, changed, status=2):
        text = "".join(
            json.dumps(changed if each is line else each) + "\n" for each in lines if changed or each is not line
        )
        return project.cli("restore", "--export", project.write("edited.jsonl", text), status=status).output

    failed, old_write = {"facts": {"outcome": "FAILED"}}, cleared["write"] | {"hash": None}
    assert f"line {len(lines) - 1}: event {settled['id']}" in restored_with(settled, settled | failed)
    assert "its hash" in restored_with(known, known | failed)
    assert "its hash" in restored_with(settled, settled | {"payload": {"receipt": 1}})
    assert "its hash" in restored_with(halted, halted | {"actor": "nobody"})
    assert "is missing" in restored_with(cleared, None)
    assert "`write`" in restored_with(cleared, cleared | {"write": cleared["write"] | {"fingerprint": None}})
    assert "`write`" in restored_with(cleared, cleared | {"write": old_write | {"fingerprint": "0" * 32}})
    assert paid not in str(project.effects())

    assert "1 effect back on the ledger" in restored_with(cleared, cleared | {"write": old_write}, status=0)
    project.cli(*RECONCILED)
    assert dispatch(project, "again", "a").replayed
    assert len(provider.requests) == 2
    project.cli("ledger", "verify")


@ONE_STORE
def test_an_export_that_starts_after_a_gap_is_taken_in_and_says_so(project, backup):
    project.ship(**KEYED)
    project.cli("backup", backup)
    project.cli("halt")
    project.cli("resume")
    dispatch(project, "paid", "a")
    lines = export(project).read_text().splitlines(keepends=True)
    lose_the_store(project)

    edited = project.write("edited.jsonl", "".join(lines[-4:]).replace('"rerun:', '"re-run:'))
    assert "its hash" in project.cli("restore", backup, "--export", edited, status=2).output

    said = project.cli("restore", "--export", project.write("tail.jsonl", "".join(lines[-4:]))).output

    assert "Events are missing" in said
    assert "1 effect back on the ledger" in said
    assert "missing" not in project.cli("restore", "--export", project.write("tail.jsonl", "".join(lines[-5:]))).output


@ONE_STORE
def test_an_agent_is_not_resumed_unawares_while_a_forgotten_effect_s_key_is_free(project, backup):
    project.ship(**KEYED)
    project.cli("backup", backup)
    project.ship("Later.", **KEYED)
    paid = dispatch(project, "paid", "a").intent_id
    newer = export(project)
    lose_the_store(project)
    project.cli("restore", backup, "--export", newer)

    assert paid in project.cli(*RECONCILED, status=1).output
    project.cli(*RECONCILED, "--free-keys")
    project.cli("restore", "--in-place")
    project.cli(*RECONCILED)


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres", "http"], indirect=True)
@pytest.mark.parametrize("damage", ["replace(spec, 'Two.', 'Ten.')", "'{'"])
def test_a_damaged_release_is_not_served_stops_no_halt_or_rollback_and_can_be_mended(
    project, provider, damage, request
):
    project.ship("One.")
    project.ship("Two.")
    project.sql(f"UPDATE releases SET spec = {damage} WHERE id = 'r2'")
    # A process that has read the release already keeps its intact copy, so the server starts afresh.
    if request.node.callspec.params["store_kind"] == "http":
        from tests.support.server import ServerThread

        server = ServerThread(project.database_url)
        request.addfinalizer(server.close)
        request.getfixturevalue("monkeypatch").setenv("BACKSTAY_URL", server.url)

    with pytest.raises(backstay.Refused, match="r2 no longer matches its digest"):
        dispatch(project, "night", "a")
    assert "its digest" in project.cli("release", "checkout", "r2", project.root.parent / "out", status=1).output
    assert "r2 no longer matches" in project.cli("status").output
    project.cli("halt")
    project.cli("rollback", "--reason", "it is damaged")
    project.cli("resume")
    project.cli("rollback", "r2", "--waive", "revoked", "--reason", "by mistake", status=1)
    assert provider.requests == []

    assert project.create("Two.") == "r2"
    project.cli("ledger", "verify")
    project.cli("rollback", "r2", "--waive", "revoked", "--reason", "it is mended")
    assert dispatch(project, "later", "a").outcome == "SUCCEEDED"


def test_a_damaged_file_is_not_run_and_a_damaged_policy_clears_nothing(project, provider):
    project.ship("One.")
    project.ship("Two.")
    sent = dispatch(project, "night", "a").intent_id
    project.sql("UPDATE blobs SET content = :code", code=b"raise SystemExit")
    project.cli("compensate", sent, "--yes", status=1)
    assert provider.cancellations == []
    project.create("Two.")
    project.cli("compensate", sent, "--yes")

    rules = {"arguments": {"launch": {"properties": {"case_ids": {"maxItems": 1}}}}}
    project.set_policy(**rules)
    project.sql("""UPDATE policies SET body = replace(body, '"maxItems":1', '"maxItems":9')""")
    with project.connect().run("later") as run, pytest.raises(backstay.OutcomeError, match="p1 no longer matches"):
        run.call("launch", cases("b", "c"))
    assert "policy p1 no longer matches" in project.cli("status").output
    project.cli("rollback", "--reason", "it got worse")
    assert project.set_policy(**rules)["id"] == "p1"
    assert dispatch(project, "mended", "b").outcome == "SUCCEEDED"
    assert len(provider.requests) == 2


@OVER_HTTP
def test_a_client_checks_what_a_server_sends(project, monkeypatch):
    project.ship()
    intact = Catalog.verified

    def changed(*args):
        release = intact(*args)
        return replace(release, spec=replace(release.spec, sampling={"temperature": 2}))

    monkeypatch.setattr(Catalog, "verified", changed)

    with pytest.raises(backstay.Refused, match="sent it, r1 no longer matches"):
        dispatch(project, "night", "a")
