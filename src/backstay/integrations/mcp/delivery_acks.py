"""Telling the ledger which writes' answers reached the client. One that didn't is given to the next equal call."""

import asyncio

from backstay.engine.gateway import note_delivery
from backstay.engine.operations import Backend
from backstay.runtime.invoking import ASYNC


class DeliveryAcks:
    """Collects which answers were delivered, and records that in the ledger."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._unrecorded: dict[str, bool] = {}
        self._recording = asyncio.Lock()

    def note(self, effect: str, delivered: bool) -> None:
        """Notes whether an answer was delivered. It is recorded before the next write is decided."""
        self._unrecorded[effect] = delivered

    async def record(self) -> None:
        if not self._unrecorded:
            return
        async with self._recording:
            for effect, delivered in list(self._unrecorded.items()):
                await ASYNC.blocking(self._backend.call, note_delivery, effect, delivered)
                if self._unrecorded[effect] == delivered:
                    del self._unrecorded[effect]
