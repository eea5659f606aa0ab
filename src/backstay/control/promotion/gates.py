"""The checklist of a promotion, from the evidence on record. It runs nothing."""

from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime

from backstay.control.canary.verdict import report_on_canary
from backstay.control.known_good import check_evals, check_pinned, known_good
from backstay.control.policy import check_rules
from backstay.control.probes import check_probes
from backstay.control.promotion.workers import check_workers
from backstay.control.takeover.compatibility import check_forward, survey_forward
from backstay.control.takeover.survey import Survey
from backstay.control.validation import check_validation
from backstay.core.canary import Scope
from backstay.core.checks import Check, apply_waivers
from backstay.core.models import retirements
from backstay.core.release import Release
from backstay.core.widening import widenings
from backstay.core.wording import plural
from backstay.engine.catalog import Catalog, check_intact, find_release
from backstay.store.transaction import Transaction

WAIVABLE_GATES = ("eval", "pinned", "probe", "workers")
_RETIREMENT_NOTICE_DAYS = 90


def gates(
    tx: Transaction,
    catalog: Catalog,
    release: Release,
    scope: Scope | None,
    waived: Collection[str],
    survey: Survey | None = None,
) -> list[Check]:
    """With a scope, for a canary. Without one, for making the release active."""
    policy = catalog.snapshot(tx).policy
    optional: dict[str, Callable[[], Check]] = {
        "eval": lambda: check_evals(tx, release, policy.evals),
        "pinned": lambda: check_pinned(release),
        "probe": lambda: check_probes(tx, release),
        "workers": lambda: check_workers(tx, catalog, release, scope, cuts_over="workers" in waived),
    }
    checks = [
        *check_intact(tx, catalog, release.id, policy=True),
        check_validation(tx, catalog, release),
        *check_rules(tx, catalog, release),
        *check_forward(tx, catalog, survey or survey_forward(catalog, release)),
        *(
            check() if getattr(policy.gates, name) else Check(name, "off", "the policy turns this gate off")
            for name, check in optional.items()
        ),
    ]
    return apply_waivers(checks, waived, WAIVABLE_GATES)


def notices(tx: Transaction, catalog: Catalog, release: Release) -> Iterator[Check]:
    """What an operator should know before promoting, though it stops nothing."""
    active = catalog.snapshot(tx).active
    if active and (wider := widenings(active.spec, release.spec)):
        yield Check("permissions", "warning", "\n".join(f"wider than {active.id}: {change}" for change in wider))
    if ending := retirement_notice(release, tx.now):
        yield Check("model", "warning", ending, "Create a release with its successor.")
    if find_release(tx, release.id).revoked:
        yield Check("history", "warning", f"{release.id} was rolled back from; promoting it clears that mark")
    if active and active.id != release.id:
        gaps = [check.name for check in known_good(tx, catalog, find_release(tx, active.id)) if check.blocks]
        if gaps:
            detail = f"{active.id} is not known-good ({', '.join(gaps)}), so rolling back to it will need a waiver"
            yield Check("way back", "warning", detail, f"`backstay release show {active.id}` says what it lacks.")
    report = report_on_canary(tx, catalog)
    if report and report.release == release.id:
        yield Check("canary", "passed" if report.verdict in ("better", "no worse") else "warning", report.reason)


def retirement_notice(release: Release, now: float) -> str | None:
    """Names each of the release's models that is retired, or soon will be."""
    notices = [
        f"{model} was retired on {ends.on}"
        if ends.retired
        else f"{model} retires on {ends.on}, in {plural(ends.days_left, 'day')}"
        for model, ends in retirements(release.spec, datetime.fromtimestamp(now, UTC).date()).items()
        if ends.days_left <= _RETIREMENT_NOTICE_DAYS
    ]
    return "; ".join(notices) or None
