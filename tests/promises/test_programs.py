"""What 0.2.0's README and manual showed, and what its `init` drafted, still runs and has the digests that it had."""

import subprocess
import sys

import pytest

# Of each folder's release and policy, as 0.2.0 printed them.
DIGESTS = {
    "starter": (
        "sha256:b51c6335b774fa17ce6e23a2d9b3fc154cc78532ff3df3f6744853bbbd161864",
        "sha256:7f81252a1e4fd68aa7b524ac8bc656c63d426352588c0b0a6f6691122765b127",
    ),
    "eval_ops": (
        "sha256:702d433d452c666326caf46eefdcbdbc7d83aa52407ce87dee6cd263b569f298",
        "sha256:73fa55597bc109408f11b5accdf7148db46ff65be893edc53bab4b6984dec9bd",
    ),
    "support": (
        "sha256:c5d50f99c178a924a776c0bb2bb5f5c67a56233ecf38a951887cb770d3faa968",
        "sha256:08a8b9751328f9d875be0cf76ac31e83fcd38dec0a6cccd5bded4abc28460383",
    ),
}


@pytest.mark.parametrize("name", DIGESTS)
def test_a_manifest_and_a_policy_have_the_same_digests(frozen, name):
    project = frozen(name)
    policy = project.json("policy", "set", "policy.yaml")
    release = project.json("release", "create", "--reason", "the same files")
    assert (release["digest"], policy["digest"]) == DIGESTS[name]


def test_the_walkthrough_and_the_readme_run_on_the_agent_that_init_drafted(frozen):
    project = frozen("starter")

    printed = subprocess.check_output(["sh", "-e", "walkthrough.sh"], cwd=project.root, text=True)
    for _ in range(2):
        subprocess.run([sys.executable, "readme.py"], cwd=project.root, check=True)

    assert "r2 anthropic/claude-sonnet-4-6 Write three notes for each request." in printed
    assert [effect["release"] for effect in project.effects()] == ["r2", "r1", "r1"]
    assert len(project.json("items", "list")) == 1
    assert (project.root / "notes.txt").read_text() == "My first fenced call.\n" * 2 + "Refund approved.\n"


def test_the_manuals_manifest_probes_program_and_compensator_work_together(frozen, cluster):
    project = frozen("eval_ops")
    project.cli("policy", "set", "policy.yaml")
    project.record_eval(project.json("release", "create", "--reason", "the first")["id"])

    assert "2 probes passed" in project.cli("probe", "r1").stdout
    project.cli("promote", "r1")
    subprocess.run([sys.executable, "agent.py"], cwd=project.root, check=True)
    project.cli("compensate", "--release", "r1", "--yes")

    assert (cluster.launched, cluster.cancelled) == (["c-102"], ["c-102"])
