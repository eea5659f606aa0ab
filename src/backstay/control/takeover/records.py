"""Copies of saved state, queued work and recorded calls, a page at a time, for code on the operator's side."""

from collections.abc import Callable, Iterator

from backstay.control.takeover.survey import writers_to_check
from backstay.core.record import Record
from backstay.core.stored import Bridge, Declared, Kind, Pending, Stored, format_of, stamp_of
from backstay.core.values import MIB, storable, to_text
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.store import events, rehearsals
from backstay.store.transaction import Transaction

_PAGE_RECORDS = 4000
_PAGE_BYTES = 4 * MIB
_LATEST_CALLS = 1000


class RecordPage(Record, frozen=True):
    records: list[Pending]
    after: str | None
    """Pass it back for the next page, if there is one."""


@operation(Role.CI)
def records_page(context: Context, release: str, kind: Kind, after: str, since: float, has_bridge: bool) -> RecordPage:
    """Copies of the records that other releases wrote, by run id: all, or those of runs touched since a time.

    Only a bridge needs to know which of them the schema rejects.
    """
    with context.read() as tx:
        target = context.catalog.release(tx, release)
        declared = Declared(target.id, format_of(target.spec, kind))
        needs_body = writers_to_check(tx, context.catalog, declared, kind)
        after = storable(after)
        among = {run for run in rehearsals.touched_since(tx, since) if run > after} if since else None
        records: list[Pending] = []
        size = 0
        for row in rehearsals.walk(tx, kind, target.id, bodies=True, after=after, runs=among):
            run, _, _, writer, version, revision, at, body, earlier, *_ = row
            if writer not in needs_body:
                continue
            body = body or rehearsals.body(tx, kind, run)
            record = Stored(kind, run, writer, version, stamp_of(writer, revision, at), body)
            problem = declared.problem(version, body if has_bridge and needs_body[writer] else None)
            records.append(Pending(record, problem, earlier is not None))
            if (size := size + len(body)) > _PAGE_BYTES or len(records) == _PAGE_RECORDS:
                return RecordPage(records, run)
        return RecordPage(records, None)


@operation(Role.CI)
def plans_page(context: Context, release: str, tool: str, after: str = "") -> RecordPage:
    """The arguments of a release's plans that were never sent, in runs that are unfinished."""
    with context.read() as tx:
        source = context.catalog.release(tx, release).id
        plans = {plan: run for plan, run, _ in rehearsals.unsent_plans(tx, source, storable(tool)) if plan > after}
        return _call_records(tx, source, plans)


@operation(Role.CI)
def recorded_calls(context: Context, release: str) -> dict[str, list[Pending]]:
    """By tool, the arguments of a release's latest calls."""
    with context.read() as tx:
        source = context.catalog.release(tx, release).id
        latest = rehearsals.latest_calls(tx, source, _LATEST_CALLS)
        tool_of = {intent_id: tool for intent_id, _, tool in latest}
        calls: dict[str, list[Pending]] = {}
        for pending in _call_records(tx, source, {intent_id: run for intent_id, run, _ in latest}).records:
            calls.setdefault(tool_of[pending.record.kind], []).append(pending)
        return calls


def _call_records(tx: Transaction, release: str, run_of: dict[str, str]) -> RecordPage:
    """One page of these intents' arguments. Those that were erased or redacted are left out."""
    records, size = [], 0
    for intent_id, run in run_of.items():
        given = events.of_subjects(tx, [intent_id])[intent_id][0].payload or {}
        if given.get("args") is not None and not given.get("redacted"):
            body = to_text((given.get("defaults") or {}) | given["args"])
            records.append(Pending(Stored(intent_id, run, release, 0, intent_id, body), "another release planned it"))
            if (size := size + len(body)) > _PAGE_BYTES or len(records) == _PAGE_RECORDS:
                return RecordPage(records, intent_id)
    return RecordPage(records, None)


def record_pages(
    backend: Backend, release: str, kind: Kind, since: float = 0, *, has_bridge: bool
) -> Iterator[list[Pending]]:
    return _one_ahead(lambda after: backend.call(records_page, release, kind, after, since, has_bridge))


def plan_pages(backend: Backend, bridge: Bridge) -> Iterator[list[Pending]]:
    """For a bridge of a tool's arguments."""
    return _one_ahead(lambda after: backend.call(plans_page, bridge.source, bridge.tool or "", after))


def _one_ahead(fetch: Callable[[str], RecordPage]) -> Iterator[list[Pending]]:
    """The next page is fetched while the caller works on this one."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        page: RecordPage | None = fetch("")
        while page:
            coming = pool.submit(fetch, page.after) if page.after else None
            if page.records:
                yield page.records
            page = coming.result() if coming else None
