"""The `release` commands, which create, show and move releases."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backstay.cli import ids, options, output
from backstay.cli.invocation import Group, Invocation, manifest_at, pass_invocation, show_list
from backstay.control.labels import describe_labels, label_release, relabel_release
from backstay.control.releases import (
    Created,
    Diff,
    ReleaseDetail,
    ReleaseSummary,
    compose_release,
    create_release,
    diff_releases,
    list_releases,
    read_project,
    show_release,
)
from backstay.core.errors import InvalidInput
from backstay.core.snapshot import Stage
from backstay.core.wording import plural
from backstay.engine.releases import get_bundle, get_release

if TYPE_CHECKING:
    from backstay.control.transfer import Imported


@click.group("release", cls=Group)
def release_command() -> None:
    """Create releases, look at them, and check them out again."""


@release_command.command("create")
@click.argument("manifest", type=click.Path(path_type=Path), required=False)
@options.labels
@options.required_reason
@pass_invocation
def release_create(cli: Invocation, manifest: Path | None, labels: dict[str, str], reason: str) -> None:
    """Store the manifest and its files as a candidate. The same content gives the same release."""
    if manifest:
        cli.manifest = manifest_at(manifest)
    project = read_project(cli.required_manifest, labels)
    cli.show(cli.call(create_release, project.bundle, reason, None, project.labels), render_created)


@release_command.command("label")
@click.argument("release", type=ids.RELEASE)
@click.argument("labels", metavar="NAME=VALUE...", nargs=-1, required=True, callback=options.parse_labels)
@pass_invocation
def release_label(cli: Invocation, release: str, labels: dict[str, str]) -> None:
    """Set labels of a release, such as the image that holds it. An empty VALUE removes one."""
    is_candidate = cli.call(show_release, release).stage == Stage.CANDIDATE
    cli.show(
        cli.call(label_release if is_candidate else relabel_release, release, labels),
        lambda now: output.line(describe_labels(now) or "No labels."),
    )


@release_command.command("export")
@click.argument("release", type=ids.RELEASE)
@click.argument("file", type=options.FILE)
@click.option("--source", metavar="NAME", help="What to call this store, such as staging. By default, its address.")
@pass_invocation
def release_export(cli: Invocation, release: str, file: Path, source: str | None) -> None:
    """Write a release, with its labels and evidence, to a file that another store can import."""
    from backstay.control.transfer import export_release, write_release_file

    found = cli.call(export_release, release, source or cli.location)
    checksum, dossier = write_release_file(found, file), found.dossier
    cli.show(
        {"id": dossier.release, "digest": dossier.digest, "file": str(file.absolute()), "checksum": checksum},
        lambda _: output.line(
            f"{dossier.release} is in {file}, with {plural(len(dossier.evidence), 'result')}. Checksum: {checksum}"
        ),
    )


@release_command.command("import")
@click.argument("file", type=options.EXISTING_FILE)
@click.option(
    "--checksum", metavar="DIGEST", help="Refuse the file unless this is the checksum that its export printed."
)
@pass_invocation
def release_import(cli: Invocation, file: Path, checksum: str | None) -> None:
    """Store an exported release as a candidate, under the same digest and with its evidence."""
    from backstay.control.transfer import import_release, read_release_file

    found = read_release_file(file, checksum)
    if cli.manifest is None:
        cli.named_agent = cli.named_agent or found.bundle.spec.agent
    cli.show(cli.call(import_release, found.bundle, found.dossier), _render_import)


def _render_import(done: "Imported") -> None:
    output.line(f"Evidence from {done.source}: {', '.join(done.added) or 'nothing new'}")
    if done.kept:
        output.line(f"This store's result still counts for: {', '.join(done.kept)}")
    if done.revoked_at_source:
        output.warning(f"it was rolled back from in {done.source}")
    render_created(done.release)


@release_command.command("compose")
@click.argument("release", type=ids.RELEASE)
@click.option(
    "--take",
    metavar="COMPONENT=RELEASE",
    multiple=True,
    required=True,
    help="Such as model=r1 or prompts.system=r1; `prompts` and `tools` take them all. Repeats.",
)
@options.optional_reason
@pass_invocation
def release_compose(cli: Invocation, release: str, take: tuple[str, ...], reason: str) -> None:
    """Store a release with some components of others, as a candidate that needs its own eval."""
    sources: dict[str, str] = {}
    for choice in take:
        name, _, source = choice.rpartition("=")
        if not name or not source:
            raise InvalidInput(
                f"--take {choice} is not COMPONENT=RELEASE", hint="For example: --take prompts.system=r1"
            )
        if sources.setdefault(name, source) != source:
            raise InvalidInput(f"{name} can't come from both {sources[name]} and {source}")
    cli.show(cli.call(compose_release, release, sources, reason), render_created)


def render_created(created: Created) -> None:
    """Prints a stored release, with what changed since its parent."""
    output.line(
        f"{'Created' if created.created else 'This content is already'} {created.id}  {created.digest}",
        bold=True,
    )
    if created.parent:
        output.line(f"Changed since {created.parent}: {', '.join(created.changed)}")
    output.checklist(created.hazards)
    if created.created:
        output.next_step(f"`backstay promote {created.id}` lists the evidence that it needs.")


@release_command.command("list")
@options.limit
@pass_invocation
def release_list(cli: Invocation, limit: int | None) -> None:
    """List the releases."""
    show_list(cli, cli.call(list_releases), limit, _render_releases, "No releases.")


def _render_releases(releases: Sequence[ReleaseSummary]) -> None:
    output.table(
        ("id", "digest", "stage", "known-good", "model", "created", "by", "reason"),
        [
            (
                release.id,
                output.short_digest(release.digest),
                release.stage,
                "yes" if release.known_good else "revoked" if release.revoked else "no",
                release.model,
                output.when(release.created_at),
                release.creator,
                output.brief(release.reason),
            )
            for release in releases
        ],
    )


@release_command.command("show")
@click.argument("release", type=ids.RELEASE)
@pass_invocation
def release_show(cli: Invocation, release: str) -> None:
    """Show a release: its components, and whether it is known-good."""
    cli.show(cli.call(show_release, release), _render_detail)


def _render_detail(release: ReleaseDetail) -> None:
    output.line(f"{release.id}  {release.digest}", bold=True)
    output.fields(
        {
            "stage": release.stage,
            "entry": release.spec.entry and release.spec.entry.python,
            "model": release.model,
            **{f"models.{name}": model.id for name, model in release.spec.models.items()},
            "parent": release.parent,
            "created": f"{output.when(release.created_at)} by {release.creator}",
            "reason": release.reason,
            "labels": describe_labels(release.labels) or None,
        }
    )
    output.line()
    output.line("Known-good:" if release.known_good else "Not known-good:")
    output.checklist(release.standing)
    output.line()
    output.line("Validation:")
    output.checklist(release.validation)
    if release.hazards:
        output.line()
        output.line("Hazards:")
        output.checklist(release.hazards)
    output.line()
    output.table(
        ("component", "digest"), [(name, output.short_digest(digest)) for name, digest in release.components.items()]
    )
    if release.evidence:
        output.line()
        output.table(
            ("evidence", "name", "when", "by", "summary"),
            [
                (
                    found.kind,
                    found.name,
                    output.when(found.created_at),
                    f"{made.actor} in {made.store}" if (made := found.imported) else found.actor,
                    output.brief(found.summary, 72),
                )
                for found in release.evidence
            ],
        )


@release_command.command("diff")
@click.argument("before", type=ids.RELEASE)
@click.argument("after", type=ids.RELEASE)
@pass_invocation
def release_diff(cli: Invocation, before: str, after: str) -> None:
    """Show which components changed between two releases, line by line."""
    cli.show(cli.call(diff_releases, before, after), _render_diff)


def _render_diff(found: Diff) -> None:
    output.line(f"{found.before} → {found.after}: {', '.join(found.changed) or 'no difference'}", bold=True)
    for widening in found.widens:
        output.warning(f"widens its permissions: {widening}")
    for change in found.components:
        output.line()
        output.line(f"{change.component} ({change.change})", bold=True)
        output.diff(change.lines)


@release_command.command("checkout")
@click.argument("release", type=ids.RELEASE)
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@pass_invocation
def release_checkout(cli: Invocation, release: str, directory: Path) -> None:
    """Write a release's manifest and files into an empty folder."""
    from backstay.manifest.checkout import checkout

    found = cli.call(get_release, release)
    checkout(cli.call(get_bundle, release), directory)
    file = cli.store_file
    needs = f"BACKSTAY_URL={shlex.quote(file)}" if file else "the same BACKSTAY_URL as this command"
    cli.show(
        {"id": found.id, "digest": found.digest, "directory": str(directory.absolute()), "store_file": file},
        lambda _: output.line(f"{found.id} is in {directory}. A worker started there needs {needs}"),
    )
