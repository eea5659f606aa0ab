"""Watches what leaves the process while a write's tool runs, so that its outcome rests on evidence.

`watch` holds one call's record. `http`, `mail`, `postgres`, `sqlite`, `system` and `threads` each observe a channel.
`bodies` reads requests and mail, and `statements` reads SQL. `reach` looks for channels that none of them can see.
Nothing is installed until the first write is sent.
"""

from backstay.engine.outgoing.watch import WATCH, Stopped, Watch

__all__ = ["WATCH", "Stopped", "Watch"]
