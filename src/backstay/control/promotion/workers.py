"""The gate that asks whether the live workers can serve a release."""

from msgspec.structs import replace

from backstay.control.canary.verdict import current_step
from backstay.control.labels import labels_of
from backstay.control.rollouts import still_needed, what_to_deploy
from backstay.core.canary import Scope
from backstay.core.checks import Check
from backstay.core.release import Release
from backstay.core.wording import plural
from backstay.core.workers import Worker, by_problem, cannot_serve, unattested
from backstay.engine.catalog import Catalog
from backstay.store import workers
from backstay.store.transaction import Transaction

_MOST_WORKERS_NAMED = 3


def check_workers(tx: Transaction, catalog: Catalog, release: Release, scope: Scope | None, cuts_over: bool) -> Check:
    """Judges the live workers. Those that lack the release's code fail it only if they would refuse their turns."""
    if broken := _broken_on_canary(tx, catalog, release):
        return _cannot_load(
            broken, f"{plural(len(broken), 'worker')} failed to load it as the canary", release, blocks=True
        )
    live = workers.live(tx)
    if not live:
        return Check("workers", "passed", "no worker is live")
    asked = [worker for worker in live if scope is None or _may_get_work(scope, worker)]
    if not asked:
        fix = "`backstay status` lists the workers' names."
        return Check("workers", "warning", "no live worker is in the canary's scope, so it gets no work yet", fix)
    unable = [worker for worker in asked if _problems(worker, release)]
    if not unable:
        return _all_can_serve(asked, release)
    headline = f"{len(unable):,} of {plural(len(asked), 'worker')} can't serve it"
    deploy = f"Deploy {what_to_deploy(release.id, labels_of(tx, release.id))}."
    if scope:
        headline += ". It gets only the work of the workers that have its code"
    elif (outgoing := still_needed(tx, catalog, release.id)) and not cuts_over:
        headline += f", so it rolls out: {' and '.join(outgoing)} will go on serving where it can't"
    else:
        headline += ", and will refuse every turn"
        return _cannot_load(unable, headline, release, blocks=cuts_over or len(unable) == len(asked))
    return replace(_cannot_load(unable, headline, release, blocks=False), fix=deploy)


def _broken_on_canary(tx: Transaction, catalog: Catalog, release: Release) -> list[Worker]:
    """The others may only seem able, since no worker loads a release before it is live."""
    canary = catalog.snapshot(tx).canary
    if not (canary and canary.id == release.id and canary.scope):
        return []
    broken: list[Worker] = []
    # One that can't load its tools is likely to exit. It counts until a later one has done better.
    for worker in workers.live(tx, since=current_step(tx, release.id).since):
        if _failed_as_canary(worker, release, canary.scope):
            broken.append(worker)
        elif _may_get_work(canary.scope, worker) and not _problems(worker, release):
            broken = [earlier for earlier in broken if earlier.expires_at > tx.now]
    return broken


def _problems(worker: Worker, release: Release) -> dict[str, str]:
    return cannot_serve(worker.attestation, release.digest, release.spec)


def _cannot_load(unable: list[Worker], headline: str, release: Release, *, blocks: bool) -> Check:
    lines = [
        f"{worker.name} can't load {component}: {why}"
        for worker in unable[:_MOST_WORKERS_NAMED]
        for component, why in by_problem(_problems(worker, release)).items()
    ]
    detail = "\n".join([headline, *dict.fromkeys(lines)])
    fix = f"Start workers on its files, which `backstay release checkout {release.id} DIR` writes."
    if blocks:
        return Check("workers", "failed", detail, f"{fix} Or add --waive workers --reason TEXT.")
    return Check("workers", "warning", detail, fix)


def _all_can_serve(asked: list[Worker], release: Release) -> Check:
    detail = f"{len(asked):,} of {plural(len(asked), 'worker')} can serve it"
    for worker in asked:
        parts = unattested(worker.attestation.environment, release.spec.environment)
        if parts and not worker.attestation.supervises:
            fix = f"Call backstay.attest({parts[0]}=...) where the agent's code opens it."
            return Check(
                "workers", "warning", f"{detail}, but {worker.name} doesn't attest its {', '.join(parts)}", fix
            )
    return Check("workers", "passed", detail)


def _is_named(scope: Scope, worker: Worker) -> bool:
    return worker.name in scope.workers or scope.has_workspace(worker.attestation.environment.workspace)


def _may_get_work(scope: Scope, worker: Worker) -> bool:
    return bool(scope.percent or scope.tenants) or _is_named(scope, worker)


def _failed_as_canary(worker: Worker, release: Release, scope: Scope) -> bool:
    """It tried and failed, although it was picked for the canary or has all of its files."""
    if release.digest not in worker.attestation.refusals:
        return False
    is_deployed = not cannot_serve(replace(worker.attestation, refusals={}), release.digest, release.spec)
    return is_deployed or _is_named(scope, worker)
