"""Adds and removes bridges, which convert one release's state, queued work or tool arguments for another."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from backstay.control.state_compat.rehearsal import Rehearser, find_bridge, plan_pages, record_pages, recorded_calls
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.release import Spec
from backstay.core.stored import NOUNS, Bridge, RecordToRead, bridge_digest, format_of
from backstay.core.values import note
from backstay.core.wording import plural
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_release
from backstay.store import events, rehearsals, releases, snapshots

_EXAMPLES = 3


class BridgeTrial(Record, frozen=True):
    """How a bridge did on the real records."""

    converted: int
    declined: int


class AddedBridge(Record, frozen=True):
    """A bridge that was just put into use."""

    bridge: Bridge
    trial: BridgeTrial
    replaces: str | None


def add_bridge(
    backend: Backend,
    manifest: Path,
    function: str,
    source: str,
    target: str,
    kind: Literal["state", "queue", "tool"] = "state",
    tool: str | None = None,
    reason: str = "",
) -> AddedBridge:
    """Tries the function on every real record that it is for, on the caller's side, and keeps it only if it passes."""
    writer, reader = backend.call(get_release, source), backend.call(get_release, target)
    if writer.id == reader.id:
        raise InvalidInput(f"a bridge joins two releases, and both of these are {writer.id}")
    for release in (writer, reader) if kind == "tool" else ():
        if tool not in release.spec.tools:
            raise InvalidInput(f"{release.id} has no tool {tool}", hint=f"It has: {', '.join(release.spec.tools)}.")
    files = _files_of(manifest, function, reader.spec)
    version = 0 if kind == "tool" else format_of(writer.spec, kind).writes
    bridge = Bridge("", bridge_digest(function, files), function, kind, tool, writer.id, version, reader.id)
    added = backend.call(record_bridge, bridge, files, _try_out(backend, bridge, files), reason)
    with Rehearser(backend, reader.id) as rehearser:
        rehearser.read_records()
    return added


def _try_out(backend: Backend, bridge: Bridge, files: dict[str, bytes]) -> BridgeTrial:
    """Refuses a bridge that fails on any record, or converts none."""
    verdicts: Counter[str] = Counter()
    failures: list[str] = []
    with Rehearser(backend, bridge.target) as rehearser:
        rehearser.process.install(bridge, files)
        for records in _real_records(backend, bridge):
            for reading in rehearser.process.read(records, [bridge]):
                if reading.bridge is not None:
                    verdicts[reading.verdict] += 1
                    if reading.verdict == "rejected" and len(failures) < _EXAMPLES:
                        failures.append(f"the {NOUNS.get(reading.kind, 'call')} of run {reading.run}: {reading.detail}")
    if failures:
        headline = f"{bridge.function} failed on {verdicts['rejected']:,} of {plural(verdicts.total(), 'record')}"
        hint = "It was not added. Mend it, or make it return None for a record that it can't convert."
        raise Refused("\n".join([headline, *failures]), hint=hint)
    if not verdicts["converted"]:
        none_needs_it = f"{bridge.target} reads every such record as it stands, or none exists"
        why = "it declined every record" if verdicts else none_needs_it
        message = f"{bridge.function} converted no real record, so nothing shows that it works: {why}"
        raise Refused(message, hint="It was not added.")
    return BridgeTrial(verdicts["converted"], verdicts["declined"])


def _real_records(backend: Backend, bridge: Bridge) -> Iterator[list[RecordToRead]]:
    """Yields pages of the records that a bridge is for. For a tool, those are its unsent plans and then its calls."""
    if bridge.kind != "tool":
        yield from record_pages(backend, bridge.target, bridge.kind, has_bridge=True)
        return
    plan_ids = set()
    for records in plan_pages(backend, bridge):
        plan_ids |= {pending.record.kind for pending in records}
        yield records
    calls = backend.call(recorded_calls, bridge.source).get(bridge.tool or "", [])
    if sent := [pending for pending in calls if pending.record.kind not in plan_ids]:
        yield sent


def _files_of(manifest: Path, function: str, spec: Spec) -> dict[str, bytes]:
    from backstay.manifest.checks import check_reference
    from backstay.manifest.folder import Folder
    from backstay.manifest.imports import LocalModules
    from backstay.manifest.secrets import SecretGuard

    check_reference(function)
    folder = Folder(manifest, SecretGuard(spec.credential_names()))
    modules, module = LocalModules(folder), function.partition(":")[0]
    if modules.path_of(module) is None:
        raise InvalidInput(f"there is no module {module} in {folder.root}", hint="Put the bridge beside the manifest.")
    return {path: folder.blobs[digest] for path, digest in modules.code_of(module).items()}


@operation(Role.OPERATOR)
def record_bridge(
    context: Context, bridge: Bridge, files: dict[str, bytes], trial: BridgeTrial, reason: str = ""
) -> AddedBridge:
    """Put a bridge that has passed into use, in place of any other for the same records and target."""
    if bridge.digest != bridge_digest(bridge.function, files) or trial.converted < 1:
        raise InvalidInput("a bridge comes with its own files, and must have converted a real record")
    with context.write() as tx:
        source, target = (context.catalog.release(tx, name) for name in (bridge.source, bridge.target))
        bridge = replace(bridge, source=source.id, target=target.id)
        old = next(
            (other for other in rehearsals.bridges_in_use(tx, target.id) if _scope(other) == _scope(bridge)), None
        )
        if old:
            rehearsals.withdraw_bridge(tx, old.id)
        keeps = None
        if bridge.kind == "state":
            keeps = snapshots.take(tx, "bridge", f"states as they were before {bridge.function} took them", ()).id
        bridge = rehearsals.insert_bridge(tx, replace(bridge, keeps=keeps), files)
        releases.add_evidence(tx, bridge.digest, "bridge", target.digest, msgspec.structs.asdict(trial))
        events.record(
            tx, "bridge_added", **msgspec.structs.asdict(bridge), replaces=old and old.id, reason=note(reason)
        )
        return AddedBridge(bridge, trial, old.id if old else None)


def _scope(bridge: Bridge) -> tuple[str, str | None, int]:
    return bridge.kind, bridge.tool and f"{bridge.source} {bridge.tool}", bridge.version


@operation(Role.VIEWER)
def list_bridges(context: Context) -> list[Bridge]:
    """Those in use, oldest first."""
    with context.read() as tx:
        return rehearsals.bridges_in_use(tx)


@operation(Role.OPERATOR)
def remove_bridge(context: Context, bridge: str, reason: str = "") -> Bridge:
    """Stop using a bridge. A state that a run has already taken up stays converted."""
    with context.write() as tx:
        found = find_bridge(tx, bridge)
        rehearsals.withdraw_bridge(tx, found.id)
        events.record(tx, "bridge_removed", id=found.id, digest=found.digest, reason=note(reason))
        return found
