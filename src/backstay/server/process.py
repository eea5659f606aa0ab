"""What `serve` does to its own process before it listens."""

import gc
import os
from urllib.parse import quote, urlsplit

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def take_out_of_the_environment(url: str) -> str:
    """Leaves no way into the store for a release's code to inherit, and returns a URL that needs none of it."""
    password = os.environ.get("PGPASSWORD") if url.startswith("postgres") else None
    for name, value in list(os.environ.items()):
        if name.startswith("BACKSTAY_") or value == url or (password and name == "PGPASSWORD"):
            del os.environ[name]
    if password and "password=" not in url and not urlsplit(url).password:
        return f"{url}{'&' if '?' in url else '?'}password={quote(password, safe='')}"
    return url


def collect_garbage_less_often() -> None:
    """Parsing large arguments makes thousands of objects, and by default that starts dozens of collections."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
