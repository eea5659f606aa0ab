"""Release, fence and roll back AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from backstay.core.calls import Absent, Effect, Found, Outcome, OutcomeError, RefusalCode, Result
from backstay.core.errors import BackstayError, Failed, InvalidInput, NotSent, Refused, StoreUnavailable

if TYPE_CHECKING:
    from backstay.compat import check_schemas
    from backstay.core.release import Release
    from backstay.engine.current import current
    from backstay.engine.environment import attest
    from backstay.runtime.agent import Agent, connect
    from backstay.runtime.decorator import tool
    from backstay.runtime.run import Intent, Run

__all__ = [
    "Absent",
    "Agent",
    "BackstayError",
    "Effect",
    "Failed",
    "Found",
    "Intent",
    "InvalidInput",
    "NotSent",
    "Outcome",
    "OutcomeError",
    "RefusalCode",
    "Refused",
    "Release",
    "Result",
    "Run",
    "StoreUnavailable",
    "attest",
    "check_schemas",
    "connect",
    "current",
    "tool",
]

# Imported on first use, so that a command doesn't pay for the runtime.
_MODULES = {
    "Agent": "runtime.agent",
    "Intent": "runtime.run",
    "Release": "core.release",
    "Run": "runtime.run",
    "attest": "engine.environment",
    "check_schemas": "compat",
    "connect": "runtime.agent",
    "current": "engine.current",
    "tool": "runtime.decorator",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'backstay' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"backstay.{_MODULES[name]}"), name)
        return value
