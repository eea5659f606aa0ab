"""An approval can be taken back until its call is sent."""

from tests.support.project import cases, failure


def test_a_withdrawn_approval_sends_nothing_until_it_is_given_again(project, provider):
    project.ship(launch={"approval": True})
    with project.connect().run("a") as run:
        effect = failure(run, "launch", cases("c-1")).intent_id
        project.cli("approve", effect)
        for _ in range(2):
            project.cli("withdraw", effect, "--reason", "the wrong case")
        assert (failure(run, "launch", cases("c-1")).outcome, provider.jobs) == ("AWAITING_APPROVAL", [])
        assert "the wrong case" in project.cli("why", effect).output
        project.cli("ledger", "verify")

        project.cli("approve", effect)
        run.call("launch", cases("c-1"))
    assert "too late" in project.json("withdraw", effect, status=1)["message"]
    assert len(provider.jobs) == 1
    project.cli("ledger", "verify")


def test_the_retry_of_a_call_that_never_left_does_not_use_a_withdrawn_approval(project, provider, monkeypatch):
    project.ship(launch={"approval": True})
    with project.connect().run("a") as run:
        effect = failure(run, "launch", cases("c-1")).intent_id
        project.cli("approve", effect)
        with monkeypatch.context() as down:
            down.setattr("http.client.HTTPConnection.connect", refuse_the_provider(provider))
            assert failure(run, "launch", cases("c-1")).outcome == "NOT_SENT"
        project.cli("withdraw", effect)
        assert (failure(run, "launch", cases("c-1")).outcome, provider.jobs) == ("AWAITING_APPROVAL", [])
    project.cli("ledger", "verify")


def refuse_the_provider(provider):
    from http.client import HTTPConnection

    connect = HTTPConnection.connect

    def refusing(connection):
        if provider.url.endswith(f":{connection.port}"):
            raise ConnectionRefusedError
        connect(connection)

    return refusing
