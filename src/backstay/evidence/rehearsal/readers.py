"""Runs a release's readers, and the bridges to it, in a contained worker on copies of records."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import msgspec

from backstay.core.canonical import digest_bytes
from backstay.core.checks import Check
from backstay.core.errors import InvalidInput, Refused
from backstay.core.release import Bundle, Contract, Format, Spec
from backstay.core.stored import KINDS, NOUNS, PROVES_NOTHING, Bridge, FormatCheck, Reading, RecordToRead, format_of
from backstay.core.values import to_text
from backstay.engine.loading import CodeLoader
from backstay.engine.processes.release_process import Checkout
from backstay.engine.readers import rejection
from backstay.evidence.contained.guard import ANY_PROGRAM
from backstay.evidence.probes.running import rehearsal_worker
from backstay.evidence.rehearsal.bridging import BridgeRunner
from backstay.manifest.checks import check_path
from backstay.manifest.secrets import runtime_secrets

PLACEHOLDER = "backstay-rehearsal-placeholder"
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/@:]*:[^/@]*@")
_PAGE_SECONDS = 300.0
_KNOWN_BAD = ('{"backstay": "no release wrote this"}', '"no release wrote this"')


def _without_secrets(spec: Spec) -> dict[str, str]:
    """Returns the caller's environment, which a module may need on import, with placeholders for any secret."""
    settings = {
        name: PLACEHOLDER if _SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value) else value
        for name, value in without_tool_credentials(spec).items()
    }
    return settings | dict.fromkeys(runtime_secrets(spec.runtime), PLACEHOLDER)


def without_tool_credentials(spec: Spec) -> dict[str, str]:
    """Returns the caller's environment, less the store and the tools' credentials.

    It keeps the runtime's credentials, which may be needed to open the runtime's own state.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BACKSTAY_")}
    return inherited | {name: PLACEHOLDER for tool in spec.tools.values() for name in tool.credentials}


class ReaderProcess(AbstractContextManager["ReaderProcess"]):
    """A contained worker on a checkout of the release. Its process starts when it is first asked something."""

    def __init__(self, release: str, bundle: Bundle) -> None:
        self.release = release
        self.bundle = bundle
        self.spec = bundle.spec
        self._exits = ExitStack()
        self._installed: set[str] = set()

    def __enter__(self) -> Self:
        self.worker = self._exits.enter_context(
            rehearsal_worker(self.bundle, _without_secrets(self.spec), [ANY_PROGRAM])
        )
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def has(self, bridge: Bridge) -> bool:
        """Says whether the bridge's files are installed."""
        return bridge.digest in self._installed

    def install(self, bridge: Bridge, files: dict[str, bytes]) -> None:
        """Writes a bridge's files beside the checkout."""
        for path, content in files.items():
            check_path(path)
            file = _folder_of(self.worker.root, bridge.digest) / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        self._installed.add(bridge.digest)

    def read(self, records: list[RecordToRead], bridges: list[Bridge]) -> list[Reading]:
        """Tries records of one kind. One that the release reads unchanged gets a reading only if it had one."""
        answer = self.worker.call(f"{__name__}:_read", self.release, records, bridges, timeout=_PAGE_SECONDS)
        return msgspec.convert(answer, list[Reading])

    def check_can_fail(self, kind: str) -> list[Check]:
        """Returns a warning if the reader accepts a record that no release wrote."""
        if self.worker.call(f"{__name__}:_rejects_nonsense", kind):
            return []
        detail = f"the reader of a {NOUNS[kind]} accepts {_KNOWN_BAD[0]}, so it {PROVES_NOTHING}"
        return [Check("reader", "warning", detail, "Make it raise on a record that the release can't use.")]


def _folder_of(checkout: Path, digest: str) -> Path:
    return checkout.with_name("bridges") / digest_bytes(digest.encode())[-16:]


def _reader(child: Checkout, kind: str) -> Callable[[Any], Any] | None:
    reference = format_of(child.spec, kind).reader if kind in KINDS else None
    return child.loader.contract_function(child.spec, reference) if reference else None


def _rejects_nonsense(child: Checkout, kind: str) -> bool:
    reader = _reader(child, kind)
    return bool(reader and any(rejection(reader, body, "") for body in _KNOWN_BAD))


def _read(child: Checkout, release: str, records: Any, bridges: Any) -> list[Reading]:
    page = msgspec.convert(records, list[RecordToRead])
    reader = _reader(child, page[0].record.kind)
    converters = {
        bridge.version: BridgeRunner(
            bridge,
            _load(child.root, bridge.digest, bridge.function),
            declared := _declared(child.spec, release, bridge),
            partial(_objection, declared, reader),
            [pending.record.body for pending in page if pending.record.version == bridge.version],
        )
        for bridge in msgspec.convert(bridges, list[Bridge])
    }
    readings = []
    for pending in page:
        record = pending.record
        said = reader and not pending.problem and rejection(reader, record.body, release)
        if (pending.problem or said) and record.version in converters:
            readings.append(converters[record.version].reading(record))
        elif said:
            readings.append(Reading(record.kind, record.run, record.stamp, "rejected", None, said))
        elif pending.has_reading:
            readings.append(Reading(record.kind, record.run, record.stamp, "read"))
    return readings


def _declared(spec: Spec, release: str, bridge: Bridge) -> FormatCheck:
    return FormatCheck(
        release, Format(schema=spec.tools[bridge.tool].schema) if bridge.tool else format_of(spec, bridge.kind)
    )


def _objection(declared: FormatCheck, reader: Callable[[Any], Any] | None, value: Any) -> str | None:
    return declared.mismatch(value) or (rejection(reader, to_text(value), declared.release) if reader else None)


@cache
def _load(checkout: Path, digest: str, reference: str) -> Callable[[Any], Any]:
    folder = _folder_of(checkout, digest)
    code = {file.relative_to(folder).as_posix(): digest_bytes(file.read_bytes()) for file in folder.rglob("*.py")}
    try:
        return CodeLoader(folder).contract_function(Spec("bridge", {}, contract=Contract(code=code)), reference)
    except Refused as error:
        raise InvalidInput(f"the bridge {reference} can't be loaded: {error.message.partition(': ')[2]}") from None
