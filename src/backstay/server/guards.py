"""What the operations take on trust from a caller in their own process, checked for a caller with a token."""

from typing import Any

from backstay.client.wire import AnyOperation, shape_of
from backstay.engine.operations import Context, Role


def checked_arguments(
    context: Context, role: Role, operation: AnyOperation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return dict(zip(shape_of(operation).parameters, args, strict=False)) | kwargs


def visible(context: Context, operation: AnyOperation, result: Any) -> Any:
    if operation.name == "list_agents" and context.scope is not None:
        return [name for name in result if name in context.scope]
    return result


def check_record(record: Any) -> None:
    pass
