"""Every operation that any module declares. Each is a route of the API."""

import pkgutil
from functools import cache
from importlib import import_module

from backstay.client.wire import AnyOperation
from backstay.engine.operations import OPERATIONS

_DECLARING_PACKAGES = ("backstay.engine", "backstay.control", "backstay.runtime")


@cache
def all_operations() -> dict[str, AnyOperation]:
    for package in map(import_module, _DECLARING_PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    return OPERATIONS
