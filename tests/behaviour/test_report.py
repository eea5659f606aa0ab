"""The incident report says what the ledger says, and no more."""

from markdown_it import MarkdownIt

from tests.support.project import cases, schema
from tests.support.shipping import promote
from tests.support.versions import ONE_STORE

HOSTILE = "a|b \\| `` <script>x</script> ![i](x.png) [l](y)\n# heading \x1b[2J\u202e"


def findings(project):
    found = project.json("report", "r2")
    return found["rolled_back"], found["state_restored"], found["effects_undone"]


def test_the_three_findings_are_separate_and_a_models_text_stays_text(project):
    project.ship()
    project.ship(tools={"email": {"python": "cluster:launch", "schema": schema()}})
    with project.connect().run("nightly") as run:
        run.call("launch", cases("c-1"))
        run.call("email", cases(HOSTILE))
    assert findings(project) == ("no", "no", "no")

    project.cli("rollback", "--reason", HOSTILE)
    assert findings(project) == ("yes", "no", "no")
    project.cli("compensate", "--release", "r2", "--yes")
    assert findings(project) == ("yes", "no", "partly")

    markdown = project.cli("report", "r2").stdout
    assert "1 undone, 1 open with the owner" in markdown
    assert markdown.replace("\n", "").isprintable()
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert page.count("&lt;script&gt;") == 2
    assert not any(tag in page for tag in ("<script", "<img", "<a ", "<h1>heading"))

    project.sql("UPDATE events SET actor = 'someone else' WHERE kind = 'rolled_back'")
    assert "does not verify" in project.cli("report", "r2", status=1).stdout


def test_a_release_that_was_only_replaced_was_not_rolled_back(project):
    for prompt in "abc":
        project.ship(prompt)

    assert findings(project) == ("no", "no", "not needed")
    assert "replaced it by promoting r3" in project.cli("report", "r2").stdout


@ONE_STORE
def test_a_canary_that_another_promotion_swept_away_is_no_longer_in_service(project):
    project.ship("First.")
    project.record_eval(project.create("Second."))
    promote(project, "r2", "--percent", 5)
    project.ship("Third.")

    assert "scope 5% of runs" in project.cli("report", "r2").stdout
    assert "replaced it by promoting r3" in project.cli("report", "r2").stdout
