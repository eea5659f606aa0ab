"""Carries a release and its evidence from one store to another, as from staging to production."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from backstay.control.labels import Labels, labels_of
from backstay.control.probes import ProbeSummary, rules_of_probes
from backstay.control.releases import Created, create_release
from backstay.core.canonical import digest_bytes
from backstay.core.checks import PARTS_RUN, Validation
from backstay.core.errors import InvalidInput
from backstay.core.evidence import Case, EvalReport, Evidence, Provenance, Tally
from backstay.core.record import Record
from backstay.core.release import Bundle
from backstay.core.values import MIB, canonical, checked_name, decode, encode
from backstay.engine.catalog import find_release
from backstay.engine.operations import Context, Role, operation
from backstay.engine.releases import get_bundle
from backstay.evidence.probes import ProbeResult
from backstay.store import releases
from backstay.store.transaction import Transaction

MAX_FILE_BYTES = 384 * MIB
_FORMAT = "backstay-release-1"
# Rehearsals and bridges are left behind, because they are about one store's own saved state.
_KINDS = ("validation", "eval", "probe")


class ExportedEvidence(Record, frozen=True):
    """One result, with where it was made."""

    kind: Literal["validation", "eval", "probe"]
    name: str
    summary: dict[str, Any]
    detail: Any
    made: Provenance


class ReleaseRecord(Record, frozen=True):
    """All that a store knows of a release, apart from its content."""

    source: str
    release: str
    """Its id in that store."""
    digest: str
    reason: str
    revoked: bool
    labels: Labels
    evidence: list[ExportedEvidence]


class ReleaseExport(Record, frozen=True):
    """What `release export` writes."""

    bundle: Bundle
    dossier: ReleaseRecord


class Imported(Record, frozen=True):
    """What an import added."""

    release: Created
    source: str
    revoked_at_source: bool
    added: list[str]
    kept: list[str]
    """The results that were left out, because this store has its own or a newer one."""


class _File(Record, frozen=True):
    format: str
    checksum: str
    content: msgspec.Raw


@operation(Role.VIEWER)
def export_release(context: Context, release: str, source: str) -> ReleaseExport:
    """A release with its files, labels and evidence. `source` is what another store will call this one."""
    checked_name(source, "a store's name")
    with context.read() as tx:
        row = find_release(tx, release)
        results = [
            _exported(tx, found, source) for found in releases.latest_evidence(tx, row.digest) if found.kind in _KINDS
        ]
        dossier = ReleaseRecord(source, row.id, row.digest, row.reason, row.revoked, labels_of(tx, row.id), results)
    return ReleaseExport(get_bundle.function(context, row.id), dossier)


def _exported(tx: Transaction, found: Evidence, source: str) -> ExportedEvidence:
    summary = dict(found.summary)
    if found.kind == "probe":
        # A policy's id means nothing in another store.
        summary["rules"] = rules_of_probes(tx, msgspec.convert(summary, ProbeSummary))
    made = found.imported or Provenance(source, found.actor, found.created_at)
    result = {"kind": found.kind, "name": found.name, "summary": summary, "made": made}
    return msgspec.convert(result | {"detail": decode(releases.evidence_detail(tx, found))}, ExportedEvidence)


@operation(Role.CI)
def import_release(context: Context, bundle: Bundle, dossier: ReleaseRecord) -> Imported:
    """Store an exported release as a candidate, with its evidence. This store's policy and gates still judge it."""
    if (digest := bundle.spec.digest()) != dossier.digest:
        raise InvalidInput(
            f"the release's content has the digest {digest}, and was exported as {dossier.digest}",
            hint="It was edited, or a newer Backstay exported it. Export it again, or upgrade this one.",
        )
    results = [_checked(result, digest) for result in dossier.evidence]
    created = create_release.function(context, bundle, dossier.reason, labels=dossier.labels)
    added, kept = [], []
    with context.write() as tx:
        here = {(found.kind, found.name): found for found in releases.latest_evidence(tx, digest)}
        for result in results:
            name = f"eval {result.name}" if result.kind == "eval" else result.kind
            found = here.get((result.kind, result.name))
            if found and not (found.imported and found.imported.at < result.made.at):
                kept.append(name)
                continue
            summary = result.summary | {"imported": result.made}
            releases.add_evidence(tx, digest, result.kind, result.name, summary, result.detail)
            added.append(name)
    return Imported(created, dossier.source, dossier.revoked, added, kept)


def _checked(result: ExportedEvidence, digest: str) -> ExportedEvidence:
    """Refuses a result that the gates couldn't read, or whose summary doesn't fit its details."""
    for name in (result.name, result.made.store, result.made.actor):
        checked_name(name, "a name in imported evidence")
    try:
        if result.kind == "validation":
            validation = msgspec.convert(result.detail, Validation)
            fits = (validation.digest, tuple(check.name for check in validation.checks)) == (digest, PARTS_RUN)
            # That a credential was set over there says nothing about here.
            result = replace(result, detail=replace(validation, credentials=[]))
        elif result.kind == "probe":
            summary, probes = (
                msgspec.convert(result.summary, ProbeSummary),
                msgspec.convert(result.detail, list[ProbeResult]),
            )
            fits = bool(summary.rules) and summary.failed == [one.name for one in probes if one.status == "failed"]
        else:
            # Erased and withdrawn results have no cases.
            tally, cases = msgspec.convert(result.summary, Tally), msgspec.convert(result.detail, list[Case] | None)
            fits = cases is None or tally == EvalReport("", "", cases).tally()
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the {result.kind} result {result.name} can't be read: {error}") from None
    if not fits:
        raise InvalidInput(f"the {result.kind} result {result.name} contradicts itself", hint="Export it again.")
    return result


def write_release_file(export: ReleaseExport, path: Path) -> str:
    """Writes the file, and returns its checksum."""
    content = encode(export)
    checksum = digest_bytes(canonical(content))
    path.write_bytes(encode(_File(_FORMAT, checksum, msgspec.Raw(content))) + b"\n")
    return checksum


def read_release_file(path: Path, expected: str | None = None) -> ReleaseExport:
    """Reads a file that `write_export` wrote. `expected` is a checksum that reached the caller another way."""
    hint = "Write it again with `backstay release export R FILE`."
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInput(f"{path} is larger than {MAX_FILE_BYTES // MIB} MiB")
    try:
        file = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_File)
        if file.format != _FORMAT:
            raise InvalidInput(f"{path} has the format {file.format[:80]!r}, and this Backstay reads {_FORMAT}")
        if digest_bytes(canonical(bytes(file.content))) != file.checksum:
            raise InvalidInput(f"{path} was damaged or edited: its content doesn't match its checksum", hint=hint)
        if expected not in (None, file.checksum):
            raise InvalidInput(f"{path} has the checksum {file.checksum}, not {expected}", hint=hint)
        return msgspec.json.decode(file.content, type=ReleaseExport)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is damaged, or is no exported release: {error}", hint=hint) from None
