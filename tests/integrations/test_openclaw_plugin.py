"""OpenClaw's plugin by itself, in Node, under a real `backstay exec`."""

import shutil
from contextlib import closing
from importlib.resources import files

import pytest

from tests.support.project import schema
from tests.support.supervised import Supervised

HOST = """
    const hooks = {};
    (await import(process.env.PLUGIN)).default.register({ on: (name, hook) => (hooks[name] = hook) });
    for (const cents of ["500", 7]) {
      const event = { runId: "a", toolCallId: `${cents}`, toolName: "pay", params: { cents } };
      console.log(JSON.stringify((await hooks.before_tool_call(event, {})) ?? "unchanged"));
      await hooks.after_tool_call({ ...event, result: "paid" });
    }
"""


@pytest.mark.skipif(not shutil.which("node"), reason="it needs Node")
@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_a_tool_gets_the_converted_arguments_that_the_fence_judged(project):
    project.ship(tools={"pay": {"schema": schema({"cents": {"type": "integer"}}, ["cents"])}})
    plugin = str(files("backstay.integrations.openclaw") / "plugin/index.js")
    with closing(Supervised(project.root, "--", "node", "--input-type=module", "-e", HOST, PLUGIN=plugin)) as running:
        assert [running.next(), running.next()] == [{"params": {"cents": 500}}, "unchanged"]
        assert running.wait() == 0
    assert [(effect["args"], effect["outcome"]) for effect in project.effects()] == [
        ({"cents": 500}, "SUCCEEDED"),
        ({"cents": 7}, "SUCCEEDED"),
    ]


@pytest.mark.skipif(not shutil.which("node"), reason="it needs Node")
@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_a_clearance_that_comes_after_a_pause_is_given_back(project):
    project.ship(tools={"pay": {"schema": schema({"cents": {"type": "integer"}}, ["cents"])}})
    plugin = str(files("backstay.integrations.openclaw") / "plugin/index.js")
    paused = f"let hours = 0; performance.now = () => 3_600_000 * hours++; {HOST}"
    with closing(Supervised(project.root, "--", "node", "--input-type=module", "-e", paused, PLUGIN=plugin)) as running:
        assert all("came too late" in running.next()["blockReason"] for _ in range(2))
        assert running.wait() == 0
    assert project.outcomes() == ["NOT_SENT", "NOT_SENT"]
