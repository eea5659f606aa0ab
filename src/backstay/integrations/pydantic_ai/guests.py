"""Fences the release's writes in an agent with no `Backstay` that a fenced agent's tool or output function runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from pydantic_ai import Agent

_GUEST: ContextVar[Callable[[list[Any]], Any] | None] = ContextVar("backstay_guest", default=None)


@contextmanager
def hosting(capability_for: Callable[[list[Any]], Any]) -> Iterator[None]:
    """Gives an agent that starts inside the block the capability, if any, that is returned for those that it has."""
    token = _GUEST.set(capability_for)
    try:
        yield
    finally:
        _GUEST.reset(token)


def wrap_iter() -> None:
    """Wraps `Agent.iter`, which every way to run an agent goes through. Outside `hosting` it does nothing."""
    original = Agent.iter

    @wraps(original)
    def iter(agent: Any, *args: Any, **options: Any) -> Any:
        if capability_for := _GUEST.get():
            given, every = list(options.get("capabilities") or ()), list[Any]()
            for each in (agent.root_capability, *given):
                if hasattr(each, "apply"):
                    each.apply(every.append)
            if guest := capability_for(every):
                options["capabilities"] = [*given, guest]
        return original(agent, *args, **options)

    setattr(Agent, "iter", iter)  # noqa: B010
