"""Finds the workspace, browser profile, network policy and state path that this process really has.

Nothing here reads the manifest: a value comes from the code that opens the thing, or from a running browser.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from backstay.core.errors import InvalidInput, Refused
from backstay.core.release import Environment
from backstay.core.workers import environment_differences
from backstay.engine.current import SENDING

Value = str | os.PathLike[str]
Source = Value | Callable[[], Value | None]

# Where Playwright, Puppeteer and chromedriver keep a profile that is thrown away with the browser.
_THROWAWAY = ("playwright_", "puppeteer_dev_", ".org.chromium.", ".com.google.", "scoped_dir", "rust_mozprofile")
# Chromium rewrites its command line as one string, in which a path may hold spaces too.
_BETWEEN_ARGUMENTS = re.compile(r"\0| (?=--|[a-z]+:)")

_sources: dict[str, Source] = {}
_mock_profile: list[Path] = []
_revision = 0


def attest(
    *,
    workspace: Source | None = None,
    browser_profile: Source | None = None,
    network: Source | None = None,
    state_path: Source | None = None,
) -> None:
    """Says what this process has opened. Give it the very value that the code uses, or a function that reads it.

    Inside a tool it raises `Refused` if the release has another, before the tool can act on the wrong one.
    """
    global _revision
    given = {"workspace": workspace, "browser_profile": browser_profile, "network": network, "state_path": state_path}
    sources = checked_sources({part: source for part, source in given.items() if source is not None})
    _sources.update(sources)
    _revision += 1
    if sending := SENDING.get():
        held = Environment(**{part: _read(part, source) for part, source in sources.items()})
        if differences := environment_differences(held, sending.spec.environment):
            raise Refused(f"this worker can't serve the release: {'; '.join(differences)}")


def checked_sources(given: Mapping[str, Source]) -> dict[str, Source]:
    """Validates the parts of an environment, and resolves those that are paths."""
    for part, source in given.items():
        if part not in Environment.__struct_fields__:
            raise InvalidInput(f"environment has no {part}; it has {', '.join(Environment.__struct_fields__)}")
        if not (isinstance(source, str | os.PathLike) or callable(source)):
            raise InvalidInput(f"{part} is a name, a path or a function that gives one, not {type(source).__name__}")
    # A path is resolved once: moving a link afterwards doesn't change what the process has open.
    return {part: source if callable(source) else _read(part, source) or "" for part, source in given.items()}


def revision() -> int:
    """Returns a number that rises whenever something is attested."""
    return _revision


def observe(given: Mapping[str, Source], wanted_profiles: Sequence[str]) -> Environment:
    """Returns the environment now. What `attest` said outranks `given`, and a running browser outranks both."""
    held = {part: _read(part, source) for part, source in {**given, **_sources}.items()}
    running = [path.as_posix() for path in (*_mock_profile, *(_running_profiles() if wanted_profiles else ()))]
    if running:
        wanted = [Environment(browser_profile=profile) for profile in wanted_profiles]

        def is_wanted(profile: str) -> bool:
            return any(not environment_differences(Environment(browser_profile=profile), one) for one in wanted)

        # One browser on the wrong profile is enough, whatever the others have.
        held["browser_profile"] = min(running, key=is_wanted)
    return Environment(**held)


def _read(part: str, source: Source) -> str | None:
    try:
        value = source() if callable(source) else source
        if value is None:
            return None
        text = os.fspath(value)
        is_path = part != "network" and (not isinstance(value, str) or "/" in text)
        return _real(text).as_posix() if is_path and "://" not in text else text
    except Exception as error:
        # It fits no release: a worker that can't tell what it has must not pass for one that has the right thing.
        return f"unreadable ({type(error).__name__})"


def _real(path: str) -> Path:
    """Resolves a path. Links are followed, since a link such as `profiles/current` is just what goes stale."""
    return Path(path).expanduser().resolve()


def saw_profile(profile: Path | None) -> None:
    """Notes the profile of the mock browser, which then counts as a running browser's."""
    if profile:
        _mock_profile[:] = [profile]


def profile_in(arguments: Sequence[str], folder: Path = Path()) -> Path | None:
    """Returns the profile on a Chromium or Firefox command line."""
    flags = {name.lstrip("-"): value for name, _, value in (argument.partition("=") for argument in arguments)}
    named = flags.get("user-data-dir")
    if not named and arguments and "firefox" in arguments[0]:
        named = next((value for flag, value in pairwise(arguments) if flag in ("-profile", "--profile")), None)
    if not named or Path(named).name.startswith(_THROWAWAY):
        return None
    inner = flags.get("profile-directory", "Default")
    return _real(str(folder / Path(named).expanduser() / ("" if inner == "Default" else inner)))


def _running_profiles() -> Iterator[Path]:
    """Yields the profiles of the browsers that descend from this process. Only Linux shows them."""
    for process in _descendants(Path("/proc/self")):
        with suppress(OSError):
            arguments = _BETWEEN_ARGUMENTS.split(os.fsdecode((process / "cmdline").read_bytes()))
            if profile := profile_in(arguments, process / "cwd"):
                yield profile


def _descendants(process: Path) -> Iterator[Path]:
    with suppress(OSError):
        for listing in process.glob("task/*/children"):
            with suppress(OSError):
                for child in listing.read_text().split():
                    yield process.parent / child
                    yield from _descendants(process.parent / child)
