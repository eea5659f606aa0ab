"""Creates, composes, lists, shows and compares releases."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from backstay.control.evals import known_good
from backstay.control.labels import COMMIT, Labels, label_candidate, labels_of
from backstay.control.prompt_hazards import mix_hazards
from backstay.control.validation import validation_checks
from backstay.core.checks import Check
from backstay.core.errors import InvalidInput, Refused
from backstay.core.evidence import Evidence
from backstay.core.mixes import GROUPS, changed_components, is_named, mix, widenings
from backstay.core.record import Record
from backstay.core.release import Bundle, Spec, spec_damage
from backstay.core.snapshot import Stage
from backstay.core.values import checked_reason, note, to_text
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.manifest.diff import ComponentChange, diff_specs
from backstay.store import agents, events, releases
from backstay.store.releases import ReleaseRow
from backstay.store.transaction import Transaction

_DAMAGED = b"(damaged: it no longer matches its digest)\n"


class Created(Record, frozen=True):
    """A release that was just stored, or found to be stored already."""

    id: str
    digest: str
    created: bool
    """False if the same content was a release already."""
    parent: str | None
    changed: list[str]
    """The components that differ from its parent's."""
    hazards: list[Check] = []
    """Warnings about a prompt that now meets a tool which it was not written for."""
    labels: Labels = {}


class ReleaseSummary(Record, frozen=True):
    """A release as a list shows it."""

    id: str
    digest: str
    stage: Stage
    known_good: bool
    revoked: bool
    model: str | None
    parent: str | None
    creator: str
    reason: str
    created_at: float


class ReleaseDetail(ReleaseSummary, frozen=True):
    """A release with its components, evidence and labels."""

    manifest_version: int
    components: dict[str, str]
    standing: list[Check]
    """The parts of known-good."""
    evidence: list[Evidence]
    spec: Spec
    validation: list[Check]
    hazards: list[Check]
    labels: Labels


@operation(Role.AGENT)
def create_release(
    context: Context, bundle: Bundle, reason: str, parent: str | None = None, labels: Labels | None = None
) -> Created:
    """Store a candidate. Its parent is the active release, or else the latest."""
    from backstay.manifest.checks import check_bundle

    reason = checked_reason(reason)
    check_bundle(bundle)
    if bundle.spec.agent != context.agent:
        raise InvalidInput(f"the manifest describes {bundle.spec.agent}, not {context.agent}")
    digest = bundle.spec.digest()
    with context.read() as tx:
        intact = releases.blobs(tx, bundle.blobs).keys()
    with context.write() as tx:
        # Creating a release again mends whatever of it is damaged in the store.
        releases.write_blobs(tx, {key: content for key, content in bundle.blobs.items() if key not in intact})
        if existing := releases.find(tx, digest):
            release_id, parent = existing.id, existing.parent
            if spec_damage(releases.load(tx, existing)):
                releases.update(tx, release_id, spec=to_text(bundle.spec))
                events.record(tx, "release_mended", release=release_id, digest=digest, epoch=agents.raise_epoch(tx))
        else:
            parent = find_release(tx, parent).id if parent else _default_parent(tx)
            release_id = releases.insert(tx, bundle, digest, parent, reason)
            events.record(tx, "release_created", release=release_id, digest=digest, parent=parent, reason=reason)
        labels = label_candidate(tx, find_release(tx, release_id), labels or {})
    with context.read() as tx:
        changed = changed_components(context.catalog.release(tx, parent).spec, bundle.spec) if parent else []
        hazards = mix_hazards(tx, context.catalog, context.catalog.release(tx, release_id))
    return Created(release_id, digest, existing is None, parent, changed, hazards, labels)


class ProjectRelease(NamedTuple):
    """What a project's files would be stored as."""

    bundle: Bundle
    labels: Labels
    commit_subject: str | None


def read_project(manifest: Path, labels: Labels) -> ProjectRelease:
    """Builds a release from a manifest, and adds the git commit of its files to the given labels."""
    from backstay.manifest.build import build_bundle
    from backstay.manifest.checkout import find_commit

    bundle = build_bundle(manifest)
    if commit := find_commit(manifest, bundle.spec):
        return ProjectRelease(bundle, {COMMIT: commit.id} | labels, commit.subject)
    return ProjectRelease(bundle, labels, None)


@operation(Role.AGENT)
def compose_release(context: Context, base: str, take: dict[str, str], reason: str = "") -> Created:
    """Store a candidate that is `base` with some components from other releases. It inherits no evidence."""
    from backstay.manifest.checks import check_spec
    from backstay.manifest.reading import suggest

    with context.read() as tx:
        origin = context.catalog.verified(tx, base)
        sources: dict[str, Spec] = {}
        # A group first, so that one of its members can be taken from elsewhere.
        for name in sorted(take, key=lambda name: name not in GROUPS):
            source = context.catalog.verified(tx, take[name])
            known = list(origin.spec.components() | source.spec.components())
            if name not in (*known, *GROUPS):
                message = f"neither {origin.id} nor {source.id} has a component {name}"
                raise InvalidInput(message, hint=suggest(name, [*known, *GROUPS]))
            sources |= {component: source.spec for component in known if is_named(component, [name])}
        spec = mix(origin.spec, sources)
        try:
            check_spec(spec)
        except InvalidInput as error:
            hint = "Take the components that belong together from one release. `backstay matrix A B` shows which."
            raise Refused(f"these components don't make a release: {error.message}", hint=hint) from None
        bundle = Bundle(spec, releases.blobs(tx, spec.stored_files().values()))
    taken = ", ".join(f"{name} from {source}" for name, source in take.items())
    return create_release.function(context, bundle, reason or note(f"{origin.id} with {taken}"), origin.id)


def _default_parent(tx: Transaction) -> str | None:
    every = releases.every(tx)
    return next((row.id for row in every if row.stage == Stage.ACTIVE), every[-1].id if every else None)


@operation(Role.VIEWER)
def list_releases(context: Context) -> list[ReleaseSummary]:
    """Every release, oldest first."""
    with context.read() as tx:
        return [_summary(context, tx, row, known_good(tx, context.catalog, row)) for row in releases.every(tx)]


@operation(Role.VIEWER)
def show_release(context: Context, release: str) -> ReleaseDetail:
    """A release, with its components and its evidence."""
    with context.read() as tx:
        row = find_release(tx, release)
        standing = known_good(tx, context.catalog, row)
        summary = _summary(context, tx, row, standing)
        found = context.catalog.release(tx, row.id)
        spec = found.spec
        return ReleaseDetail(
            **msgspec.structs.asdict(summary),
            manifest_version=row.manifest_version,
            components=spec.component_digests(),
            standing=standing,
            evidence=releases.latest_evidence(tx, row.digest),
            spec=spec,
            validation=validation_checks(tx, context.catalog, found),
            hazards=mix_hazards(tx, context.catalog, found),
            labels=labels_of(tx, row.id),
        )


def _summary(context: Context, tx: Transaction, row: ReleaseRow, standing: list[Check]) -> ReleaseSummary:
    model = context.catalog.release(tx, row.id).model.id
    is_good = not any(check.blocks for check in standing)
    return ReleaseSummary(
        row.id,
        row.digest,
        row.stage,
        is_good,
        row.revoked,
        model,
        row.parent,
        row.creator,
        row.reason,
        row.created_at,
    )


class Diff(Record, frozen=True):
    """What changed between two releases."""

    before: str
    after: str
    changed: list[str]
    components: list[ComponentChange]
    widens: list[str]
    """What the later release may do that the earlier could not."""


@operation(Role.VIEWER)
def diff_releases(context: Context, before: str, after: str) -> Diff:
    """The components that differ, line by line."""
    with context.read() as tx:
        old, new = context.catalog.release(tx, before), context.catalog.release(tx, after)
        old_files, new_files = old.spec.stored_files().items(), new.spec.stored_files().items()
        blobs = releases.blobs(tx, (digest for _, digest in old_files ^ new_files))
        components = diff_specs(
            old.spec, new.spec, lambda digest: blobs.get(digest) or releases.blobs(tx, [digest]).get(digest, _DAMAGED)
        )
    return Diff(old.id, new.id, [change.component for change in components], components, widenings(old.spec, new.spec))
