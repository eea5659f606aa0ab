"""Writes a release back out as files, and finds the git commit that its files came from."""

import io
import json
import os
import posixpath
import subprocess
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from backstay.core.canonical import digest_bytes, without_defaults
from backstay.core.errors import InvalidInput
from backstay.core.release import Bundle, FileDigests, Format, Spec, Tool
from backstay.manifest.checks import check_bundle, schema_files
from backstay.manifest.reading import MANIFEST_NAME


def checkout(bundle: Bundle, directory: Path) -> None:
    """Writes a release into a new or empty folder. Building that folder gives the same digest."""
    write_checkout(directory, checkout_files(bundle))


def checkout_files(bundle: Bundle) -> dict[str, bytes]:
    """Returns all that a checkout holds, by path."""
    return files_of(bundle) | {MANIFEST_NAME: manifest_text(bundle.spec).encode()}


def files_of(bundle: Bundle) -> dict[str, bytes]:
    """Returns the content of each file of a checkout, except the manifest."""
    check_bundle(bundle)
    spec = bundle.spec
    return _inline_files(spec) | {path: bundle.blobs[digest] for path, digest in spec.stored_files().items()}


def digests_of(spec: Spec) -> FileDigests:
    """Returns the digest of each file that `files_of` gives."""
    return {path: digest_bytes(content) for path, content in _inline_files(spec).items()} | spec.stored_files()


def _inline_files(spec: Spec) -> dict[str, bytes]:
    files = {path: (json.dumps(schema, indent=2) + "\n").encode() for _, path, schema in schema_files(spec)}
    return files | {prompt.path: prompt.text.encode() for prompt in spec.prompts.values()}


def write_checkout(directory: Path, files: dict[str, bytes]) -> None:
    """Writes the files into a new or empty folder."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise InvalidInput(f"{directory} is not empty", hint="Check out into a new or empty folder.")
        for folder in {posixpath.dirname(path) for path in files}:
            (directory / folder).mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            file = directory / path
            # Exclusive, so that two names which this file system takes for one are an error.
            with file.open("xb") as stream:
                stream.write(content)
            # File modes differ between platforms, so they are not stored: a script is known by its #! line.
            if content.startswith(b"#!"):
                mode = file.stat().st_mode
                file.chmod(mode | (mode & 0o444) >> 2)
    except OSError as error:
        raise InvalidInput(f"{error.filename or directory} can't be written: {error.strerror}") from None


def manifest_text(spec: Spec) -> str:
    """Returns a manifest from which this spec would be built."""
    data = without_defaults(spec)
    data["tools"] = {name: _tool_entry(tool) for name, tool in spec.tools.items()}
    data["prompts"] = {
        name: prompt.path if prompt.variables is None else {"file": prompt.path, "variables": prompt.variables}
        for name, prompt in spec.prompts.items()
    }
    data["entry"] = spec.entry and spec.entry.python
    data.pop("files", None)
    contract = data.get("contract", {})
    contract.pop("code", None)
    for name in contract.keys() & {"state", "queue"}:
        contract[name] = _format_entry(getattr(spec.contract, name))
    order = ("agent", "entry", "model", "sampling", "models", "prompts", "tools")
    entries = {key: data[key] for key in (*order, *data) if data.get(key) or key == "tools"}
    # The list of files is written by hand, since ruamel takes a tenth of a second for every few thousand.
    files = "".join(f"- {json.dumps(path)}\n" for path in sorted(spec.files))
    return _as_yaml(entries) + (f"files:\n{files}" if files else "")


def _as_yaml(data: dict[str, Any]) -> str:
    from ruamel.yaml import YAML
    from ruamel.yaml.representer import SafeRepresenter

    class Representer(SafeRepresenter):
        def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
            # Only double quotes keep every kind of line break as it is.
            return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)

    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = Representer
    yaml.default_flow_style = False
    yaml.width = 1 << 30
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump(data, stream)
    return stream.getvalue()


def _tool_entry(tool: Tool) -> dict[str, Any]:
    entry: dict[str, Any] = without_defaults(tool)
    for derived in ("schema", "schema_path", "schema_inline", "code", "packages"):
        entry.pop(derived, None)
    if tool.schema_path or tool.schema_inline or not tool.python:
        return entry | {"schema": tool.schema_path or tool.schema}
    # Written even when empty, or the docstring would take its place.
    return entry | {"description": tool.description}


def _format_entry(form: Format) -> dict[str, Any]:
    entry: dict[str, Any] = without_defaults(form) | {"reads": list(form.reads)}
    if path := entry.pop("schema_path", None):
        entry["schema"] = path
    return entry


class Commit(NamedTuple):
    """The commit that is checked out in a manifest's folder."""

    id: str
    """The hash, followed by `-dirty` if a file of the release differs from that commit."""
    subject: str


def find_commit(manifest: Path, spec: Spec) -> Commit | None:
    """Returns the commit in the manifest's folder, or None if there is no git, repository or commit."""
    git = partial(_git, manifest)
    try:
        commit, _, subject = git("log", "-1", "--no-show-signature", "--format=%H %s").strip().partition(" ")
        tracked = set(git("ls-tree", "-r", "-z", "--name-only", "HEAD").split("\0"))
        changed = set(git("diff", "-z", "--name-only", "--relative", "HEAD").split("\0"))
    except (OSError, subprocess.CalledProcessError):
        return None
    # A submodule is listed by its folder alone.
    files = [{path, *map(str, Path(path).parents)} for path in (manifest.name, *digests_of(spec))]
    is_clean = all(names & tracked and not names & changed for names in files)
    return Commit(commit if is_clean else f"{commit}-dirty", subject)


def is_behind(manifest: Path, commit: str) -> bool:
    """Returns whether the checked-out commit is an ancestor of another. False if this clone lacks that one."""
    try:
        _git(manifest, "merge-base", "--is-ancestor", "--end-of-options", "HEAD", commit)
        return _git(manifest, "rev-list", "-1", "--end-of-options", f"HEAD..{commit}") != ""
    except (OSError, subprocess.CalledProcessError):
        return False


def _git(manifest: Path, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(manifest.parent), *words]
    return os.fsdecode(subprocess.run(command, capture_output=True, check=True).stdout)
