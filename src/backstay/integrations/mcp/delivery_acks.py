"""Telling the ledger which writes' answers reached the client. One that didn't is given to the next equal call."""

import asyncio

from backstay.engine.gateway import note_heard
from backstay.engine.operations import Backend
from backstay.runtime.invoking import ASYNC


class DeliveryAcks:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._unrecorded: dict[str, bool] = {}
        self._recording = asyncio.Lock()

    def note(self, effect: str, heard: bool) -> None:
        """It is recorded before the next write is decided."""
        self._unrecorded[effect] = heard

    async def record(self) -> None:
        if not self._unrecorded:
            return
        async with self._recording:
            for effect, heard in list(self._unrecorded.items()):
                await ASYNC.blocking(self._backend.call, note_heard, effect, heard)
                if self._unrecorded[effect] == heard:
                    del self._unrecorded[effect]
