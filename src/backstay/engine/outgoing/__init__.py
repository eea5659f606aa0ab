"""Watches what leaves the process while a write's tool runs, so that its outcome rests on evidence.

`watch` holds one call's record, and `conclusion` turns it into an outcome. `http`, `mail`, `databases`, `system` and
`threads` each observe a channel, and `reach` looks for channels that none of them can see. Nothing is installed until
the first write is sent.
"""

from backstay.engine.outgoing.watch import WATCH, Stopped, Watch

__all__ = ["WATCH", "Stopped", "Watch"]
