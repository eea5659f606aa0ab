"""Validates a release on the operator's side, keeps that as evidence, and judges it by today's policy and workers."""

import msgspec

from backstay.core.checks import PARTS_RUN, Check, Validation
from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.snapshot import Stage
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_bundle
from backstay.store import releases, workers
from backstay.store.transaction import Transaction

_KIND = "validation"


class Validated(Record, frozen=True):
    """The result of validating a release."""

    release: str
    digest: str
    passed: bool
    checks: list[Check]


def validate_release(backend: Backend, release: str, *, download: bool = False) -> Validated:
    """Runs the release's code on the caller's side, and records the result whether it passed or not."""
    from backstay.evidence.validation import validate

    return backend.call(record_validation, release, validate(backend.call(get_bundle, release), download=download))


@operation(Role.CI)
def record_validation(context: Context, release: str, validation: Validation) -> Validated:
    """Record what validating a release showed. The latest result counts."""
    if tuple(check.name for check in validation.checks) != PARTS_RUN:
        raise InvalidInput(f"a validation has one result for each of: {', '.join(PARTS_RUN)}")
    with context.write() as tx:
        target = context.catalog.release(tx, release)
        if validation.digest != target.digest:
            raise InvalidInput(f"the validation is of {validation.digest}, and {target.id} is {target.digest}")
        checks = _judge(tx, context.catalog, target, validation)
        failed = [check.name for check in checks if check.blocks]
        releases.add_evidence(tx, target.digest, _KIND, _KIND, {"passed": not failed, "failed": failed}, validation)
    return Validated(target.id, target.digest, not failed, checks)


@operation(Role.VIEWER)
def invalid_releases(context: Context) -> dict[str, Check]:
    """The validated releases, retired ones aside, that fail by today's policy or credentials."""
    with context.read() as tx:
        rows = [row for row in releases.every(tx) if row.stage != Stage.RETIRED and _latest(tx, row.digest)]
        parts = {row.id: validation_checks(tx, context.catalog, context.catalog.release(tx, row.id)) for row in rows}
    checks = {release: _as_one(found[len(PARTS_RUN) :]) for release, found in parts.items()}
    return {release: check for release, check in checks.items() if check.blocks}


def validation_checks(tx: Transaction, catalog: Catalog, release: Release) -> list[Check]:
    """Returns each part of validation, as it stands today."""
    return _judge(tx, catalog, release, _latest(tx, release.digest))


def check_validation(tx: Transaction, catalog: Catalog, release: Release) -> Check:
    """Returns all the parts of validation as one line of a checklist."""
    return _as_one(validation_checks(tx, catalog, release))


def _as_one(parts: list[Check]) -> Check:
    gaps = [part for part in parts if part.blocks] or [part for part in parts if part.status == "warning"]
    if not gaps:
        return Check(_KIND, "passed", ", ".join(part.name for part in parts))
    fixes = dict.fromkeys(part.fix for part in gaps if part.fix)
    return Check(_KIND, gaps[0].status, "\n".join(part.detail for part in gaps), "\n".join(fixes) or None)


def _latest(tx: Transaction, digest: str) -> Validation | None:
    found = releases.latest_evidence(tx, digest, _KIND)
    return msgspec.json.decode(releases.evidence_detail(tx, found[0]), type=Validation) if found else None


def _judge(tx: Transaction, catalog: Catalog, release: Release, validation: Validation | None) -> list[Check]:
    policy = check_policy(tx, catalog, release)
    if validation is None:
        fix = f"Run `backstay validate {release.id}`."
        return [Check("code", "failed", f"{release.id} has not been validated", fix), policy]
    return [*validation.checks, _check_credentials(tx, release, validation.credentials), policy]


def check_policy(tx: Transaction, catalog: Catalog, release: Release) -> Check:
    """Checks that a release asks for nothing that the policy refuses."""
    snapshot = catalog.snapshot(tx)
    if breaches := snapshot.policy.breaches(release.spec):
        return Check(
            "policy",
            "failed",
            "\n".join(f"policy {snapshot.policy_id}: {breach}" for breach in breaches),
            "Use a release that asks for less or, if it is safe, allow it with `backstay policy set FILE`.",
        )
    return Check("policy", "passed", f"tools, destinations, scopes and limits are within {snapshot.policy_id}")


def _check_credentials(tx: Transaction, release: Release, set_locally: list[str]) -> Check:
    users = {name: tool for tool, rules in release.spec.tools.items() for name in rules.credentials}
    users |= dict.fromkeys(release.spec.runtime.credentials, "the runtime")
    if not users:
        return Check("credentials", "passed", "none declared")
    attested = {name: worker.name for worker in workers.live(tx) for name in worker.attestation.credentials}
    sources = {name: f"on worker {worker}" for name, worker in attested.items()} | dict.fromkeys(set_locally, "set")
    if missing := sorted(users.keys() - sources.keys()):
        return Check(
            "credentials",
            "failed",
            "\n".join(
                f"{users[name]} needs {name}, which is unset or empty here and on every worker" for name in missing
            ),
            "Set it here or on a live worker. A worker attests to a new release's credentials at its next renewal.",
        )
    return Check("credentials", "passed", ", ".join(f"{name} ({sources[name]})" for name in sorted(users)))
