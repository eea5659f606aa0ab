"""Workers' leases. Safety never rests on one: it only tells when a silent worker may be given up on."""

from backstay.control.health.counting import count_new
from backstay.control.upkeep import apply_deadlines
from backstay.core.errors import InvalidInput
from backstay.core.offline import Rules
from backstay.core.record import Record
from backstay.core.values import checked_name
from backstay.core.workers import Attestation
from backstay.engine.operations import Context, Role, operation
from backstay.store import releases, workers

MAX_LEASE_SECONDS = 3600
_RECENT_RELEASES = 10
_COUNTING_PAUSE = 5.0


class Renewal(Record, frozen=True):
    known: bool
    """False if the store has forgotten the worker, which must attest again."""
    epoch: int
    active: str | None
    canary: str | None
    relevant: list[str]
    """The releases that an operator may soon ask whether this worker can serve."""
    rules: Rules | None = None
    """What the worker goes on under if the store goes down."""
    outgoing: list[str] = []


@operation(Role.AGENT)
def renew_lease(
    context: Context,
    worker: str,
    name: str,
    seconds: float,
    release: str | None = None,
    attestation: Attestation | None = None,
) -> Renewal:
    """Start, renew or, with no seconds, end a worker's lease. The attestation is sent when it changes."""
    if not 0 <= seconds <= MAX_LEASE_SECONDS:
        raise InvalidInput(f"a lease lasts at most {MAX_LEASE_SECONDS} seconds")
    with context.write() as tx:
        if attestation:
            workers.forget_long_gone(tx)
            workers.attest(tx, checked_name(worker, "a worker id"), checked_name(name, "a worker's name"), attestation)
        known = workers.renew(tx, worker, release, float(seconds))
        snapshot = context.catalog.snapshot(tx)
        every, rules = releases.every(tx), Rules.of(snapshot, tx.now)
    apply_deadlines(context)
    if seconds and not attestation:
        # Health then stays quick to read with no server or watcher running. A worker's start and end aren't delayed.
        count_new(context, min(seconds / 10, 1.0), unless_within=_COUNTING_PAUSE)
    last_active = sorted((row for row in every if row.activated_at_epoch), key=lambda row: row.activated_at_epoch or 0)
    relevant = {
        *snapshot.live,
        *(row.id for row in every[-_RECENT_RELEASES:] + last_active[-_RECENT_RELEASES:]),
    }
    active, canary = (release.id if release else None for release in (snapshot.active, snapshot.canary))
    outgoing = [release.id for release in snapshot.serving if release.id not in (active, canary)]
    return Renewal(known, snapshot.epoch, active, canary, sorted(relevant), rules, outgoing)
