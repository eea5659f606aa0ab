"""Reaching an agent's operations, in process or over HTTP."""

import getpass
import os
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.values import checked_name
from backstay.engine.operations import Backend, Context, LocalBackend
from backstay.engine.processes.eval_scope import EVAL_STORE as EVAL_STORE
from backstay.engine.processes.eval_scope import join_eval
from backstay.manifest.reading import check_name
from backstay.store import open_store

TOKEN = "BACKSTAY_TOKEN"


def store_url(manifest: Path | None, url: str | None = None) -> str:
    """Returns an eval's scratch store, else the given URL, else `BACKSTAY_URL`, else the store beside the manifest."""
    join_eval()
    if url := os.environ.get(EVAL_STORE) or url or os.environ.get("BACKSTAY_URL"):
        return url
    if manifest is None:
        raise InvalidInput(
            "there is no backstay.yaml in this folder or above it, and BACKSTAY_URL is not set",
            hint="Go to the agent's folder, set BACKSTAY_URL, or draft a manifest with `backstay init`.",
        )
    return str(manifest.parent / ".backstay" / "backstay.db")


def is_server(url: str) -> bool:
    """Whether the URL is that of a Backstay server, and not of a store."""
    return url.lower().startswith(("http://", "https://"))


def open_backend(agent: str, url: str, token: str | None = None, *, for_workers: bool = False) -> Backend:
    """Opens the store or the server at this URL."""
    check_name(agent)
    if is_server(url):
        from backstay.client.backend import HttpBackend

        return HttpBackend(agent, url, os.environ.get(TOKEN, "") if token is None else token)
    return LocalBackend(Context(open_store(url, for_workers=for_workers), agent, local_actor()))


def local_actor() -> str:
    """Returns the name under which the ledger records this user, when no token gives one."""
    try:
        return checked_name(os.environ.get("BACKSTAY_ACTOR") or getpass.getuser(), "BACKSTAY_ACTOR")
    except (KeyError, OSError):
        # Containers often run as a user that has no name.
        return "unknown"
