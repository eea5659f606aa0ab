"""A large erasure is checked as a whole, and lets go of the agent's lock between its batches."""

from backstay.control import retention
from tests.support.project import cases


def test_another_writer_gets_in_between_batches_and_a_refusal_erases_nothing(project, monkeypatch):
    monkeypatch.setattr(retention, "_ERASED_AT_ONCE", 2)
    project.ship()
    agent = project.connect()
    for name in "abc":
        with agent.run(name, tenant="acme") as run:
            run.call("launch", cases(name))
    with agent.run("z", tenant="acme"):
        project.cli("ledger", "erase", "--tenant", "acme", "--reason", "asked to", status=1)
    assert [effect["erased"] for effect in project.effects()] == [False] * 3

    batches, erased_so_far = retention._in_batches, []

    def writing_in_between(ids):
        for batch in batches(ids):
            yield batch
            erased_so_far.append(project.sql("SELECT count(*) FROM events WHERE kind = 'erased'")[0][0])

    monkeypatch.setattr(retention, "_in_batches", writing_in_between)
    done = project.json("ledger", "erase", "--tenant", "acme", "--reason", "asked to")

    assert (done["intents"], done["runs"], erased_so_far[-2:]) == (3, 4, [2, 3])
    assert project.json("ledger", "verify")["ok"]
