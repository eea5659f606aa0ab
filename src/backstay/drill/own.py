"""Drilling a user's own tools, each with the call that its probe makes. Their files are read; their store is not."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from backstay.child_process.sandbox import require_containment
from backstay.core.calls import Outcome
from backstay.core.release import Bundle, Contract
from backstay.drill.findings import NotExercised
from backstay.drill.rig import DrilledCall, Harness
from backstay.evidence.contained.fake_api import Answer, fits
from backstay.evidence.probes import PROBES_NAME
from backstay.evidence.probes.file import Probe, ProbesFile, read_probes
from backstay.evidence.probes.workers import ProbeWorkers
from backstay.manifest.build import build_bundle
from backstay.store import open_store

_READING = ("GET ", "HEAD ", "OPTIONS ")


class UserTool(NamedTuple):
    subject: DrilledCall
    probe: Probe
    workers: ProbeWorkers


@contextmanager
def user_tools(manifest: Path) -> Iterator[dict[str, UserTool | NotExercised]]:
    """Yields each write tool, or why it can't be drilled."""
    bundle, path = build_bundle(manifest), manifest.with_name(PROBES_NAME)
    file = read_probes(path) if path.is_file() else ProbesFile()
    # Readers and outside checks would look at the user's real state when the drill rolls back.
    contract = Contract(migrations=bundle.spec.contract.migrations, code=bundle.spec.contract.code)
    bundle = replace(bundle, spec=replace(bundle.spec, contract=contract))
    writes = [name for name, tool in bundle.spec.tools.items() if tool.effect == "write"]
    if any(bundle.spec.tools[name].python for name in writes):
        require_containment()
    with closing(ProbeWorkers(bundle, file, manifest.parent, "backstay.drill.worker")) as workers:
        yield {name: _user_tool(bundle, name, workers) for name in writes}


def _user_tool(bundle: Bundle, name: str, workers: ProbeWorkers) -> UserTool | NotExercised:
    if bundle.spec.tools[name].python is None:
        return _left_out("it names no Python function, and the drill starts no MCP server")
    probes = [
        probe
        for probe in workers.file.probes.values()
        if probe.tool == name and all(call.ending == Outcome.SUCCEEDED for call in probe.expect.calls or ())
    ]
    if not probes:
        return _left_out("no probe makes a call of it that succeeds; `backstay probe --record` drafts one")
    for probe in probes:
        if requests := [expected.request for expected in probe.expect.requests or ()]:
            # A tool may log in or look something up first.
            effect = ([line for line in requests if not line.startswith(_READING)] or requests)[-1]
            repeats = sum(fits(effect, line) for line in requests)
            return UserTool(DrilledCall(bundle, name, probe.args, effect, repeats), probe, workers)
    return _left_out("its probe expects no HTTP request, so there is nothing for the fake to count or to lose")


def _left_out(why: str) -> NotExercised:
    return NotExercised("any of them", why)


@contextmanager
def user_harness(tool: UserTool, stopping: threading.Event) -> Iterator[Harness]:
    subject, probe, workers = tool
    answers = [Answer(request=""), *probe.answers]
    with (
        workers.open(probe, answers) as worker,
        closing(open_store(str(worker.scratch / "backstay.db"))) as store,
    ):
        yield Harness(subject, store, worker, worker.api, answers, worker.scratch, stopping)
