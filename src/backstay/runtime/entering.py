"""Enters a run, and lets turns and reads go on while the store is down.

A turn that begins offline knows nothing of its run. So it sends no write until it has *joined*: it enters the run as
any turn does, and takes the run's earlier effects from the store's answer.
"""

import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from backstay.core.calls import Call, Cleared, Outcome, PlannedAt, RefusalCode, Result
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.fence import NO_HISTORY, Admit, Refuse, decide
from backstay.core.offline import (
    OFFLINE_TURN,
    ClearedOffline,
    OfflineRead,
    OfflineTurn,
    cannot_join,
    code_of_refusal,
    overtaken,
)
from backstay.core.runs import BeganOffline, Entered, RunEntry, RunExit, Unchecked
from backstay.core.stored import format_of
from backstay.core.values import to_text
from backstay.engine import runs
from backstay.engine.fencing import payload_of
from backstay.engine.operations import new_id, run_blocking
from backstay.engine.readers import rejection, unreadable
from backstay.engine.routing import record_refused_turn, refused_by
from backstay.engine.runs import check_names
from backstay.runtime.invoking import BLOCKING, Invoker
from backstay.runtime.outage import LATE_COMMIT_SECONDS
from backstay.runtime.worker import Worker


async def enter_run(io: Invoker, worker: Worker, entry: RunEntry) -> tuple[RunEntry, Entered]:
    """Returns the request that entered the run, and its answer. The worker loads the release if it has to."""
    try:
        return await _enter_run(io, worker, entry)
    except Refused as refusal:
        if found := refused_by(refusal):
            release, cause = found
            with suppress(BackstayError):
                await io.blocking(worker.store.call, record_refused_turn, entry.run, worker.id, release, cause)
        raise


async def _enter_run(io: Invoker, worker: Worker, entry: RunEntry) -> tuple[RunEntry, Entered]:
    if worker.cannot_serve:
        entry = replace(entry, cannot_serve=worker.cannot_serve)
    if worker.outbox:
        await io.blocking(worker.outbox.flush)
    while True:
        if worker.store.error:
            await worker.store.check(io)
        asked_at = time.monotonic()
        try:
            entered = await worker.store.perform(io, runs.enter, entry, _as_repeat)
        except StoreUnavailable:
            # The request may yet be carried out, and would leave the run with a holder who never leaves it.
            worker.outbox.put(runs.leave, RunExit(entry.run, entry.holder, True, False), LATE_COMMIT_SECONDS)
            raise
        if isinstance(entered, Entered):
            break
        # The store names a release that the worker has failed to load only if there is no other.
        has_no_choice = entered.release in entry.cannot_serve
        problems = await io.blocking(worker.check if has_no_choice else worker.load, entered.release)
        if entered.records and not problems:
            entry = replace(entry, read=await io.blocking(_accept_records, worker, entered))
        entry = replace(entry, holder=new_id(), serves=worker.serves, cannot_serve=worker.cannot_serve)
    worker.last_known.confirm(entered.epoch, asked_at)
    if worker.is_behind(entered.epoch):
        await io.blocking(worker.catch_up)
        # After a restore of the store, the id may name another release than the one that was loaded.
        await io.blocking(worker.check, entered.release)
    return entry, entered


def _as_repeat(entry: RunEntry) -> RunEntry:
    return replace(entry, is_repeat=True)


def _accept_records(worker: Worker, unchecked: Unchecked) -> tuple[str, ...]:
    """Runs the release's readers on records that another release wrote. Returns their stamps, or raises `Refused`."""
    spec = worker.served(unchecked.release).release.spec
    for record in unchecked.records:
        reader = worker.attester.loader.contract_function(spec, format_of(spec, record.kind).reader or "")
        if problem := rejection(reader, record.body, unchecked.release):
            raise unreadable(record, unchecked.release, problem)
    return tuple(record.stamp for record in unchecked.records)


class OfflineEntry:
    """The entry of a turn that has yet to join its run."""

    def __init__(self, worker: Worker, entry: RunEntry, outage: StoreUnavailable) -> None:
        """Begins under the release that the worker would have been given, or raises the outage if it can't."""
        check_names(entry.run, entry.tenant)
        snapshot = worker.offline_snapshot(outage)
        release = (
            snapshot.route(entry.run, entry.tenant, entry.place, worker.cannot_serve).id if snapshot.active else None
        )
        if release is None or release not in worker.serves:
            raise outage
        self._began = BeganOffline(PlannedAt(release, snapshot.epoch), worker.last_known.store_time())
        self.entered = Entered(release, snapshot.epoch, entry.tenant, OFFLINE_TURN, int(self._began.at * 1000))
        """What the session goes by until it joins."""
        self.after_joining: Callable[[Invoker], Awaitable[Any]] | None = None
        """What an integration would have done after entering. No write is sent before it has succeeded."""
        self.blocked = 0
        self._worker = worker
        self._entry = entry
        self._lock = threading.Lock()
        self._has_joined = self._has_ended = False
        self._refusal: Refused | None = None
        worker.offline_turns[entry.run] = self

    def overtake(self) -> None:
        """Notes that a later turn of the run has begun in this process, and would have displaced this one."""
        self._refusal = overtaken(self._entry.run)

    def join(self, start_session: Callable[[RunEntry, Entered], None]) -> None:
        """Enters the run, once, and passes on the answer. Raises `Refused` or `StoreUnavailable` if it can't."""
        with self._lock:
            if not self._has_joined:
                if refusal := self._refusal:
                    raise type(refusal)(refusal.message, hint=refusal.hint, details=refusal.details)
                # A new token each time: an earlier request may yet arrive, after later holders have come and gone.
                entry = replace(self._entry, holder=new_id(), serves=self._worker.serves, began_offline=self._began)
                try:
                    start_session(*run_blocking(enter_run(BLOCKING, self._worker, entry)))
                except Refused as refused:
                    if not isinstance(refused, StoreUnavailable):
                        self._refusal = refused
                    raise
                self._has_joined = True
            if after_joining := self.after_joining:
                run_blocking(_awaited(after_joining(BLOCKING)))
                self.after_joining = None

    def end(self, *, raised: bool, failed: bool) -> bool:
        """Has the turn recorded later. Returns False if it has joined meanwhile, and must leave its run."""
        with self._lock:
            if self._has_joined or self._has_ended:
                return self._has_ended
            self._has_ended = True
            entry, planned_at, went_on = self._entry, self._began.planned_at, not (self.blocked or self._refusal)
            # Whoever made a call that was blocked must be able to try the run again, and the release isn't to blame.
            how_it_ended = (went_on and not raised, went_on and failed, self.blocked)
            turn = OfflineTurn(
                entry.run, entry.tenant, planned_at.release, planned_at.epoch, self._began.at, *how_it_ended
            )
            self._refusal = cannot_join(RefusalCode.DISPLACED, f"run {entry.run} was left")
        self._worker.record_later(turn)
        return True


async def _awaited(awaitable: Awaitable[Any]) -> None:
    await awaitable


def answer_without_store(worker: Worker, call: Call, obstacle: BackstayError) -> Cleared | Result:
    """Decides a call that can't be put to the store. Only a read is cleared, and only if the store is down."""
    if not isinstance(obstacle, StoreUnavailable):
        return _refused(Refuse(code_of_refusal(obstacle), obstacle.message))
    if call.slot or call.plan_only or call.intent:
        return _blocked(obstacle)
    try:
        snapshot = worker.offline_snapshot(obstacle)
    except StoreUnavailable as outage:
        return _blocked(outage)
    verdict = decide(snapshot, call, NO_HISTORY)
    if isinstance(verdict, Refuse):
        return _refused(verdict)
    if not isinstance(verdict, Admit) or verdict.outcome != Outcome.SENDING:
        return _blocked(obstacle, "it needs approval, which has to wait: ")
    if verdict.rules.meters:
        return _blocked(obstacle, "it counts against a budget, and ")
    # A new id, since the store may yet clear a request that it didn't answer under the call's own token.
    read_id, at, policy = new_id(), worker.last_known.store_time(), snapshot.policy_id
    where = (call.run, call.tenant, call.release, snapshot.epoch, at)
    request = to_text(payload_of(call, verdict))
    record = OfflineRead(*where, read_id, call.tool, call.digest, policy, request, Outcome.SENDING, "")
    return ClearedOffline(read_id, "", policy, read_id, at, verdict.rules.retries, record=record)


def _blocked(outage: StoreUnavailable, preface: str = "") -> Result:
    return _refused(Refuse(RefusalCode.STORE_UNAVAILABLE, f"{preface}the ledger can't be written: {outage.message}"))


def _refused(refusal: Refuse) -> Result:
    return Result(refusal.outcome, None, reason=refusal.reason, code=refusal.code)
