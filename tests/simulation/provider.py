"""The outside world, and the tools that reach it. It remembers all that it really did."""

from functools import cache
from types import SimpleNamespace

import backstay
from backstay.manifest.tool_types import ToolTypes
from tests.simulation.facts import TOOLS, Applied, Request


class Provider:
    def __init__(self, scheduler, checker, timeout, key_lifetime):
        self._scheduler = scheduler
        self._checker = checker
        self._timeout = timeout
        self._key_lifetime = key_lifetime
        self.log = []
        self._by_key = {}
        self._refused = set()

    def loader(self, code):
        """What a process that has this version of the tools' file would load."""

        @cache
        def load(name):
            return SimpleNamespace(
                function=lambda **args: self._send(code, name, args),
                is_async=False,
                types=ToolTypes(None, {}),
                reconciler=self._find,
                compensator=lambda effect: self._send(code, name, effect.receipt, effect.id),
            )

        return SimpleNamespace(tool=lambda spec, name: load(name))

    def _send(self, code, tool, args, undoes=None):
        scheduler, effect = self._scheduler, backstay.current()
        actor = scheduler.actor
        request = Request(
            effect.id, effect.idempotency_key, tool, args, code, actor.process, actor.call, scheduler.now, undoes
        )
        self._checker.tool_started(request)
        try:
            return self._exchange(request)
        finally:
            request.lost |= not request.left

    def _exchange(self, request):
        scheduler, random = self._scheduler, self._scheduler.random
        slow = not request.undoes and scheduler.strikes("slow tool")
        scheduler.point("before the request", random.uniform(0, 4 * self._timeout) if slow else None)
        if scheduler.strikes("no connection"):
            raise backstay.NotSent("no connection")
        request.left = True
        if scheduler.strikes("lost request"):
            request.lost = True
            scheduler.point("after the request")
            raise ConnectionError("reset")
        late = scheduler.strikes("late landing")
        delay = random.uniform(0, 0.9 * self._timeout) if late else random.random() / 50
        scheduler.spawn("provider", scheduler.outside, lambda: self._land(request), delay=delay)
        if late:
            scheduler.point("after the request", random.uniform(0, delay))
            raise TimeoutError("no answer")
        slow = not request.undoes and scheduler.strikes("late answer")
        scheduler.point("after the request", delay + (random.uniform(0, 3 * self._timeout) if slow else 0.001))
        if scheduler.strikes("lost answer"):
            raise ConnectionError("reset")
        if request.effect is None:
            raise backstay.Failed("refused")
        request.answered = True
        return request.effect.receipt

    def _land(self, request):
        scheduler = self._scheduler
        request.landed = scheduler.now
        first = self._by_key.get(request.key)
        honours_keys = TOOLS[request.tool].get("idempotent")
        if first and honours_keys and scheduler.now < first.request.landed + self._key_lifetime:
            request.effect = first
            scheduler.tally["provider: recognised a resend"] += 1
        elif request.key in self._refused or scheduler.strikes("refusal"):
            self._refused.add(request.key)
        else:
            request.effect = self._by_key[request.key] = Applied(len(self.log), request)
            self.log.append(request.effect)
            scheduler.tally[f"provider: applied {'a compensation' if request.undoes else request.tool}"] += 1
        scheduler.note(f"{request.intent} lands: {request.effect and request.effect.receipt}")
        if request.effect:
            self._checker.landed(request, self.log)

    def _find(self, effect):
        scheduler = self._scheduler
        scheduler.point("before asking the provider")
        found = self._by_key.get(effect.idempotency_key)
        slow = scheduler.strikes("slow reconciler")
        scheduler.point("after asking the provider", scheduler.random.uniform(0, 2 * self._timeout) if slow else None)
        if scheduler.strikes("lost answer", "of a reconciler"):
            raise ConnectionError("reset")
        return backstay.Found(found.receipt) if found else backstay.Absent()
