"""Eval records, keyed by release digest."""

import msgspec

from backstay.core.errors import Refused
from backstay.core.evals import Report, Tally
from backstay.core.record import Record
from backstay.core.values import checked_name
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.store import evidence


class RecordedEval(Record, frozen=True):
    release: str
    digest: str
    suite: str
    tally: Tally
    passed: bool
    shortfall: str | None


@operation(Role.CI)
def record_eval(context: Context, release: str, report: Report, attest: bool = False) -> RecordedEval:
    """Record a suite's result, whether it passed or not. The latest of each suite counts."""
    checked_name(report.suite, "a suite's name")
    with context.write() as tx:
        row = find_release(tx, release)
        if report.release_digest is None and not attest:
            raise Refused(
                "the report carries no release_digest, so nothing shows which release it tested",
                hint=f"Have it carry {row.digest}, or vouch for it with --attest.",
            )
        if report.release_digest not in (None, row.digest):
            raise Refused(
                f"the report is of {report.release_digest}, and {row.id} is {row.digest}",
                hint=f"Run the eval on this release: `backstay eval run {row.id} -- COMMAND`.",
            )
        tally = report.tally()
        summary = msgspec.structs.asdict(tally) | {
            "format": report.format,
            "attested": report.release_digest is None,
        }
        evidence.add(tx, row.digest, "eval", report.suite, summary, report.cases)
        shortfall = tally.shortfall(context.catalog.snapshot(tx).policy.evals)
    return RecordedEval(row.id, row.digest, report.suite, tally, shortfall is None, shortfall)
