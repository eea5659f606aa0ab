"""Turns that were refused, each against the release that should have taken it."""

from backstay.core.runs import TurnFailure
from backstay.store.transaction import Transaction


def add_refused_turn(
    tx: Transaction, release: str, run: str, cause: TurnFailure, came_from: str | None, epoch: int
) -> None:
    """Counts one more. A run that is refused again and again stays one row."""
    tx.execute(
        """INSERT INTO failed_turns (agent, release, run, cause, came_from, turns, epoch, at)
        VALUES (:agent, :release, :run, :cause, :came_from, 1, :epoch, {now})
        ON CONFLICT (agent, release, run, cause) DO UPDATE SET
            came_from = excluded.came_from, turns = failed_turns.turns + 1, epoch = excluded.epoch, at = excluded.at""",
        release=release,
        run=run,
        cause=cause,
        came_from=came_from,
        epoch=epoch,
    )


def count_refused_or_blamed(tx: Transaction, epoch: int, blamed: str) -> dict[str, int]:
    """Returns, by release, how many runs have had such a turn from this epoch on.

    `blamed` also answers for the runs that it left in a state that another release can't read.
    """
    sql = """SELECT CASE WHEN cause = 'state' AND came_from = :blamed THEN came_from ELSE release END,
            count(DISTINCT run)
        FROM failed_turns WHERE agent || '' = :agent AND epoch >= :epoch GROUP BY 1"""
    return dict(tx.rows(sql, epoch=epoch, blamed=blamed))


def count_refused(tx: Transaction, epoch: int) -> dict[str, int]:
    """Returns, by release, how many runs have had a turn refused from this epoch on."""
    sql = """SELECT release, count(DISTINCT run) FROM failed_turns
        WHERE agent || '' = :agent AND epoch >= :epoch GROUP BY 1 ORDER BY 1"""
    return dict(tx.rows(sql, epoch=epoch))


def count_refused_turns(tx: Transaction, since: float) -> dict[str, int]:
    """Returns, by release, the refused turns of the runs that have had one since then."""
    sql = (
        "SELECT release, CAST(sum(turns) AS BIGINT) FROM failed_turns WHERE agent = :agent AND at >= :since GROUP BY 1"
    )
    return dict(tx.rows(sql, since=since))


def count_unserved(tx: Transaction, epoch: int, release: str) -> int:
    """Returns how many runs the release has refused from this epoch on by a fault of its own, and not of a deploy."""
    sql = """SELECT count(DISTINCT run) FROM failed_turns WHERE agent = :agent AND release = :release
        AND epoch >= :epoch AND cause IN ('load', 'state')"""
    return int(tx.value(sql, epoch=epoch, release=release))
