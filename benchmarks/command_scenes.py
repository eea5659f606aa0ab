"""What `benchmarks.commands` times. A scene makes its data with real commands and workers, `scale` times as much."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.command_project import Project, tool

_WAIVE = "--waive probe --reason x"
_MCP_SERVER = """
import json, sys

tools = [{"name": f"tool_{n}", "inputSchema": {"type": "object"}} for n in range(int(sys.argv[1]))]
for request in map(json.loads, sys.stdin):
    if request.get("method") == "initialize":
        info = {"name": "bench", "version": "1"}
        answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    elif request.get("method") == "tools/list":
        answer = {"result": {"tools": tools}}
    else:
        answer = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


class Scene(NamedTuple):
    title: str
    play: Callable[[Project, int], None]
    grows: bool
    uses_store: bool


SCENES: dict[str, Scene] = {}


def scene(title: str, *, grows: bool = True, uses_store: bool = True) -> Callable:
    def add(play: Callable[[Project, int], None]) -> None:
        SCENES[play.__name__] = Scene(title, play, grows, uses_store)

    return add


def _ids(project: Project, filters: str) -> list[str]:
    return [effect["id"] for effect in project.do(f"effects {filters}")]


def _large_agent(project: Project, scale: int, version: str) -> None:
    for number in range(20 * scale):
        project.write(f"tool_{number}.py", f"def send(text: str, count: int = {number}):\n    return text\n")
    for number in range(200 * scale):
        project.write(f"skills/{number}.md", f"Skill {number}.\n" * 200 + version)
    project.write("wait.py", "import os, time\nprint(os.getcwd(), flush=True)\ntime.sleep(600)\n")
    tools = {f"tool_{number}": {"python": f"tool_{number}:send"} for number in range(20 * scale)}
    project.describe(tools=tools, files=["skills/**", "wait.py"], sampling={"version": version})


@scene("No size", grows=False, uses_store=False)
def start(project: Project, scale: int) -> None:
    project.time("--version")
    project.time("--help")
    project.time("completion", "bash")
    project.time("init --ship")
    project.time("demo")


@scene("No size, on each store", grows=False)
def drill(project: Project, scale: int) -> None:
    project.time("drill", f"--postgres {project.url}" if project.url.startswith("postgresql:") else "")


@scene("20 tools and 200 files")
def files(project: Project, scale: int) -> None:
    _large_agent(project, scale, "first")
    project.time("release create", "--reason x")
    project.pass_eval("r1")
    project.time("validate", "r1")
    project.do(f"promote r1 {_WAIVE}")
    _large_agent(project, scale, "second")
    project.do("release create --reason x")
    project.time("eval run", "r2 -- true")
    project.time("promote", f"r2 {_WAIVE}")
    project.time("release show", "r2")
    project.time("release diff", "r1 r2")
    project.time("release checkout", "r1 ../old")
    project.time("release compose", "r2 --take sampling=r1")
    project.time("rehearse", "r1")
    project.time("status")
    project.time("rollback", "--reason x")
    with project.running("exec (to the process's start)", "-- python wait.py") as checkout:
        Path(checkout, "skills/0.md").write_text("Edited.")
        project.time("drift capture", "--reason x")
        project.time("drift restore")


@scene("20 releases of 20 tools; 5 policies and tokens")
def history(project: Project, scale: int) -> None:
    tools = {f"send_{number}": tool() for number in range(20)}
    project.ship(tools=tools)
    project.ship(tools=tools, sampling={"seed": 0})
    # Policies come first, since setting one looks at every release.
    for number in range(5 * scale):
        project.write("../policy.json", {"drain_timeout": 1000 + number})
        project.do("policy set ../policy.json")
        project.do("token create --role agent")
    for number in range(1, 20 * scale - 1):
        project.create(tools=tools, sampling={"seed": number})
    project.describe(tools=tools, sampling={"seed": -1})
    project.time("release create", "--reason x")
    project.time("release list")
    project.time("promote --to canary", f"r3 --percent 10 {_WAIVE}")
    project.time("status")
    project.time("retire", "r3")
    project.time("rollback", "--reason x")
    project.time("policy set", "p1")
    project.time("policy show")
    project.time("token create", "--role agent")
    project.time("token list")
    project.time("token revoke", project.do("token list")[0]["id"])
    with project.running("serve (to its first line)", "--port 0"):
        pass


@scene("3 write tools, each with a probe", uses_store=False)
def probes(project: Project, scale: int) -> None:
    functions = (f"def send_{number}(text: str):\n    return text\n" for number in range(3 * scale))
    project.write("many.py", "\n".join(functions))
    project.time("init --from", "many")
    project.do("release create --reason x")
    (project.folder / "probes.yaml").unlink()
    project.time("probe --record")
    project.time("probe")


@scene("Shipping 20 tools and 200 files, with 100 eval cases")
def shipping(project: Project, scale: int) -> None:
    cases = [{"name": f"case {number}", "status": "passed"} for number in range(100 * scale)]
    project.write("../report.json", {"suite": "smoke", "cases": cases})
    ship = f"{_WAIVE} --report out.json -- cp {project.folder.parent}/report.json out.json"
    _large_agent(project, scale, "first")
    project.time("ship (the first release)", ship)
    project.time("ship (nothing changed)", ship)
    _large_agent(project, scale, "second")
    project.time("ship (every file changed)", f"--markdown ../comment.md {ship}")
    project.time("ready")
    project.time("release label", "r2 image=agent:2")
    project.time("release export", "r2 ../r2.release")
    project.url = project.new_url()
    project.time("release import", "../r2.release")


@scene("30 write tools, each with a probe", uses_store=False)
def recording(project: Project, scale: int) -> None:
    project.describe(tools={f"send_{number}": tool() for number in range(30 * scale)})
    project.do("release create --reason x")
    project.time("probe --record")


@scene("An MCP server of 20 tools")
def mcp(project: Project, scale: int) -> None:
    project.write("server.py", _MCP_SERVER)
    server = f"-- python server.py {20 * scale}"
    project.time("init --ship --mcp", server)
    project.time("mcp --list", server)
    project.time("mcp (no requests)", server)


@scene("1,000 eval cases; schemas of 50 properties")
def evals(project: Project, scale: int) -> None:
    for seed in (1, 2):
        project.create(sampling={"seed": seed})
    cases = "".join(f"<testcase classname='suite' name='case {number}'/>" for number in range(1000 * scale))
    project.write("../report.xml", f"<testsuite name='large'>{cases}</testsuite>")
    project.time("eval import", "r1 ../report.xml --attest --suite large")
    project.time("eval run", f"r2 --suite large --report out.xml -- cp {project.folder.parent}/report.xml out.xml")
    project.time("eval compare", "r1 r2")
    project.time("eval withdraw", "r2 large --reason x")
    project.time("ledger erase --evals", "r1 --reason x")
    for name, longest in (("writer", 10), ("reader", 20)):
        properties = {f"p{number}": {"type": "string", "maxLength": longest} for number in range(50 * scale)}
        project.write(f"{name}.json", {"type": "object", "properties": properties})
    project.time("schema check", "writer.json reader.json")


@scene("6 changed components")
def mixes(project: Project, scale: int) -> None:
    names = [f"part_{number}" for number in range(6 * scale)]
    for version in ("good", "bad"):
        for name in names:
            project.write(f"{name}.md", f"A {version} prompt.")
        project.create(prompts={name: f"{name}.md" for name in names})
    project.time("matrix", "r1 r2")
    project.time("matrix --json", "r1 r2")
    project.time("bisect", "r1 r2 -- grep -q good part_4.md")


@scene("2,000 effects in 500 runs")
def ledger(project: Project, scale: int) -> None:
    project.ship(tools={"send": tool(key="{run.id}:{number}")})
    project.work("run", 500 * scale, "for call in range(4): await run.acall('send', {'number': call})")
    [effect] = _ids(project, "--limit 1")
    for title in ("status", "effects", "effects --json", "runs list", "runs list --json", "halt", "resume"):
        project.time(title)
    project.time("why", effect)
    project.time("free", f"{effect} --reason x")
    project.time("report", "r1")
    project.time("ledger verify")
    project.time("ledger export")
    project.time("backup", "../backup.db")
    project.time("ledger erase --tenant", "run --reason x")
    project.url = project.new_url()
    project.time("restore", "../backup.db")


@scene("2,500 effects in 1,000 runs of two releases")
def traffic(project: Project, scale: int) -> None:
    for seed, calls in ((1, 1), (2, 4)):
        project.ship(sampling={"seed": seed})
        body = f"for call in range({calls}): await run.acall('send', {{'number': number * 10 + call}})"
        project.work(f"run{seed}", 500 * scale, body)
    project.time("health (the first count)")
    project.time("health")
    project.time("health --last", "1h")
    project.time("accept", "r2 --reason x")
    project.time("runs list --id", "run1-17")
    project.time("runs list --text", "170")
    project.time("runs list --text (no match)", "nothing")
    project.time("runs list --tenant", "run1 --since 1h")
    project.time("effects --text (no match)", "nothing")
    project.time("runs show", "run2-17")
    project.time("runs score", "run2-17 1")
    project.time("policy suggest")
    budgets = [{"tool": "send", "calls": 3, "per": "run"}, {"tool": "*", "calls": 900, "per": "tenant", "window": 3600}]
    project.write("../budgets.json", {"budgets": budgets})
    project.time("policy set --dry-run", "../budgets.json")
    project.write("../retention.json", {"retention": {"runs": "1s"}})
    project.do("policy set ../retention.json")
    time.sleep(1)
    project.time("ledger prune --dry-run")
    project.time("ledger prune", "--archive ../archive.jsonl")


@scene("20 unknown effects for each command, and 20 approvals")
def unknowns(project: Project, scale: int) -> None:
    project.ship(tools={"lose": tool("lose", reconcile="tools:find"), "ask": tool(approval=True)})
    project.work("lost", 60 * scale, "await run.acall('lose', {'number': number})")
    project.work("asked", 20 * scale, "await run.acall('ask', {'number': number})")
    unknown, waiting = _ids(project, "--outcome UNKNOWN"), _ids(project, "--outcome AWAITING_APPROVAL")
    project.time("status")
    project.time("approve", waiting[0])
    project.time("withdraw", waiting[0])
    project.time("reject", waiting[1])
    project.time("resolve", f"{' '.join(unknown[::3])} --as FAILED --reason x")
    project.time("reconcile", " ".join(unknown[1::3]))
    project.time("watch --once")
    project.write("../policy.json", {"drain_timeout": 60})
    project.time("policy set", "../policy.json")


@scene("500 unfinished runs with saved state")
def states(project: Project, scale: int) -> None:
    schema = {"type": "object", "required": ["done"]}
    project.ship(contract={"state": {"writes": 1, "schema": schema, "reader": "tools:read"}})
    project.ship(contract={"state": {"writes": 2, "reads": [1, 2]}})
    project.work("run", 500 * scale, "await run.asave({'finished': ['a'] * (number % 9)}); raise InterruptedError")
    project.time("state snapshot")
    project.time("state list")
    project.time("state show", "run-0")
    project.time("state reset", "run-0 --reason x")
    project.time("state restore", "s1 --reason x")
    project.do("state restore s2 --reason x")
    project.time("state delete", "s2 --reason x")
    project.time("runs unblock", "run-0 --reason x")
    project.time("runs park", "--unreadable-by r1 --reason x")
    project.time("runs unpark", "--all")
    project.time("bridge add", "tools:down --from r2 --to r1")
    project.time("bridge list")
    project.time("rehearse", "r1")
    project.time("rollback", "--reason x")
    project.time("bridge remove", "b1")
    project.time("runs cancel", "--release r2")


@scene("100 effects to undo, and 100 for their owner")
def undoing(project: Project, scale: int) -> None:
    project.ship(tools={"launch": tool(compensate="tools:undo"), "mail": tool(owner="support")})
    project.work("run", 100 * scale, "for name in ('launch', 'mail'): await run.acall(name, {'number': number})")
    project.time("compensate", "--release r1")
    project.time("compensate --yes", "--release r1")
    project.time("items list")
    project.time("items close", "--release r1 --reason x")
