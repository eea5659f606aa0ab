"""Drafts a probe's context from the errors that a tool raises with too little of one."""

import re
from copy import deepcopy
from typing import Any

from backstay.evidence.probes.judging import missing_context
from backstay.manifest.stand_ins import AWAITED, RETURNS

_NO_ATTRIBUTE = re.compile(r"'str' object has no attribute '(\w+)'")
_NOT_A_NUMBER = re.compile(
    r"Unknown format code|'(?:str' and '(?:int|float)|(?:int|float)' and 'str)'|convert string to"
    r"|Input should be a valid (?:integer|number)"
)
_NOT_AWAITABLE = re.compile(r"can't be used in 'await'|can't be awaited")


class ContextGuesses:
    """Each field starts as a text, and becomes an object, a method or a number if the tool uses it as one."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._context = deepcopy(given)
        self._texts: list[tuple[dict[str, Any], str]] = []
        """Where each guessed text is, in the order in which the tool asked for them."""

    def learn(self, problem: str) -> dict[str, Any] | None:
        """Returns a context that may get past this error, or None if the error says nothing of one."""
        if path := missing_context(problem):
            level = self._context
            *parents, field = path.split(".")
            for step in parents:
                if not isinstance(level := level.setdefault(step, {}), dict):
                    return None
            self._add(level, field, f"{field}-1")
        elif not self._texts:
            return None
        elif found := _NO_ATTRIBUTE.search(problem):
            self._add(self._make_object(-1), found[1], f"{found[1]}-1")
        elif "'str' object is not callable" in problem:
            # A call's arguments are read after its method, which is more likely a field of an object.
            index = max((i for i, (level, _) in enumerate(self._texts) if level is not self._context), default=0)
            name = self._texts[index][1]
            self._add(self._make_object(index), RETURNS, f"{name}-1")
        elif _NOT_AWAITABLE.search(problem) and self._texts[-1][1] == RETURNS:
            level, _ = self._texts.pop()
            self._add(level, AWAITED, level.pop(RETURNS))
        elif _NOT_A_NUMBER.search(problem):
            level, field = self._texts.pop()
            level[field] = 1
        else:
            return None
        return deepcopy(self._context)

    def _add(self, level: dict[str, Any], field: str, text: str) -> None:
        level[field] = text
        self._texts.append((level, field))

    def _make_object(self, index: int) -> dict[str, Any]:
        level, field = self._texts.pop(index)
        made: dict[str, Any] = {}
        level[field] = made
        return made
