"""Known-good: this exact digest passed its evals, its model can't have moved, and nobody rolled back from it."""

import msgspec

from backstay.core.checks import Check
from backstay.core.evals import Tally
from backstay.core.models import classify
from backstay.core.policy import EvalThresholds
from backstay.core.release import Release
from backstay.engine.catalog import Catalog
from backstay.store import evidence
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

PARTS = ("eval", "pinned", "revoked")


def known_good(tx: Transaction, catalog: Catalog, row: ReleaseRow) -> list[Check]:
    release = catalog.release(tx, row.id)
    return [
        check_evals(tx, release, catalog.snapshot(tx).policy.evals),
        check_pinned(release),
        _check_revoked(row),
    ]


def check_evals(tx: Transaction, release: Release, thresholds: EvalThresholds) -> Check:
    results = {
        found.name: msgspec.convert(found.summary, Tally) for found in evidence.latest(tx, release.digest, "eval")
    }
    gaps = [f"suite {name}: {gap}" for name, tally in results.items() if (gap := tally.shortfall(thresholds))]
    gaps += [f"suite {name} has no result" for name in thresholds.suites if name not in results]
    if gaps or not results:
        return Check(
            "eval",
            "failed",
            "; ".join(gaps) or f"{release.id} has no eval record",
            f"Record a passing eval: `backstay eval run {release.id} -- COMMAND` or "
            f"`backstay eval import {release.id} FILE`. Or add --waive eval --reason TEXT.",
        )
    return Check("eval", "passed", "; ".join(f"{name}: {tally.passed} passed" for name, tally in results.items()))


def check_pinned(release: Release) -> Check:
    if release.model.id is None:
        return Check("pinned", "passed", "the host picks the model")
    model = classify(release.model)
    if model.kind == "moving":
        return Check("pinned", "failed", model.reason, "Name a pinned model id. Or add --waive pinned --reason TEXT.")
    return Check("pinned", "passed" if model.kind == "pinned" else "warning", model.reason)


def _check_revoked(row: ReleaseRow) -> Check:
    if row.revoked:
        fix = f"Promote it again with `backstay promote {row.id}`. Or add --waive revoked --reason TEXT."
        return Check("revoked", "failed", f"{row.id} was rolled back from", fix)
    return Check("revoked", "passed", "never rolled back from since it was promoted")
