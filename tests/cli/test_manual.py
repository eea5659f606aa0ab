"""The README's and the manual's examples run, and their links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import schema

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_leads_from_an_empty_folder_to_a_rollback(backstay, tmp_path):
    backstay("init", "--ship")
    (tmp_path / "eval.xml").write_text("<testsuite name='notes'><testcase name='one'/></testsuite>")
    (tmp_path / "system.md").write_text("Refund freely.")
    backstay("release", "create", "--reason", "kinder")
    for release in ("r1", "r2"):
        backstay("eval", "import", release, "eval.xml", "--attest")
    backstay("promote", "r2")

    for _ in range(2):
        subprocess.run([sys.executable, "-c", blocks("README.md", "python")[0]], cwd=tmp_path, check=True)
    for line in blocks("README.md", "sh")[1].splitlines():
        report = backstay(*shlex.split(line, comments=True)[1:]).stdout

    assert (tmp_path / "notes.txt").read_text() == "Refund approved.\n"
    assert json.loads(backstay("status", "--json").stdout)["active"] == "r1"
    assert "write_note" in report.replace("\\", "")


def test_the_python_pages_run_and_tools_launch_reconcile_and_undo_a_job(project, provider):
    worker, *others = blocks("docs/python.md", "python")
    [tools] = [block for block in others if block.startswith("def launch_rerun_job")]
    project.write(
        "api.py",
        """
        from cluster import _post

        def launch(case_ids, idempotency_key):
            return {"id": _post("/launch", {"key": idempotency_key, "args": case_ids})["job"]}

        def find(key):
            return {"id": _post("/find", {"key": key})["job"]}

        def cancel(job):
            return _post("/cancel", {"job": job})
        """,
    )
    project.write("jobs.py", f"import api as cluster\nimport backstay\n{tools}")
    functions = {"python": "jobs:launch_rerun_job", "reconcile": "jobs:find_job", "compensate": "jobs:cancel_job"}
    project.ship(tools={"launch_rerun_job": functions | {"schema": schema()}})
    provider.script.append("lose")

    assert [project.spawn(worker).wait() for _ in range(2)] == [1, 0]
    project.cli("compensate", "--release", "r1", "--yes")

    assert (len(provider.requests), provider.cancellations) == (1, [{"job": "job-1"}])


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_the_retry_on_the_calls_page_is_blocked_replayed_and_sent_as_its_comments_say(project):
    project.write("shop.py", "def refund(order, cents):\n    return {'cents': cents}")
    amounts = schema({"order": {"type": "string"}, "cents": {"type": "integer"}}, ["order"])
    project.ship(tools={"refund": {"python": "shop:refund", "schema": amounts}})
    first, retry = blocks("docs/calls.md", "python")[0].split("\n\n")
    names = {"agent": project.connect(), "results": []}

    with pytest.raises(ZeroDivisionError):
        exec(f"{first}\n    1 / 0", names)
    exec(re.sub(r"run\.call(\(.*\))", r"results.append(run.plan\1.dispatch())", retry), names)

    seen = [(result.outcome, result.replayed) for result in names["results"]]
    assert seen == [("BLOCKED", False), ("SUCCEEDED", True), ("SUCCEEDED", False)]


def test_every_link_leads_to_a_page_and_the_readme_reaches_each():
    reached = set()
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page
            if page == ROOT / "README.md":
                reached.add(target)
    assert set(ROOT.glob("docs/*.md")) <= reached


def test_the_sites_menu_lists_each_page_once():
    listed = re.findall(r'"([\w-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_the_schemas_page_gets_the_answers_in_its_comments():
    example = re.sub(r"^(.+)  # (.+)$", r"assert \1 == \2", blocks("docs/schemas.md", "python")[0], flags=re.MULTILINE)
    assert example.count("assert") == 3
    exec(example, {})
