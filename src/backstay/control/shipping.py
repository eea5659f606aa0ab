"""Takes a manifest to a promoted release in one step that is safe to repeat, and reports on that in Markdown."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from backstay.control.evals import RecordedEval
from backstay.control.labels import COMMIT, Labels, describe_labels
from backstay.control.markdown import code, code_block, table
from backstay.control.promotion import Promotion, check_request, gather_evidence, promote, review_promotion
from backstay.control.releases import (
    Created,
    Diff,
    create_release,
    diff_releases,
    list_releases,
    read_project,
    show_release,
)
from backstay.control.state_compat.rehearsal import StateFolders
from backstay.core.checks import Check
from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.snapshot import CanaryScope, Stage
from backstay.core.wording import plural
from backstay.engine.operations import Backend
from backstay.manifest.checkout import is_behind

_ON_PURPOSE = "To ship it on purpose: `backstay promote {}`."
# GitHub refuses a comment of more than 65,536 characters.
_MOST_CHARACTERS = 60_000
_MOST_LINES_OF_A_CHECK = 8
_MARKS = {"passed": "✅", "failed": "❌", "waived": "⚠️ waived", "warning": "⚠️", "off": "off"}


class Shipment(Record, frozen=True):
    """What `ship` did, or why it stopped."""

    agent: str
    status: Literal["promoted", "unchanged", "ready", "refused"]
    """`ready` is a dry run that passed."""
    release: Created
    stage: Stage
    """Where the release stands now."""
    checks: list[Check] = []
    eval: RecordedEval | None = None
    diff: Diff | None = None
    """From the release that was active."""
    promotion: Promotion | None = None
    active_eval: RecordedEval | None = None
    """The eval of the release that was active, if that had none until now."""


def ship(
    backend: Backend,
    manifest: Path,
    *,
    evaluate: Callable[[str], RecordedEval] | None,
    labels: Labels,
    reason: str,
    scope: CanaryScope | None,
    waive: Collection[str],
    probes_file: Path | None,
    states: StateFolders | None,
    dry_run: bool,
) -> Shipment:
    """Creates the release, gathers its evidence, calls `evaluate` with its id, and promotes it if the gates allow."""
    check_request(scope, waive, reason, dry_run)
    bundle, labels, commit_subject = read_project(manifest, labels)
    reason = reason or commit_subject or "backstay ship"
    created = backend.call(create_release, bundle, reason, None, labels)
    release = backend.call(show_release, created.id)
    if release.stage == Stage.ACTIVE or (scope and release.stage == Stage.CANARY):
        return Shipment(backend.agent, "unchanged", created, release.stage)
    live = {each.stage: each.id for each in backend.call(list_releases) if each.stage in (Stage.ACTIVE, Stage.CANARY)}
    objection = _check_history(created, release.stage, release.revoked, labels)
    if objection := objection or _check_age(backend, manifest, created.id, live.values()):
        return Shipment(backend.agent, "refused", created, release.stage, [objection])

    if evaluate and not dry_run:
        # A token that may not promote is refused here, before the eval has cost anything.
        backend.call(promote, created.id, tuple(waive), reason, scope, dry_run=True)
    is_valid = gather_evidence(backend, created.id, waive, probes_file, states)
    # An eval costs money, and no result could make up for a failed validation.
    evaluated = evaluate(created.id) if evaluate and is_valid else None
    diff = backend.call(diff_releases, live[Stage.ACTIVE], created.id) if Stage.ACTIVE in live else None
    if dry_run:
        plan = backend.call(review_promotion, created.id, tuple(waive), scope)
        status: Literal["ready", "refused"] = "ready" if plan.allowed else "refused"
        return Shipment(backend.agent, status, created, release.stage, plan.checks, evaluated, diff)
    active_eval = None
    # Only a command that has just passed is tried, so that a mistyped one leaves no failure on the active release.
    if evaluate and evaluated and evaluated.passed and Stage.ACTIVE in live:
        active_eval = _evaluate_if_never(backend, live[Stage.ACTIVE], evaluate)
    try:
        done = backend.call(promote, created.id, tuple(waive), reason, scope)
    except Refused as refusal:
        if not (checks := _checks_in(refusal)):
            raise
        return Shipment(backend.agent, "refused", created, release.stage, checks, evaluated, diff, None, active_eval)
    return Shipment(backend.agent, "promoted", created, done.stage, done.checks, evaluated, diff, done, active_eval)


def _checks_in(refusal: Refused) -> list[Check]:
    """Returns a refusal's checklist, which is plain JSON if it came over HTTP."""
    return msgspec.convert(msgspec.to_builtins((refusal.details or {}).get("checks", [])), list[Check])


def _evaluate_if_never(backend: Backend, release: str, evaluate: Callable[[str], RecordedEval]) -> RecordedEval | None:
    """Evaluates a release that went live with no eval, as `init --ship`'s does, so that a rollback can return to it."""
    if not any(found.kind == "eval" for found in backend.call(show_release, release).evidence):
        # An eval that can't be run on the old files must not stop the new release. The checklist warns of the gap.
        with suppress(InvalidInput, Refused):
            return evaluate(release)
    return None


def _check_history(release: Created, stage: Stage, revoked: bool, labels: Labels) -> Check | None:
    """Refuses content that was rolled back from or replaced, so that a job that runs again undoes neither."""
    fix = _ON_PURPOSE.format(release.id)
    if revoked:
        return Check("history", "failed", f"this content is {release.id}, which was rolled back from", fix)
    commit = labels.get(COMMIT, "")
    is_same_commit = commit == release.labels.get(COMMIT) and not commit.endswith("-dirty")
    if is_same_commit and stage in (Stage.RETIRED, Stage.DRAINING, Stage.OUTGOING):
        return Check("history", "failed", f"this commit is {release.id}, which has since been replaced", fix)
    return None


def _check_age(backend: Backend, manifest: Path, release: str, live: Iterable[str]) -> Check | None:
    """Refuses a commit that is older than a live release's, so that a late job doesn't replace a newer one."""
    for other in live:
        commit = backend.call(show_release, other).labels.get(COMMIT, "").removesuffix("-dirty")
        if commit and other != release and is_behind(manifest, commit):
            detail = f"this commit is older than {commit[:12]}, which is {other}"
            return Check("history", "failed", detail, _ON_PURPOSE.format(release))
    return None


def headline(shipment: Shipment) -> str:
    """Returns one sentence that says how it ended."""
    release, stage = shipment.release.id, "the canary" if shipment.stage == "canary" else shipment.stage
    is_rollout = shipment.promotion and shipment.promotion.outgoing
    failed = ", ".join(check.name for check in shipment.checks if check.blocks)
    return {
        "promoted": f"{release} is {stage}{', and rolling out' if is_rollout else ''}.",
        "unchanged": f"Nothing changed: this content is {release}, which is {stage} already.",
        "ready": f"{release} is ready to ship. It was not promoted.",
        "refused": f"{release} was not promoted. It fails: {failed}.",
    }[shipment.status]


def shipment_markdown(shipment: Shipment) -> str:
    """Returns the checklist, the failed eval cases, and as much of the diff as fits in a comment."""
    text = ""
    for block in _markdown_blocks(shipment):
        if len(text) + len(block) > _MOST_CHARACTERS:
            return f"{text}The rest is left out; `backstay release diff` shows the whole change.\n"
        text += f"{block}\n\n"
    return text


def _markdown_blocks(shipment: Shipment) -> Iterator[str]:
    release = shipment.release
    yield f"### {code(shipment.agent)}: {headline(shipment)}"
    yield code(release.digest) + (f" from {code(describe_labels(release.labels))}" if release.labels else "")
    if shipment.checks:
        rows = []
        for check in shipment.checks:
            fix = check.fix.split("\n") if check.fix and check.status in ("failed", "warning") else []
            lines = [*check.detail.split("\n")[:_MOST_LINES_OF_A_CHECK], *fix]
            rows.append((_MARKS[check.status], check.name, "<br>".join(map(code, lines))))
        yield table(("", "Check", "Result"), rows)
    if shipment.eval and shipment.eval.gaps:
        gaps = [(code(case.name), case.status, code(case.detail)) for case in shipment.eval.gaps]
        yield table(("Eval case", "Result", "Detail"), gaps)
    if shipment.diff:
        yield from _changes(shipment.diff)


def _changes(diff: Diff) -> Iterator[str]:
    yield f"#### {plural(len(diff.components), 'component')} changed since {diff.before}"
    for change in diff.components:
        yield f"{code(change.component)} ({change.change})\n\n{code_block(change.lines, 'diff')}"
