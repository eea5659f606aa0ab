"""What one holder of a run has seen, which tells a deliberate repeat from a retry."""

import threading
import time
from collections.abc import Collection, Iterable
from itertools import chain, islice

from msgspec import Struct

from backstay.core.calls import Outcome
from backstay.core.runs import Earlier

_SUCCESSES_NAMED = 20
"""One unseen success is enough to hold a call, so a long run's retry names only a few."""


class UnconfirmedEffect(Struct, frozen=True):
    intent_id: str
    release: str
    slot: str


class CallTracker:
    """A keyless slot is `FINGERPRINT.ORDINAL`: the lowest ordinal that is neither seen to succeed nor open.

    A keyed slot is `FINGERPRINT:DIGEST`, and never counts up.
    """

    def __init__(self, turn: int, earlier: list[Earlier]) -> None:
        self._lock = threading.Lock()
        self._turn = turn
        self._earlier = earlier
        self._turn_of: dict[str, int] = {}
        # Sets of ordinals, as bits.
        self._seen: dict[str, int] = {}
        self._open: dict[str, int] = {}
        # By tool, then by slot.
        self._unseen: dict[str, dict[str, UnconfirmedEffect]] = {}
        self._unknown: dict[str, dict[str, UnconfirmedEffect]] = {}
        self._sending: dict[str, dict[str, tuple[float, UnconfirmedEffect]]] = {}
        self._by_step: dict[tuple[str, int], list[str]] = {}
        for effect in sorted(earlier, key=lambda effect: effect.turn):
            doubts = self._unseen if effect.outcome == Outcome.SUCCEEDED else self._unknown
            doubts.setdefault(effect.tool, {})[effect.slot] = UnconfirmedEffect(effect.id, effect.release, effect.slot)
            # A replay covers every turn, and a call is matched with the latest that made it.
            fingerprint = effect.slot.partition(".")[0]
            self._turn_of[fingerprint] = effect.turn
            self._by_step.setdefault((fingerprint, effect.checkpoint), []).append(effect.slot)

    def claim(self, fingerprint: str, step: int | None = None) -> str:
        """If the model's step that planned this call has already made it, it is that call, seen or not."""
        with self._lock:
            opened = self._open.get(fingerprint, 0)
            if step is not None and (made := self._by_step.get((fingerprint, step))):
                slot = made.pop()
                self._open[fingerprint] = opened | 1 << int(slot.partition(".")[2])
                return slot
            taken = opened | self._seen.get(fingerprint, 0)
            lowest_free = ~taken & (taken + 1)
            self._open[fingerprint] = opened | lowest_free
        return f"{fingerprint}.{lowest_free.bit_length() - 1}"

    def prefer(self, slot: str, step: int) -> None:
        """Of two equal calls of a step, one may be made again alone. It is the one that still waits."""
        with self._lock:
            if made := self._by_step.get((slot.partition(".")[0], step)):
                made.append(slot)

    def turn_of(self, slot: str) -> int:
        return self._turn_of.get(slot.partition(".")[0], self._turn) if self._turn_of else self._turn

    def sending(self, tool: str, doubt: UnconfirmedEffect, timeout: float) -> None:
        with self._lock:
            self._sending.setdefault(tool, {})[doubt.slot] = (time.monotonic() + timeout, doubt)

    def close(self, tool: str, slot: str, outcome: Outcome | None, unknown: UnconfirmedEffect | None = None) -> None:
        """The caller has its answer. With no outcome it got an exception, and has seen nothing."""
        with self._lock:
            sent = self._sending[tool].pop(slot, None) if tool in self._sending else None
            if outcome == Outcome.SUCCEEDED:
                self._see(tool, slot)
            elif outcome in (Outcome.FAILED, Outcome.NOT_SENT):
                self._unknown.get(tool, {}).pop(slot, None)
            elif doubt := unknown or (sent[1] if sent and outcome is None else None):
                self._unknown.setdefault(tool, {})[doubt.slot] = doubt
            fingerprint, _, ordinal = slot.partition(".")
            if ordinal and (rest := self._open.pop(fingerprint, 0) & ~(1 << int(ordinal))):
                self._open[fingerprint] = rest

    def unconfirmed_effects(self, tool: str) -> list[UnconfirmedEffect]:
        """The effects that a new call of this tool might be a reworded retry of."""
        with self._lock:
            doubts: list[UnconfirmedEffect] = []
            if self._unknown or self._unseen:
                doubts += self._unknown.get(tool, {}).values()
                doubts += islice(self._unseen.get(tool, {}).values(), _SUCCESSES_NAMED)
            if sending := self._sending.get(tool):
                now = time.monotonic()
                for deadline, doubt in sending.values():
                    if deadline > now:
                        break
                    doubts.append(doubt)
            return doubts

    def in_doubt(self) -> dict[str, tuple[str, str]]:
        """Tool and slot, by intent id."""
        with self._lock:
            return {
                doubt.intent_id: (tool, slot)
                for by_tool in (self._unseen, self._unknown)
                for tool, doubts in by_tool.items()
                for slot, doubt in doubts.items()
            }

    def accept(self, effects: Iterable[tuple[str, str]]) -> None:
        with self._lock:
            for tool, slot in effects:
                self._see(tool, slot)

    def not_seen(self) -> list[str]:
        """The slots that a save made now must not vouch for."""
        with self._lock:
            slots = [*chain(*self._unseen.values(), *self._unknown.values(), *self._sending.values())]
            for fingerprint, opened in self._open.items():
                slots += [f"{fingerprint}.{bit}" for bit in range(opened.bit_length()) if opened >> bit & 1]
            return slots

    def resume(self, revision: int, not_seen: Collection[str]) -> None:
        """Takes over what the holder who made that save had seen by then."""
        self.accept(
            (effect.tool, effect.slot)
            for effect in self._earlier
            if effect.checkpoint < revision and effect.slot not in not_seen
        )

    def accept_answered(self, fingerprints: Collection[str], step: int) -> None:
        """The model is shown a success of each of these calls, which it made at this step."""
        self.accept(
            (effect.tool, effect.slot)
            for effect in self._earlier
            if effect.outcome == Outcome.SUCCEEDED
            and effect.checkpoint <= step
            and effect.slot.partition(".")[0].partition(":")[0] in fingerprints
        )

    def _see(self, tool: str, slot: str) -> None:
        if self._unseen or self._unknown:
            self._unseen.get(tool, {}).pop(slot, None)
            self._unknown.get(tool, {}).pop(slot, None)
        fingerprint, _, ordinal = slot.partition(".")
        if ordinal:
            self._seen[fingerprint] = self._seen.get(fingerprint, 0) | 1 << int(ordinal)
