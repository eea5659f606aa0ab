"""The checkout that a supervised process runs in. Whatever isn't a release's own content is never thrown away."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.release import Bundle, Spec
from backstay.manifest.checkout import checkout, digests_of, files_of, manifest_text
from backstay.manifest.openclaw import read_config
from backstay.manifest.reading import MANIFEST_NAME
from backstay.runtime.live_files import LiveFiles, digest_of

Contents = Collection[tuple[str, str]]
"""Pairs of a path and a digest, for the files that some release holds."""


class CheckoutInfo(Record, frozen=True):
    """What is kept in a file beside a checkout, for `backstay drift`."""

    agent: str
    release: str
    mounts: dict[str, str] = {}
    in_use: bool = True


def home_of(project: Path) -> Path:
    """Returns the folder of a project's checkouts. That of a read-only project is among the temporary files."""
    own = project / ".backstay"
    if os.access(own if own.exists() else project, os.W_OK):
        return own / "exec"
    private = Path(tempfile.gettempdir()).resolve() / f"backstay-{os.getuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    # The name can be guessed, and whoever can write there decides what code is run.
    if (found := private.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise Refused(f"{private} is not private to this user", hint="Remove it, or set TMPDIR to another folder.")
    return private / hashlib.sha256(bytes(project)).hexdigest()[:16]


def contents_of(specs: Iterable[Spec]) -> Contents:
    """Returns the files that these releases hold."""
    return {item for spec in specs for item in digests_of(spec).items()}


def read_info(root: Path) -> CheckoutInfo:
    """Reads the file beside a checkout."""
    try:
        return msgspec.json.decode(_info_file(root).read_bytes(), type=CheckoutInfo)
    except (OSError, msgspec.DecodeError):
        raise InvalidInput(f"{root} is not a checkout that `backstay exec` made") from None


def checkouts_in(project: Path) -> list[Path]:
    """Returns a project's checkouts, newest first."""
    files = sorted(home_of(project).glob("*.json"), key=lambda file: file.stat().st_mtime, reverse=True)
    return [file.with_suffix("") for file in files if file.with_suffix("").is_dir()]


def _info_file(root: Path) -> Path:
    return root.with_name(f"{root.name}.json")


class ServingFolder:
    """A release's files in a folder of their own, with links to the folders that outlive it."""

    def __init__(self, root: Path, info: CheckoutInfo, bundle: Bundle) -> None:
        self.root = root
        self.info = info
        self.bundle = bundle
        self.spec = bundle.spec
        self._digests = digests_of(self.spec)
        self.files = LiveFiles(root, self._digests, self.spec.runtime.watch)

    @classmethod
    def create(cls, project: Path, release: str, bundle: Bundle) -> "ServingFolder":
        """Checks a release out into a new folder."""
        home = home_of(project)
        home.parent.mkdir(mode=0o700, exist_ok=True)
        home.mkdir(mode=0o700, exist_ok=True)
        (home / ".gitignore").write_text("*\n")
        root = Path(tempfile.mkdtemp(prefix=f"{release}-", dir=home))
        try:
            checkout(bundle, root)
        except BaseException:
            shutil.rmtree(root)
            raise
        return cls(root, CheckoutInfo(bundle.spec.agent, release), bundle)

    def mount(self, mounts: dict[str, Path], released: Contents) -> None:
        """Links the persistent folders in, and puts the release's files in them. An edit there stays, as drift."""
        for folder, target in mounts.items():
            target.mkdir(parents=True, exist_ok=True)
            link = self.root / folder
            shutil.rmtree(link, ignore_errors=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target, target_is_directory=True)
        self._save_info(replace(self.info, mounts={folder: str(target) for folder, target in mounts.items()}))
        earlier = {path for path, _ in released if self._is_mounted(path) and path not in self._digests}
        self._restore_files(
            path
            for path in (*self.files.changes(), *earlier)
            if not os.path.lexists(self.root / path) or (path, digest_of(self.root / path)) in released
        )

    def restore(self) -> tuple[dict[str, str], Path | None]:
        """Undoes the drift. Returns it, and where the edits are kept."""
        changes = self.files.changes()
        edits = [path for path, change in changes.items() if change != "removed"]
        kept = None
        if edits:
            kept = Path(tempfile.mkdtemp(prefix=time.strftime("edits-%Y%m%d-%H%M%S-"), dir=self.root.parent))
            for path in edits:
                (kept / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.root / path, kept / path)
        self._restore_files(changes)
        return changes, kept

    def retire(self, released: Contents, *, undo: bool) -> bool:
        """Removes the checkout, unless it holds something that no release does. Returns whether it was kept.

        `undo` takes the edits out of the persistent folders.
        """
        changes = self.files.changes()
        edited = any((path, digest_of(self.root / path)) not in released for path in changes)
        if not edited and not self._has_other_files(released):
            self.remove()
            return False
        with tempfile.TemporaryDirectory(dir=self.root.parent) as scratch:
            self._copy(self._mounted_files(), Path(scratch))
            if undo:
                self._restore_files(filter(self._is_mounted, changes))
            for folder in self.info.mounts:
                if (self.root / folder).is_symlink():
                    (self.root / folder).unlink()
            shutil.copytree(scratch, self.root, dirs_exist_ok=True)
        self._save_info(replace(self.info, mounts={}, in_use=False))
        return True

    def remove(self) -> None:
        """Deletes the checkout, but not the persistent folders."""
        shutil.rmtree(self.root, ignore_errors=True)
        _info_file(self.root).unlink(missing_ok=True)

    def capture(self) -> Bundle:
        """Builds a release from the live files, as any other is built: a secret in one is refused."""
        from backstay.manifest.build import build_bundle

        removed = {path for path, change in self.files.changes().items() if change == "removed"}
        spec = replace(
            self.spec,
            files={path: digest for path, digest in self.spec.files.items() if path not in removed},
            prompts={name: prompt for name, prompt in self.spec.prompts.items() if prompt.path not in removed},
        )
        with tempfile.TemporaryDirectory(prefix="backstay-") as scratch:
            copy = Path(scratch).resolve()
            self._copy(self._own_files(), copy, follow_links=False)
            self._copy(self._mounted_files(), copy)
            (copy / MANIFEST_NAME).unlink(missing_ok=True)
            try:
                (copy / MANIFEST_NAME).write_text(manifest_text(_as_configured(spec, copy)), encoding="utf-8")
                return build_bundle(copy / MANIFEST_NAME)
            except InvalidInput as error:
                raise InvalidInput(error.message.replace(str(copy), str(self.root)), hint=error.hint) from None

    def _save_info(self, info: CheckoutInfo) -> None:
        self.info = info
        _info_file(self.root).write_bytes(msgspec.json.encode(info))

    def _is_mounted(self, path: str) -> bool:
        return any(path.startswith(f"{folder}/") for folder in self.info.mounts)

    def _restore_files(self, paths: Iterable[str]) -> None:
        contents = files_of(self.bundle)
        for path in list(paths):
            file = self.root / path
            if path not in contents:
                file.unlink(missing_ok=True)
                continue
            file.parent.mkdir(parents=True, exist_ok=True)
            # Replace it in one step, because the process may be reading it.
            whole = file.with_name(f".{file.name}.{os.getpid()}")
            whole.write_bytes(contents[path])
            whole.chmod(0o755 if contents[path].startswith(b"#!") else 0o644)
            whole.replace(file)

    def _own_files(self) -> list[Path]:
        """Returns the checkout's files, less the persistent folders and what can't be copied, such as a socket."""
        found = []
        for folder, inner, names in os.walk(self.root):
            inner[:] = [name for name in inner if name != "__pycache__"]
            found += [file for name in names if (file := Path(folder, name)).is_file()]
        return found

    def _has_other_files(self, released: Contents) -> bool:
        paths = {file.relative_to(self.root).as_posix() for file in self._own_files()}
        others = paths - {*self._digests, MANIFEST_NAME}
        # Compare by content alone, since a runtime may keep a backup of its config.
        digests = {digest for _, digest in released}
        return any(digest_of(self.root / path) not in digests for path in others)

    def _mounted_files(self) -> list[Path]:
        """Returns the release's part of the persistent folders."""
        paths = filter(self._is_mounted, (*self._digests, *self.files.added()))
        return [self.root / path for path in paths if (self.root / path).is_file()]

    def _copy(self, files: list[Path], folder: Path, *, follow_links: bool = True) -> None:
        for file in files:
            copy = folder / file.relative_to(self.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, copy, follow_symlinks=follow_links)


def _as_configured(spec: Spec, root: Path) -> Spec:
    """Returns the spec with the settings that its OpenClaw config decides."""
    if spec.runtime.openclaw:
        for key, value in read_config(root / spec.runtime.openclaw).literal_settings().items():
            component, _, name = key.partition(".")
            spec = replace(spec, **{component: replace(getattr(spec, component), **{name: value})})
    return spec
