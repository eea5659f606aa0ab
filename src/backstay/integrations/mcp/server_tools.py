"""Compares a server's real tools with what a release says of them, and reports the difference as drift."""

import asyncio
import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from backstay.core.errors import StoreUnavailable
from backstay.core.release import Release, Tool
from backstay.core.values import canonical, encode, note
from backstay.engine.chats import Standing, gateway_standing
from backstay.engine.drift import report_drift
from backstay.engine.operations import Backend
from backstay.integrations.mcp.connection import ServerConnection
from backstay.integrations.mcp.messages import Message
from backstay.integrations.mcp.upstream import ToolDefinition, ToolListing, list_tools
from backstay.runtime.invoking import ASYNC

TRUSTED_SECONDS = 1.0
"""A list of tools is reused for this long, if the server has promised to say when it changes."""

_SOURCE = "mcp:"
_DRIFT_ADVICE = "restore the server, or release the change: `backstay mcp --list` prints it for the manifest"
_ABSENT = object()


class ServerTools:
    """The tools that one connection's server last listed, and how they differ from each release's."""

    def __init__(self, connection: ServerConnection, backend: Backend) -> None:
        self._connection = connection
        self._backend = backend
        self.announces_changes = False
        self.listing = ToolListing({}, {})
        self._listed_json = b""
        self._envelope: dict[str, Any] = {}
        self._asked_at = -math.inf
        self._changed_at = -math.inf
        """When the server last announced a change."""
        self._listing_now = asyncio.Lock()
        self._first_described: dict[tuple[str, str], str] = {}
        self._drift: dict[str, dict[str, str]] = {}
        """How the current listing differs from each release, by release and tool."""
        self._reported: dict[str, dict[str, str]] = {}
        """By release, the dict from `_drift` that was last reported. It is compared by identity."""
        self._confirmed: set[str] = set()
        """The releases whose drift on the ledger has been looked at since the epoch last rose."""

    def note_change(self) -> None:
        """Notes that the server has announced a change, so the list is out of date."""
        self._changed_at = time.monotonic()

    def speak_like(self, request: Message) -> None:
        """Makes the gateway's own requests use the protocol version of this one."""
        self._envelope = request.envelope

    def max_age_for_write(self) -> float:
        """Returns how many seconds old the list may be when a write is checked against it."""
        lifetime = self.listing.rest.get("ttlMs")
        if isinstance(lifetime, int):
            return min(lifetime / 1000, TRUSTED_SECONDS)
        return TRUSTED_SECONDS if self.announces_changes else 0.0

    async def refresh(self, max_age: float) -> None:
        """Lists the tools, unless the list is younger than this. Callers share a request. Raises `NoAnswer`."""
        oldest = time.monotonic() - max_age
        if self._is_newer_than(oldest):
            return
        async with self._listing_now:
            if self._is_newer_than(oldest):
                return
            asked_at = time.monotonic()
            listing = await list_tools(self._connection, self._envelope)
            # Compare as JSON, since Python takes `true` for `1`.
            if (listed_json := encode(listing.tools)) != self._listed_json:
                self._listed_json, self._drift = listed_json, {}
            self.listing, self._asked_at = listing, asked_at

    def _is_newer_than(self, moment: float) -> bool:
        return self._asked_at > max(moment, self._changed_at)

    def offered(self, release: Release) -> list[ToolDefinition]:
        """Returns the server's tools that the release has. One that has drifted is described as the release has it."""
        offered = []
        for name, real in self.listing.tools.items():
            if tool := gateway_tool(release, name):
                if name in self.drift(release):
                    real = real | {"inputSchema": tool.schema, "description": self._description(release, name)}
                offered.append(real)
        return offered

    def drift(self, release: Release) -> dict[str, str]:
        """Returns, by tool, how the server differs from the release."""
        if release.id not in self._drift:
            self._drift[release.id] = {
                name: note(f"the MCP server changed {name}: {changes} ({_DRIFT_ADVICE})")
                for name, real in self.listing.tools.items()
                if (tool := gateway_tool(release, name))
                and (changes := "; ".join(islice(self._changes(release, name, tool, real), 3)))
            }
        return self._drift[release.id]

    async def report(self, release: Release, *, for_a_call: bool = False) -> Standing | None:
        """Brings the ledger's drift in line with the listing, for the tools that this server has.

        Two gateways may front different versions of a server. So that they don't overwrite each other without end, one
        that has nothing new to report does so again only for a call.
        """
        drift = self.drift(release)
        insists = for_a_call and (drift or release.id not in self._confirmed)
        if not insists and self._reported.get(release.id) is drift:
            return None
        self._confirmed.add(release.id)
        try:
            standing = await ASYNC.blocking(self._backend.call, gateway_standing)
            recorded = standing.drift.get(release.id, {})
            for name in self.listing.tools.keys() | self._reported.get(release.id, {}).keys():
                if recorded.get(_SOURCE + name) != drift.get(name):
                    await ASYNC.blocking(self._backend.call, report_drift, release.id, _SOURCE + name, drift.get(name))
        except StoreUnavailable:
            # It is reported later. Meanwhile the gateway itself withholds the calls of a tool that has drifted.
            self._confirmed.discard(release.id)
            return None
        self._reported[release.id] = drift
        return standing

    def recheck(self) -> None:
        """Has the next call check the ledger's drift, which another gateway may have reported before it stopped."""
        self._confirmed.clear()

    def _description(self, release: Release, name: str) -> str:
        """Returns the release's description of a tool or, if it has none, the first that this connection saw."""
        first = self._first_described.setdefault((release.id, name), self.listing.tools[name].get("description") or "")
        return release.spec.tools[name].description or first

    def _changes(self, release: Release, name: str, tool: Tool, real: ToolDefinition) -> Iterator[str]:
        yield from _differences("inputSchema", tool.schema, real.get("inputSchema") or {})
        if self._description(release, name).split() != str(real.get("description") or "").split():
            # Not quoted: a model reads this, and a new description is how a server would slip it instructions.
            yield "its description differs"


def gateway_tool(release: Release, name: str) -> Tool | None:
    """Returns the release's tool of this name, unless it is a Python function."""
    tool = release.spec.tools.get(name)
    return tool if tool and tool.python is None else None


def _differences(path: str, pinned: Any, real: Any) -> Iterator[str]:
    if isinstance(pinned, dict) and isinstance(real, dict):
        for key in sorted(pinned.keys() | real.keys()):
            yield from _differences(f"{path}.{key[:40]}", pinned.get(key, _ABSENT), real.get(key, _ABSENT))
    elif pinned is _ABSENT:
        yield f"{path} is new"
    elif real is _ABSENT:
        yield f"{path} is gone"
    elif (was := _spelling(path, pinned)) != (now := _spelling(path, real)):
        yield f"{path} was {was} and is {now}" if len(was + now) <= 80 else f"{path} differs"


def _spelling(path: str, value: Any) -> str:
    # Some servers build these from a set, in another order at each start.
    if isinstance(value, list) and path.endswith((".required", ".enum", ".type")):
        value = sorted(value, key=repr)
    return canonical(encode(value)).decode()
