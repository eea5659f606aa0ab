"""Tuples that nobody evaluated: half a revert, the matrix, composing and bisecting."""

import json
import sys
from collections import Counter

from tests.support.project import CASES, cases, schema
from tests.support.shipping import promote
from tests.support.versions import ONE_STORE

OLD_PROMPT = "Call launch with the case_ids."
NEW_PROMPT = "Call launch with the case_ids and the eval_set_sha."
NEEDS_SHA = schema(CASES | {"eval_set_sha": {"type": "string"}}, ["case_ids", "eval_set_sha"])
DEFAULTS_SHA = schema(CASES | {"eval_set_sha": {"type": "string", "default": "main"}})
NEWER = {"model": {"id": "anthropic/claude-opus-4-1-20250805"}, "sampling": {"temperature": 0.9}}
EVAL = """
import pathlib, sys
text = pathlib.Path("backstay.yaml").read_text() + pathlib.Path("system.md").read_text()
sys.exit(all(word in text for word in sys.argv[1:]))
"""
APART = """
import pathlib, sys
sys.exit(any("eval_set_sha" in pathlib.Path(name).read_text() for name in ("backstay.yaml", "system.md")))
"""


def two_releases(project, tool=NEEDS_SHA, prompt=NEW_PROMPT):
    project.ship(OLD_PROMPT)
    with project.connect().run("before") as run:
        call = run.plan("launch", cases("private-case")).dispatch().intent_id
    project.ship(prompt, launch={"schema": tool}, **NEWER)
    return call


def hazards(found):
    return "\n".join(check["detail"] for check in found["hazards"])


def bisect(project, *bad_words, status=0):
    command = [sys.executable, "-Sc", EVAL, *bad_words]
    return json.loads(project.cli("bisect", "r1", "r2", "--json", "--", *command, status=status).stdout)


def test_b1_a_reverted_prompt_is_a_third_release_whose_calls_fail_the_new_tool(project):
    call = two_releases(project)

    third = project.create(OLD_PROMPT, launch={"schema": NEEDS_SHA}, **NEWER)

    said = hazards(project.json("release", "show", third))
    assert all(part in said for part in ("only case_ids", "eval_set_sha", call))
    assert "private-case" not in said
    refusal = project.cli("promote", third, "--waive", "probe", "--reason", "a revert", status=1).output
    assert "no eval record" in refusal
    assert "only case_ids" in refusal
    assert project.json("status")["active"] == "r2"
    assert hazards(project.json("release", "show", "r2")) == ""


def test_b2_a_default_would_invent_what_calls_always_carried(project):
    two_releases(project, DEFAULTS_SHA)
    with project.connect().run("after") as run:
        run.call("launch", cases("c-2") | {"eval_set_sha": "abc"})

    said = hazards(project.json("release", "compose", "r2", "--take", "prompts.system=r1"))

    assert 'would invent "main" for eval_set_sha' in said
    assert "r2's calls always carried" in said


@ONE_STORE
def test_b2_a_draft_that_never_ran_made_no_calls(project):
    two_releases(project)
    project.create(OLD_PROMPT, launch={"schema": NEEDS_SHA}, **NEWER)

    fourth = project.create(OLD_PROMPT, launch={"schema": DEFAULTS_SHA}, **NEWER)

    assert "r2's calls always carried" in hazards(project.json("release", "show", fourth))


def test_b4_sixteen_tuples_of_which_two_were_evaluated(project):
    two_releases(project)

    mixes = project.json("matrix", "r1", "r2")

    assert len({str(mix["components"]) for mix in mixes}) == 16
    assert [mix["release"] for mix in mixes if mix["verdict"] == "passed"] == ["r1", "r2"]
    assert "16 tuples: 2 passed, 14 never evaluated" in project.cli("matrix", "r1", "r2").stdout
    for mix in mixes:
        split = mix["components"]["prompts.system"] != mix["components"]["tools.launch"]
        assert split == (mix["witness"] is not None)
    assert Counter(mix["verdict"] for mix in mixes) == {"passed": 2, "untested": 14}
    assert "only case_ids" in project.cli("matrix", "r1", "r2").stdout


def test_b7_a_mix_with_its_own_passing_eval_is_allowed(project):
    two_releases(project)
    composed = project.json("release", "compose", "r2", "--take", "prompts=r1")["id"]
    assert project.create(OLD_PROMPT, launch={"schema": NEEDS_SHA}, **NEWER) == composed

    project.record_eval(composed)
    promote(project, composed)

    assert project.json("status")["active"] == composed
    assert [mix["verdict"] for mix in project.json("matrix", "r1", "r2") if mix["release"]] == ["passed"] * 3
    assert "3 passed, 13 never evaluated." in project.cli("matrix", "r1", "r2").stdout


def test_tools_that_share_a_changed_file_go_together_and_many_changes_are_only_counted(project):
    tools = {f"tool{n}": {"python": "cluster:launch", "schema": schema()} for n in range(20)}
    project.create(tools=tools)
    project.write("cluster.py", (project.root / "cluster.py").read_text() + "# edited\n")
    project.create(tools=tools, sampling={"seed": 1}, limits={"retries": 0}, contract={"independent": ["sampling"]})

    said = project.cli("matrix", "r1", "r2").stdout

    # The 21 tools move as one, beside the limits and the contract.
    assert f"{2**23:,} never evaluated, of which {2**23 - 8:,} can't work" in said
    assert "different versions of cluster.py" in said
    assert len(said.splitlines()) < 25
    assert "cluster.py" in project.json("release", "compose", "r2", "--take", "tools.tool1=r1", status=1)["message"]
    assert "Did you mean model" in project.json("release", "compose", "r2", "--take", "modle=r1", status=2)["hint"]


def test_bisect_names_a_pair_keeps_clear_of_hazards_and_reuses_results(project):
    two_releases(project)

    found = bisect(project, "opus", "0.9")

    assert found["cause"] == ["model", "sampling"]
    assert found["runs"] <= 6
    assert all(("prompts.system" in t["changes"]) == ("tools.launch" in t["changes"]) for t in found["trials"])
    again = bisect(project, "opus", "0.9")
    assert (again["cause"], again["runs"]) == (found["cause"], 0)


@ONE_STORE
def test_bisect_tries_a_prompt_apart_from_its_tool_once_the_two_are_suspects(project):
    two_releases(project)

    assert bisect(project, "and the eval_set_sha")["cause"] == ["prompts.system"]

    # Either one alone fails, for want of the other.
    project.write("apart.py", APART)
    found = json.loads(project.cli("bisect", "r1", "r2", "--json", "--", sys.executable, "-S", "apart.py").stdout)
    assert found["cause"] == ["prompts.system", "tools.launch"]
    assert "only case_ids" in found["bound"][0]["reason"]


@ONE_STORE
def test_a_bisection_neither_opens_a_gate_nor_closes_the_way_back(project):
    two_releases(project)

    passed = next(trial["release"] for trial in bisect(project, "0.9")["trials"] if not trial["shortfall"])
    assert "no eval record" in project.cli("promote", passed, "--dry-run", status=1).output
    bisect(project, "launch", status=1)
    assert project.json("rollback", "--dry-run")["target"] == "r1"


def test_bisect_refuses_an_eval_that_does_not_tell_the_releases_apart(project):
    project.create()
    project.create(sampling={"temperature": 0.9})

    assert "r2 passes" in bisect(project, "nowhere", status=1)["message"]
    assert "r1 fails this eval too" in bisect(project, "launch", status=1)["message"]
