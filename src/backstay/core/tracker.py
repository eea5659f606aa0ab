"""Builds every call, and tells a retry from a deliberate repeat.

A keyless write has the slot `FINGERPRINT.ORDINAL`, and a keyed one `FINGERPRINT:DIGEST`. A run's ledger has one intent
for each turn and slot, so a call that is given an earlier effect's turn and slot is its retry. An effect is *confirmed*
once its caller is known to have seen it succeed. Only then does an equal call get the next ordinal, and is sent again.

The tracker does no I/O and reads no clock. Each entry point only reports to it what was delivered.
"""

import threading
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from itertools import chain, islice
from typing import NamedTuple

from msgspec import Struct

from backstay.core.calls import Call, CallForm, Outcome, PlannedAt, Result, StepCheckpoint
from backstay.core.release import Release
from backstay.core.runs import EarlierWrite, Entered

_SUCCESSES_NAMED = 20
"""One unconfirmed success is enough to hold a call, so the retry of a long run names only the latest few."""

_Position = tuple[int, str]
"""A turn and a slot."""


class Caller(Struct, frozen=True):
    """Who makes a tracker's calls."""

    run: str
    holder: str
    worker: str
    release: Release
    tenant: str | None


class ModelCall(NamedTuple):
    """Where a call stands in a model's answer."""

    id: str
    checkpoint: StepCheckpoint | None
    message: Hashable = None
    """Tells apart the answers of a sub-agent, which all have the step of its caller."""


class CallTracker:
    """Knows which of a run's effects one caller has seen. It is safe to share between threads."""

    def __init__(self, caller: Caller, entered: Entered) -> None:
        self.turn = entered.turn
        self.step = entered.saves
        """Counts the caller's saves, or its model's steps."""
        self.delivered_late: set[str] = set()
        """Confirmed effects that the ledger still takes for undelivered, because they were once unknown."""
        self._caller = caller
        self._lock = threading.Lock()
        self._rekeyed = set(entered.rekeyed)
        self._earlier: list[EarlierWrite] = []
        self._undelivered: set[str] = set()
        # By turn and fingerprint, the ordinals that were confirmed and those in use by a call, each as one bit.
        self._confirmed: dict[tuple[int, str], int] = {}
        self._open: dict[tuple[int, str], int] = {}
        # By tool and position: unseen successes, unknown effects, and the deadline and id of each running write.
        self._unseen: dict[str, dict[_Position, EarlierWrite]] = {}
        self._unknown: dict[str, dict[_Position, str]] = {}
        self._sending: dict[str, dict[_Position, tuple[float, str]]] = {}
        # By fingerprint, the positions that an equal call retries, in order.
        self._to_retry: dict[str, dict[_Position, None]] = {}
        # By fingerprint and step, the position of what an earlier holder made.
        self._made_at_step: dict[tuple[str, int], _Position] = {}
        # By fingerprint and model message, the id and position of the first such call.
        self._first_in_message: dict[Hashable, tuple[str, _Position | None]] = {}
        if entered.earlier:
            self._start_from(entered.earlier)

    def _start_from(self, earlier: list[EarlierWrite]) -> None:
        """Takes in the writes of the run's earlier holders, none of which this caller has seen."""
        self._earlier = [effect for effect in earlier if effect.may_stand]
        self._undelivered = {effect.id for effect in self._earlier if not effect.delivered}
        for effect in self._earlier:
            position = (effect.turn, effect.slot)
            if effect.outcome == Outcome.SUCCEEDED:
                self._unseen.setdefault(effect.tool, {})[position] = effect
            else:
                self._unknown.setdefault(effect.tool, {})[position] = effect.id
            if effect.turn <= self.turn:
                self._made_at_step[_split(effect.slot)[0], effect.checkpoint] = position
        # An approval that was asked for in an earlier turn is taken up too, unless an effect comes first.
        carried = [effect for effect in earlier if not effect.may_stand and effect.counts_in([self.turn])]
        for effect in [*sorted(self._earlier, key=lambda effect: (effect.turn, _split(effect.slot))), *carried]:
            self._to_retry.setdefault(_split(effect.slot)[0], {})[effect.turn, effect.slot] = None

    def build(
        self,
        token: str,
        name: str,
        form: CallForm,
        now: float,
        source: ModelCall | PlannedAt | None = None,
        *,
        plan_only: bool = False,
        stutter: bool = False,
    ) -> Call:
        """Returns the call for the fence. A write's slot stays open until `answered` or `release` is called.

        `stutter` is for an entry point that sees no model messages: it says that an equal call was made at once.
        """
        caller = self._caller
        planned, step = source, None
        if isinstance(planned, ModelCall):
            checkpoint = planned.checkpoint
            planned = checkpoint.planned_at if checkpoint else None
            if checkpoint and (checkpoint.run, checkpoint.turn) == (caller.run, self.turn):
                step = checkpoint.step
        turn, slot = self.turn, None
        unconfirmed: tuple[str, ...] = ()
        tool = caller.release.spec.tools.get(name)
        if tool and tool.effect == "write" and not form.problem:
            identity = form.fingerprint if form.key is None else f"{form.fingerprint}:{form.digest}"
            with self._lock:
                message_step = None
                if isinstance(source, ModelCall):
                    message_step = step if source.message is None else None
                    (turn, slot), stutter = self._position_in_message(identity, source, message_step, plan_only)
                else:
                    turn, slot = self._next_position(identity)
                if bit := _split(slot)[1]:
                    self._open[turn, identity] = self._open.get((turn, identity), 0) | bit
                unconfirmed = self._might_be_reworded(name, form.key is not None, now, message_step)
        return Call(
            token=token,
            run=caller.run,
            holder=caller.holder,
            worker=caller.worker,
            release=caller.release.id,
            tenant=caller.tenant,
            tool=name,
            args=form.args,
            digest=form.digest,
            fingerprint=form.fingerprint,
            turn=turn,
            slot=slot,
            checkpoint=self.step if step is None else step,
            key=form.key,
            redacted=form.redacted,
            unconfirmed_effects=unconfirmed,
            stutter=stutter and slot is not None,
            problem=form.problem,
            plan_only=plan_only,
            planned=planned,
            context=form.context,
            as_given=form.as_given,
        )

    def _next_position(self, identity: str) -> _Position:
        """Returns the position of the first unconfirmed equal effect, or else that of the lowest free ordinal."""
        for turn, slot in self._to_retry.get(identity, ()):
            if not self._open.get((turn, identity), 0) & _split(slot)[1]:
                return turn, slot
        if ":" in identity:
            return self.turn, identity
        taken = self._open.get((self.turn, identity), 0) | self._confirmed.get((self.turn, identity), 0)
        lowest_free = ~taken & (taken + 1)
        return self.turn, f"{identity}.{lowest_free.bit_length() - 1}"

    def _position_in_message(
        self, identity: str, call: ModelCall, step: int | None, plan_only: bool
    ) -> tuple[_Position, bool]:
        """Returns the position, and whether the call is a stutter. One model message makes an effect at most once."""
        checkpoint = call.checkpoint
        key = (identity, call.message, (checkpoint.turn, checkpoint.step) if checkpoint else call.id)
        first_id, position = self._first_in_message.get(key, (call.id, None))
        if first_id != call.id:
            return self._next_position(identity), True
        # A framework that retries a step makes its calls again, even those that succeeded.
        if not (position and self._confirmed.get((position[0], identity), 0) & _split(position[1])[1]):
            made = None if step is None else self._made_at_step.get((identity, step))
            position = made or self._next_position(identity)
        self._first_in_message[key] = (call.id, None if plan_only else position)
        return position, False

    def _might_be_reworded(self, tool: str, is_keyed: bool, now: float, step: int | None) -> tuple[str, ...]:
        """Returns the effects that a call of this tool might be a reworded retry of."""
        if is_keyed and not self._rekeyed:
            return ()
        found: list[str] = []
        if self._unknown or self._unseen:
            found += self._unknown.get(tool, {}).values()
            # A call can't be the rewording of one that the same message planned.
            successes = (each.id for each in reversed(self._unseen.get(tool, {}).values()) if each.checkpoint != step)
            # A business key tells a call from the effects that were made under the same key template.
            found += islice((each for each in successes if not is_keyed or each in self._rekeyed), _SUCCESSES_NAMED)
        for deadline, intent_id in self._sending.get(tool, {}).values():
            if deadline > now:
                break
            found.append(intent_id)
        return tuple(each for each in found if each in self._rekeyed) if is_keyed else tuple(found)

    def sending(self, call: Call, intent_id: str, deadline: float, is_resend: bool) -> None:
        """Notes that a write was cleared. Past its deadline it holds other calls, as an unknown effect does."""
        if call.slot:
            with self._lock:
                self._sending.setdefault(call.tool, {})[call.turn, call.slot] = (deadline, intent_id)
                if is_resend:
                    self._undelivered.add(intent_id)

    def answered(self, call: Call, result: Result | None, holds_others: bool = True) -> None:
        """Notes what the caller got for a call. With no result it got an exception, and has seen nothing."""
        if call.slot is None:
            return
        position, tool = (call.turn, call.slot), call.tool
        with self._lock:
            _, unknown = self._sending[tool].pop(position, (0, None)) if tool in self._sending else (0, None)
            if result:
                unknown = result.intent_id if result.outcome == Outcome.UNKNOWN else None
                if result.outcome == Outcome.SUCCEEDED:
                    self._confirm(tool, position, result.intent_id)
                elif result.outcome in (Outcome.FAILED, Outcome.NOT_SENT):
                    self._unknown.get(tool, {}).pop(position, None)
            if unknown:
                self._undelivered.add(unknown)
                if holds_others:
                    self._unknown.setdefault(tool, {})[position] = unknown
            self._close(position)

    def release(self, call: Call) -> None:
        """Gives back the slot of a call that was only planned, so that the same call takes it again."""
        if call.slot:
            with self._lock:
                self._close((call.turn, call.slot))

    def _close(self, position: _Position) -> None:
        identity, bit = _split(position[1])
        if rest := self._open.pop((position[0], identity), 0) & ~bit:
            self._open[position[0], identity] = rest

    def _confirm(self, tool: str, position: _Position, intent_id: str | None) -> None:
        identity, bit = _split(position[1])
        if self._unseen or self._unknown or self._to_retry:
            self._unseen.get(tool, {}).pop(position, None)
            self._unknown.get(tool, {}).pop(position, None)
            self._to_retry.get(identity, {}).pop(position, None)
        if intent_id and intent_id in self._undelivered:
            self._undelivered.remove(intent_id)
            self.delivered_late.add(intent_id)
        if bit:
            self._confirmed[position[0], identity] = self._confirmed.get((position[0], identity), 0) | bit

    def _unconfirmed(self) -> dict[str, tuple[str, _Position]]:
        unknown = {each: (tool, at) for tool, effects in self._unknown.items() for at, each in effects.items()}
        return {each.id: (tool, at) for tool, effects in self._unseen.items() for at, each in effects.items()} | unknown

    def unconfirmed_effects(self) -> list[str]:
        """Returns the ids of the effects that the caller has not seen succeed."""
        with self._lock:
            return list(self._unconfirmed())

    def confirm(self, intent_ids: Iterable[str]) -> None:
        """Notes that the caller was shown these successes."""
        if shown := list(intent_ids):
            with self._lock:
                unconfirmed = self._unconfirmed()
                for intent_id in shown:
                    if intent_id in unconfirmed:
                        self._confirm(*unconfirmed[intent_id], intent_id)

    def next_step(self) -> tuple[int, list[str]]:
        """Begins a save or a model's step. Returns its number, and the slots whose success it has not seen."""
        with self._lock:
            self.step += 1
            positions = [*chain(*self._unseen.values(), *self._unknown.values(), *self._sending.values())]
            for (turn, identity), opened in self._open.items():
                positions += [(turn, f"{identity}.{bit}") for bit in range(opened.bit_length()) if opened >> bit & 1]
            return self.step, [slot for _, slot in dict.fromkeys(positions)]

    def confirm_before(self, turn: int, step: int, unseen: Collection[str], answered: Collection[str] = ()) -> None:
        """Confirms what had been seen at a save or at a model's step.

        `answered` are the fingerprints of that step's own calls whose success the model's history shows.
        """
        known = [effect for effect in self._earlier if effect.turn <= turn]
        # A slot doesn't say its turn. Equal calls are confirmed in order, so it names as many of the latest.
        left_out, unseen_counts = set(), Counter(unseen)
        for effect in sorted(known, key=lambda effect: -effect.turn):
            if effect.checkpoint < step and unseen_counts[effect.slot]:
                unseen_counts[effect.slot] -= 1
                left_out.add(effect.id)
        with self._lock:
            self.step = max(self.step, step)
        self.confirm(
            effect.id
            for effect in known
            if (effect.checkpoint < step and effect.id not in left_out)
            or (effect.checkpoint <= step and effect.delivered and effect.fingerprint in answered)
        )


def _split(slot: str) -> tuple[str, int]:
    """Returns a slot without its ordinal, and the ordinal as a bit. A keyed slot has none, and gives 0."""
    identity, _, ordinal = slot.partition(".")
    return identity, 1 << int(ordinal) if ordinal else 0
