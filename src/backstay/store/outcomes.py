"""How runs have ended, added up for a canary's verdict."""

from backstay.core.sequential import Observed
from backstay.store.transaction import Transaction

# A transaction's clock may be read before it gets the lock. The epoch decides; the time only narrows the search.
_CLOCK_SLACK = 60.0

_ADD_UP = """
    SELECT release, slice, sum(CASE WHEN finished + failed + doubted > 0 THEN 1 ELSE 0 END), sum(failed), sum(doubted),
        count(score), coalesce(sum(score), 0), coalesce(sum(score * score), 0)
    FROM (
        SELECT release, score, CAST(floor((created_at - :since) / :width) AS BIGINT) AS slice,
            CASE WHEN status = 'FINISHED' THEN 1 ELSE 0 END AS finished,
            CASE WHEN failed = 1 OR (status = 'RUNNING' AND worker NOT IN (
                SELECT id FROM workers WHERE agent = :agent AND expires_at > :now)) THEN 1 ELSE 0 END AS failed,
            CASE WHEN EXISTS (
                SELECT 1 FROM intents WHERE intents.agent = :agent AND intents.run = runs.id
                    AND was_unknown = 1 AND intents.release = runs.release) THEN 1 ELSE 0 END AS doubted
        FROM runs WHERE agent = :agent AND created_at >= :earliest AND bound_epoch >= :epoch
        -- Keeps the planner from merging the two queries, which would repeat each search above.
        LIMIT 9223372036854775807
    ) AS ended GROUP BY 1, 2"""


def by_slice(tx: Transaction, epoch: int, since: float, width: float) -> list[tuple[str, int, Observed]]:
    """Runs begun from this epoch on, by release and by slice of time. One whose worker died has failed."""
    rows = tx.rows(_ADD_UP, epoch=epoch, since=since, earliest=since - _CLOCK_SLACK, width=width, now=tx.now)
    return [(release, index, Observed(*totals)) for release, index, *totals in rows]
