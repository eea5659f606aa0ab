"""Asks the store to make a worker the holder of a run."""

import time
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.runs import Entered, RunEntry, RunExit
from backstay.engine import runs
from backstay.engine.ids import new_id
from backstay.engine.routing import record_refused_turn, refused_by
from backstay.runtime.invoking import Invoker
from backstay.runtime.outbox import LATE_COMMIT_SECONDS
from backstay.runtime.reading import accept_records
from backstay.runtime.worker import Worker


async def enter_run(io: Invoker, worker: Worker, entry: RunEntry) -> tuple[RunEntry, Entered]:
    """Return the request that succeeded, and its answer. On the way the worker loads the release if it has to."""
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
            entered = await worker.perform_twice(io, runs.enter, entry, partial(replace, is_repeat=True))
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
            entry = replace(entry, read=await io.blocking(accept_records, worker, entered))
        entry = replace(entry, holder=new_id(), serves=worker.serves, cannot_serve=worker.cannot_serve)
    worker.last_known.confirm(entered.epoch, asked_at)
    if worker.is_behind(entered.epoch):
        await io.blocking(worker.catch_up)
        # After a restore of the store, the id may name another release than the one that was loaded.
        await io.blocking(worker.check, entered.release)
    return entry, entered
