"""A read that needs approval waits for it as a write does."""

from tests.support.project import cases, failure

READ = {"effect": "read", "approval": True, "compensate": None, "reconcile": None}


def test_a_planned_read_is_dispatched_once_approved(project, provider):
    project.ship(launch=READ)
    with project.connect().run("nightly") as run:
        plan = run.plan("launch", cases("c-1"))
        assert plan.dispatch().outcome == "AWAITING_APPROVAL"
        project.cli("approve", plan.id)
        assert (plan.dispatch().outcome, len(provider.requests)) == ("SUCCEEDED", 1)


def test_an_approval_outlasts_a_failed_attempt_and_covers_only_its_arguments(project, provider):
    project.ship(launch=READ)
    provider.script.append("drop")
    with project.connect().run("nightly") as run:
        asked = failure(run, "launch", cases("c-1")).intent_id
        assert failure(run, "launch", cases("c-1")).intent_id == asked
        project.cli("approve", asked)

        assert failure(run, "launch", cases("c-2")).outcome == "AWAITING_APPROVAL"
        assert run.call("launch", cases("c-1")) == {"job": "job-2"}
