"""Known-good: this exact digest passed its evals, its model can't have moved, and nobody rolled back from it."""

from shlex import quote

import msgspec

from backstay.core.checks import Check
from backstay.core.evals import Tally
from backstay.core.evidence import Evidence
from backstay.core.models import classify_all
from backstay.core.policy import EvalThresholds
from backstay.core.release import Release
from backstay.engine.catalog import Catalog
from backstay.store import releases
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

KNOWN_GOOD_PARTS = ("eval", "pinned", "revoked")


def known_good(tx: Transaction, catalog: Catalog, row: ReleaseRow) -> list[Check]:
    release = catalog.release(tx, row.id)
    return [
        check_evals(tx, release, catalog.snapshot(tx).policy.evals),
        check_pinned(release),
        _check_revoked(row),
    ]


def eval_results(tx: Transaction, digest: str) -> dict[str, Evidence]:
    """By suite, the results that count: the latest of each, unless it was withdrawn."""
    return {
        found.name: found for found in releases.latest_evidence(tx, digest, "eval") if "withdrawn" not in found.summary
    }


def where_made(found: Evidence) -> str:
    """Returns words to follow a result in a checklist, if it was imported."""
    return f" (in {made.store}, by {made.actor})" if (made := found.imported) else ""


def check_evals(tx: Transaction, release: Release, thresholds: EvalThresholds) -> Check:
    records = eval_results(tx, release.digest)
    results = {name: msgspec.convert(found.summary, Tally) for name, found in records.items()}
    failing = {name: gap for name, tally in results.items() if (gap := tally.shortfall(thresholds))}
    gaps = [f"suite {name}: {gap}" for name, gap in failing.items()]
    gaps += [f"suite {name} has no result" for name in thresholds.suites if name not in results]
    if results and not gaps:
        passes = (f"{name}: {tally.passed} passed{where_made(records[name])}" for name, tally in results.items())
        return Check("eval", "passed", "; ".join(passes))
    fixes = [
        f"Record a passing eval: `backstay eval run {release.id} -- COMMAND` or "
        f"`backstay eval import {release.id} FILE`. Or add --waive eval --reason TEXT."
    ]
    if failing and len(results) > 1:
        suite = quote(next(iter(failing)))
        fixes.append(f"If a suite no longer exists: `backstay eval withdraw {release.id} {suite} --reason TEXT`.")
    return Check("eval", "failed", "; ".join(gaps) or f"{release.id} has no eval record", "\n".join(fixes))


def check_pinned(release: Release) -> Check:
    model = classify_all(release.spec)
    if model.kind == "moving":
        return Check("pinned", "failed", model.reason, "Name a pinned model id. Or add --waive pinned --reason TEXT.")
    return Check("pinned", "passed" if model.kind == "pinned" else "warning", model.reason)


def _check_revoked(row: ReleaseRow) -> Check:
    if row.revoked:
        fix = f"Promote it again with `backstay promote {row.id}`. Or add --waive revoked --reason TEXT."
        return Check("revoked", "failed", f"{row.id} was rolled back from", fix)
    return Check("revoked", "passed", "never rolled back from since it was promoted")
