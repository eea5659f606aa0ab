"""Backs a whole store up, and restores it.

A backup is a SQLite store that is sealed as it is made, so it comes up halted however it is put in place.
"""

import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from backstay.control.stages import end_plans
from backstay.control.tokens import Token, record_token_event, token_of
from backstay.control.verification import verify_ledger
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput, Refused, StoreUnavailable
from backstay.core.record import Record
from backstay.core.values import decode
from backstay.engine.operations import Context
from backstay.engine.settlement import expire
from backstay.store import Store, agents, backups, events, intents, ledger, open_store, releases, runs, tokens
from backstay.store.transaction import Transaction

_CHECKSUM_EVENT = "backup_made"
_MOST_LISTED = 10


class Backup(Record, frozen=True):
    """A backup file that was just written."""

    path: str
    bytes: int
    taken_at: float
    agents: list[str]
    problems: list[str] = []
    """Damage that the store had already. A restore will refuse the backup for it."""


class RestoredAgent(Record, frozen=True):
    """Where an agent stands in a restored store."""

    agent: str
    remembers_until: float
    live: dict[str, str]
    """The releases that it would serve, with their stages."""
    policy: str
    unknown: int
    unfinished_runs: int


class RestoreReview(Record, frozen=True):
    """What still awaits the operator after a restore."""

    agents: list[RestoredAgent]
    suspended_tokens: list[Token]


def back_up(store: Store, path: Path, actor: str) -> Backup:
    """Copies a store to a sealed SQLite file. It takes no lock, and the file appears whole or not at all."""
    if os.path.lexists(path):
        raise InvalidInput(f"{path} exists, and a backup never replaces a file", hint="Give it a new name.")
    if not path.parent.is_dir():
        raise InvalidInput(f"there is no folder {path.parent}")
    if not backups.is_in_use(store):
        raise Refused(f"the store at {store.dialect.location} is empty", hint="Check the folder and BACKSTAY_URL.")
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder).absolute() / "backup.db"
        with closing(open_store(str(draft))) as copy:
            moment = backups.copy(store, copy, backups.tables_of(copy))
            problems = damage_in(copy)
            names = seal(copy, actor, moment)
            if names:
                sums = backups.checksums(copy)
                with copy.write(names[-1], actor) as tx:
                    events.record(tx, _CHECKSUM_EVENT, checksums=sums)
            # Closing would also move the log into the file, but says nothing if the disk is too full for that.
            copy.dialect.scrub()
        draft.rename(path)
    return Backup(str(path), path.stat().st_size, moment, names, problems)


def restore(store: Store, path: Path, actor: str, *, accept_damage: bool = False) -> None:
    """Copies a backup into a store that was never used. The backup is only read, and may be of an earlier format."""
    if backups.is_in_use(store):
        raise Refused(
            f"the store at {store.dialect.location} is in use, and a restore never replaces one",
            hint="Save what it knows with `backstay ledger export`. Then stop the workers, and move its folder aside\n"
            "or set BACKSTAY_URL to an empty database.",
        )
    with tempfile.TemporaryDirectory(prefix="backstay-restore-") as folder:
        draft = Path(folder) / "backup.db"
        shutil.copyfile(path, draft)
        if (log := Path(f"{path}-wal")).exists():
            shutil.copyfile(log, f"{draft}-wal")
        try:
            with closing(open_store(str(draft))) as copy:
                if not accept_damage and (problems := _changed_tables(copy) + damage_in(copy)):
                    raise InvalidInput(
                        "\n".join([f"{path} is damaged, so nothing was restored:", *problems[:_MOST_LISTED]]),
                        hint="Use another backup. If there is none, --accept-damage restores this one as it is.",
                        details={"problems": problems},
                    )
                if not seal(copy, actor):
                    raise InvalidInput(f"{path} is no backup: it holds no agent", hint="`backstay backup` makes one.")
                backups.copy(copy, store, backups.tables_of(copy))
        except (UnicodeDecodeError, msgspec.DecodeError) as error:
            raise InvalidInput(f"{path} is damaged, so nothing was restored: {error}") from None
        except StoreUnavailable as error:
            if str(draft) not in error.message:
                raise
            cause = error.message.replace(f"the store at {draft}", "it")
            raise InvalidInput(f"{path} can't be restored: {cause}", hint=error.hint) from None


def damage_in(store: Store) -> list[str]:
    """Returns what `ledger verify` finds, for every agent."""
    try:
        with store.read("") as tx:
            contexts = [Context(store, name, "") for name in ledger.agents_named(tx)]
        return [f"{each.agent}: {problem}" for each in contexts for problem in verify_ledger.function(each).problems]
    except (TypeError, ValueError, AttributeError, msgspec.DecodeError) as error:
        # In a damaged SQLite file any column may hold a value of any type.
        return [f"a row can't be read: {error}"]


def _changed_tables(backup: Store) -> list[str]:
    """Returns a problem for each table that no longer has its checksum.

    A backup's last event has its checksums, unless 0.2.0 made it or it has been in use since.
    """
    kind, facts = backups.last_event(backup) or ("", "")
    if kind != _CHECKSUM_EVENT:
        return []
    recorded = decode(facts).get("checksums", {})
    changed = [table for table, found in backups.checksums(backup).items() if recorded.get(table, found) != found]
    return [f"its table {table} has changed since the backup was made" for table in changed]


def seal(store: Store, actor: str, moment: float | None = None) -> list[str]:
    """Halts every agent of a store that may lack what came after `moment`, or its last event. Returns the agents."""
    with store.write("", actor) as tx:
        names, moment = agents.names(tx), moment or backups.last_event_time(tx)
        # Any of them may have been revoked since, and an operator's could lift the halt.
        backups.suspend_tokens(tx)
    for name in names:
        with store.dialect.writing(name) as connection:
            tx = Transaction(connection, name, actor)
            _halt(tx, moment)
            backups.renumber_last_event(tx)
            connection.continue_ids("events")
            _end_what_was_under_way(tx)
    return names


def _halt(tx: Transaction, moment: float) -> None:
    epoch = backups.start_era(tx)
    if (earlier := backups.remembers_until(tx)) is None:
        backups.begin_restore(tx, moment)
        when = datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M:%SZ")
        before = f", and was halted before that: {reason}" if (reason := agents.get(tx).halted) else ""
        agents.update(tx, halted=f"its store was restored to {when}{before}")
    # A plan in a framework's checkpoint may have been carried out since, so every plan goes stale.
    agents.update(tx, policy_epoch=epoch)
    events.record(tx, "store_sealed", remembers_until=earlier or moment, epoch=epoch)


def _end_what_was_under_way(tx: Transaction) -> None:
    under_way = intents.open_ones(tx)
    end_plans(tx, under_way, Outcome.STALE, "the store was restored, and it may have been sent or rejected since")
    for intent in under_way:
        if intent.outcome == Outcome.SENDING:
            expire(tx, intent, "the store was restored to a moment before its answer")
    runs.displace(tx, backups.held_runs(tx))


def trust_tokens(store: Store, ids: Sequence[str], actor: str) -> None:
    """Makes tokens work again that a restore had suspended."""
    suspended = {token.id: token for token in review_restore(store).suspended_tokens}
    if unknown := [token for token in ids if token not in suspended]:
        raise InvalidInput(f"no token {unknown[0]} is suspended", hint="`backstay restore` lists those that are.")
    for token in ids:
        record_token_event(Context(store, "", actor), suspended[token], "token_trusted")
        with store.write("", actor) as tx:
            backups.end_suspension(tx, token, trusted=True)


def review_restore(store: Store) -> RestoreReview:
    """Returns the agents and tokens that still await the operator after a restore."""
    with store.read("") as tx:
        names, suspended = agents.names(tx), backups.suspended_tokens(tx)
        waiting = [token_of(row, tx.now) for row in tokens.every(tx) if row.id in suspended]
    restored = []
    for name in names:
        with store.read(name) as tx:
            if (moment := backups.remembers_until(tx)) is not None:
                live = {row.id: row.stage.value for row in releases.live(tx)}
                unknown = intents.count_open(tx).get(Outcome.UNKNOWN, 0)
                unfinished = sum(sum(counts.values()) for counts in runs.count_unfinished(tx).values())
                restored.append(RestoredAgent(name, moment, live, agents.get(tx).policy, unknown, unfinished))
    return RestoreReview(restored, waiting)
