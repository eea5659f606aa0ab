"""What `benchmarks.commands` times. A scene makes its data with real commands and workers, `scale` times as much."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.command_desk import Desk, tool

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
    play: Callable[[Desk, int], None]
    grows: bool
    uses_store: bool


SCENES: dict[str, Scene] = {}


def scene(title: str, *, grows: bool = True, uses_store: bool = True) -> Callable:
    def add(play: Callable[[Desk, int], None]) -> None:
        SCENES[play.__name__] = Scene(title, play, grows, uses_store)

    return add


def _ids(desk: Desk, filters: str) -> list[str]:
    return [effect["id"] for effect in desk.do(f"effects {filters}")]


def _large_agent(desk: Desk, scale: int, version: str) -> None:
    for number in range(20 * scale):
        desk.write(f"tool_{number}.py", f"def send(text: str, count: int = {number}):\n    return text\n")
    for number in range(200 * scale):
        desk.write(f"skills/{number}.md", f"Skill {number}.\n" * 200 + version)
    desk.write("wait.py", "import os, time\nprint(os.getcwd(), flush=True)\ntime.sleep(600)\n")
    tools = {f"tool_{number}": {"python": f"tool_{number}:send"} for number in range(20 * scale)}
    desk.describe(tools=tools, files=["skills/**", "wait.py"], sampling={"version": version})


@scene("No size", grows=False, uses_store=False)
def start(desk: Desk, scale: int) -> None:
    desk.time("--version")
    desk.time("--help")
    desk.time("completion", "bash")
    desk.time("init --ship")
    desk.time("demo")


@scene("No size, on each store", grows=False)
def drill(desk: Desk, scale: int) -> None:
    desk.time("drill", f"--postgres {desk.url}" if desk.url.startswith("postgresql:") else "")


@scene("20 tools and 200 files")
def files(desk: Desk, scale: int) -> None:
    _large_agent(desk, scale, "first")
    desk.time("release create", "--reason x")
    desk.pass_eval("r1")
    desk.time("validate", "r1")
    desk.do(f"promote r1 {_WAIVE}")
    _large_agent(desk, scale, "second")
    desk.do("release create --reason x")
    desk.time("eval run", "r2 -- true")
    desk.time("promote", f"r2 {_WAIVE}")
    desk.time("release show", "r2")
    desk.time("release diff", "r1 r2")
    desk.time("release checkout", "r1 ../old")
    desk.time("release compose", "r2 --take sampling=r1")
    desk.time("rehearse", "r1")
    desk.time("status")
    desk.time("rollback", "--reason x")
    with desk.running("exec (to the process's start)", "-- python wait.py") as checkout:
        Path(checkout, "skills/0.md").write_text("Edited.")
        desk.time("drift capture", "--reason x")
        desk.time("drift restore")


@scene("20 releases of 20 tools; 5 policies and tokens")
def history(desk: Desk, scale: int) -> None:
    tools = {f"send_{number}": tool() for number in range(20)}
    desk.ship(tools=tools)
    desk.ship(tools=tools, sampling={"seed": 0})
    # Policies come first, since setting one looks at every release.
    for number in range(5 * scale):
        desk.write("../policy.json", {"drain_timeout": 1000 + number})
        desk.do("policy set ../policy.json")
        desk.do("token create --role agent")
    for number in range(1, 20 * scale - 1):
        desk.create(tools=tools, sampling={"seed": number})
    desk.describe(tools=tools, sampling={"seed": -1})
    desk.time("release create", "--reason x")
    desk.time("release list")
    desk.time("promote --to canary", f"r3 --percent 10 {_WAIVE}")
    desk.time("status")
    desk.time("retire", "r3")
    desk.time("rollback", "--reason x")
    desk.time("policy set", "p1")
    desk.time("policy show")
    desk.time("token create", "--role agent")
    desk.time("token list")
    desk.time("token revoke", desk.do("token list")[0]["id"])
    with desk.running("serve (to its first line)", "--port 0"):
        pass


@scene("3 write tools, each with a probe", uses_store=False)
def probes(desk: Desk, scale: int) -> None:
    functions = (f"def send_{number}(text: str):\n    return text\n" for number in range(3 * scale))
    desk.write("many.py", "\n".join(functions))
    desk.time("init --from", "many")
    desk.do("release create --reason x")
    (desk.folder / "probes.yaml").unlink()
    desk.time("probe --record")
    desk.time("probe")


@scene("An MCP server of 20 tools")
def mcp(desk: Desk, scale: int) -> None:
    desk.write("server.py", _MCP_SERVER)
    server = f"-- python server.py {20 * scale}"
    desk.time("init --ship --mcp", server)
    desk.time("mcp --list", server)
    desk.time("mcp (no requests)", server)


@scene("1,000 eval cases; schemas of 50 properties")
def evals(desk: Desk, scale: int) -> None:
    for seed in (1, 2):
        desk.create(sampling={"seed": seed})
    cases = "".join(f"<testcase classname='suite' name='case {number}'/>" for number in range(1000 * scale))
    desk.write("../report.xml", f"<testsuite name='large'>{cases}</testsuite>")
    desk.time("eval import", "r1 ../report.xml --attest --suite large")
    desk.time("eval run", f"r2 --suite large --report out.xml -- cp {desk.folder.parent}/report.xml out.xml")
    desk.time("eval compare", "r1 r2")
    desk.time("eval withdraw", "r2 large --reason x")
    desk.time("ledger erase --evals", "r1 --reason x")
    for name, longest in (("writer", 10), ("reader", 20)):
        properties = {f"p{number}": {"type": "string", "maxLength": longest} for number in range(50 * scale)}
        desk.write(f"{name}.json", {"type": "object", "properties": properties})
    desk.time("schema check", "writer.json reader.json")


@scene("6 changed components")
def mixes(desk: Desk, scale: int) -> None:
    names = [f"part_{number}" for number in range(6 * scale)]
    for version in ("good", "bad"):
        for name in names:
            desk.write(f"{name}.md", f"A {version} prompt.")
        desk.create(prompts={name: f"{name}.md" for name in names})
    desk.time("matrix", "r1 r2")
    desk.time("matrix --json", "r1 r2")
    desk.time("bisect", "r1 r2 -- grep -q good part_4.md")


@scene("2,000 effects in 500 runs")
def ledger(desk: Desk, scale: int) -> None:
    desk.ship(tools={"send": tool(key="{run.id}:{number}")})
    desk.work("run", 500 * scale, "for call in range(4): await run.acall('send', {'number': call})")
    [effect] = _ids(desk, "--limit 1")
    for title in ("status", "effects", "effects --json", "runs list", "runs list --json", "halt", "resume"):
        desk.time(title)
    desk.time("why", effect)
    desk.time("free", f"{effect} --reason x")
    desk.time("report", "r1")
    desk.time("ledger verify")
    desk.time("ledger export")
    desk.time("backup", "../backup.db")
    desk.time("ledger erase --tenant", "run --reason x")
    desk.url = desk.new_url()
    desk.time("restore", "../backup.db")


@scene("20 unknown effects for each command, and 20 approvals")
def unknowns(desk: Desk, scale: int) -> None:
    desk.ship(tools={"lose": tool("lose", reconcile="tools:find"), "ask": tool(approval=True)})
    desk.work("lost", 60 * scale, "await run.acall('lose', {'number': number})")
    desk.work("asked", 20 * scale, "await run.acall('ask', {'number': number})")
    unknown, waiting = _ids(desk, "--outcome UNKNOWN"), _ids(desk, "--outcome AWAITING_APPROVAL")
    desk.time("status")
    desk.time("approve", waiting[0])
    desk.time("reject", waiting[1])
    desk.time("resolve", f"{' '.join(unknown[::3])} --as FAILED --reason x")
    desk.time("reconcile", " ".join(unknown[1::3]))
    desk.time("watch --once")
    desk.write("../policy.json", {"drain_timeout": 60})
    desk.time("policy set", "../policy.json")


@scene("500 unfinished runs with saved state")
def states(desk: Desk, scale: int) -> None:
    schema = {"type": "object", "required": ["done"]}
    desk.ship(contract={"state": {"writes": 1, "schema": schema, "reader": "tools:read"}})
    desk.ship(contract={"state": {"writes": 2, "reads": [1, 2]}})
    desk.work("run", 500 * scale, "await run.asave({'finished': ['a'] * (number % 9)}); raise InterruptedError")
    desk.time("state snapshot")
    desk.time("state list")
    desk.time("state show", "run-0")
    desk.time("state reset", "run-0 --reason x")
    desk.time("state restore", "s1 --reason x")
    desk.do("state restore s2 --reason x")
    desk.time("state delete", "s2 --reason x")
    desk.time("runs unblock", "run-0 --reason x")
    desk.time("runs park", "--unreadable-by r1 --reason x")
    desk.time("runs unpark", "--all")
    desk.time("bridge add", "tools:down --from r2 --to r1")
    desk.time("bridge list")
    desk.time("rehearse", "r1")
    desk.time("rollback", "--reason x")
    desk.time("bridge remove", "b1")
    desk.time("runs cancel", "--release r2")


@scene("100 effects to undo, and 100 for their owner")
def undoing(desk: Desk, scale: int) -> None:
    desk.ship(tools={"launch": tool(compensate="tools:undo"), "mail": tool(owner="support")})
    desk.work("run", 100 * scale, "for name in ('launch', 'mail'): await run.acall(name, {'number': number})")
    desk.time("compensate", "--release r1")
    desk.time("compensate --yes", "--release r1")
    desk.time("items list")
    desk.time("items close", "--release r1 --reason x")
