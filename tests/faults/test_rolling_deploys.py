"""Code is shipped and rolled back under steady chats, at real web workers with no sticky sessions."""

from contextlib import ExitStack, closing

from tests.support.editions import NO_PROBES, stages
from tests.support.fleet import Chats, Fleet, create_edition, request
from tests.support.project import wait_until


def test_a_rolling_restart_a_canary_and_a_rolling_rollback_refuse_no_request(project, provider):
    r1, one = create_edition(project, "one")
    project.cli("promote", r1, *NO_PROBES)
    with closing(Fleet()) as fleet, ExitStack() as stack:
        old = [fleet.start(one) for _ in range(4)]
        fleet.await_ready()
        chats = Chats(fleet.balancer)
        stack.callback(chats.stop)
        chats.await_releases(r1)

        # A rolling restart, deployed first: the new worker gets nothing until its code is promoted.
        r2, two = create_edition(project, "two")
        first = fleet.start(two)
        assert request(first.port, "/ready")[0] == 503
        chats.await_releases(r1)
        assert project.json("promote", r2, *NO_PROBES)["outgoing"] == {r1: 4}
        fleet.await_ready()
        fleet.stop(old.pop())
        for worker in old:
            chats.await_releases(r1, r2)
            assert stages(project)[r1] == "outgoing"
            fleet.replace(worker, two)
        wait_until(lambda: stages(project)[r1] == "retired")

        # A canary with other code, promoted first.
        r3, three = create_edition(project, "three")
        project.cli("promote", r3, "--percent", "5", *NO_PROBES)
        chats.await_releases(r2)
        fleet.replace(fleet.workers[0], three)
        chats.await_releases(r2, r3)
        wait_until(lambda: project.json("status")["verdict"]["share"])

        # It becomes active, reaches half of the fleet, and is rolled back.
        project.cli("promote", r3, *NO_PROBES)
        fleet.replace(fleet.workers[0], three)
        chats.await_releases(r2, r3)
        assert project.json("rollback", "--rolling", "--reason", "a test")["outgoing"] == {r3: 2}
        for worker in fleet.workers[2:]:
            chats.await_releases(r2, r3)
            fleet.replace(worker, two)
        wait_until(lambda: stages(project) == {r1: "retired", r2: "active", r3: "retired"})
        chats.await_releases(r2)

    faults = chats.faults(provider, {r1: "one", r2: "two", r3: "three"})
    assert {kind: found for kind, found in faults.items() if found} == {}
    assert chats.moves() >= {(r1, r2), (r2, r1), (r2, r3), (r3, r2)}
    assert project.sql("SELECT run, turn FROM intents GROUP BY run, turn HAVING count(DISTINCT release) > 1") == []
    assert project.sql("SELECT * FROM failed_turns") == []
    assert project.json("ledger", "verify")["ok"]
