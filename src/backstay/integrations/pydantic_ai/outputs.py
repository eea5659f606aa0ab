"""An output function that is one of the release's writes, through the fence."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.output import OutputContext

from backstay.core.calls import Outcome
from backstay.core.errors import Refused
from backstay.integrations.chats.chat import ToolCall
from backstay.integrations.pydantic_ai.tools import Calls, as_json


async def process_output(
    calls: Calls, ctx: RunContext[Any], output: OutputContext, value: Any, run: Callable[[], Awaitable[Any]]
) -> Any:
    """Runs the output function, which is fenced if a write of the release has its name."""
    chat = calls.chat
    tools = chat.release.spec.tools
    writes = {(tool.python or "").rpartition(":")[2]: name for name, tool in tools.items() if chat.is_write(name)}
    writes |= {name: name for name in writes.values()}
    name = writes.get(output.function_name or "") or (output.tool_def and writes.get(output.tool_def.name))
    if not name:
        if output.function_name is None and output.object_def:
            _refuse_union(json.dumps(output.object_def.json_schema), writes)
        return await run()
    if ctx.partial_output:
        raise ModelRetry("A write waits for the whole output.")  # A stream skips a partial output that is refused.
    args, parameters = as_json(value), list(tools[name].schema.get("properties", ()))
    if len(parameters) == 1 and not (isinstance(value, dict) and parameters[0] in value):
        args = {parameters[0]: args}  # A function of one argument is handed the value itself.
    if isinstance(args, dict):  # Validation has filled in defaults, which the release's schema may not list.
        args = {key: each for key, each in args.items() if key in parameters or each is not None}
    call_id = output.tool_call.tool_call_id if output.tool_call else f"output-{ctx.run_step}"
    returned: list[Any] = []

    async def send() -> Any:
        returned.append(await run())
        return as_json(returned[-1])

    # A stream may process its output more than once.
    if call_id not in calls.outputs:
        result = await chat.acall(ToolCall(call_id, name, args, calls.mark, context=ctx.deps), send)
        if result.outcome != Outcome.SUCCEEDED and not result.returned:
            raise ModelRetry(chat.tell(result))
        calls.outputs[call_id] = returned[-1] if returned else chat.session.types_of(name).restored(result.receipt)
    return calls.outputs[call_id]


def _refuse_union(schema: str, writes: dict[str, str]) -> None:
    """The hooks aren't told which member of a native or prompted union will run."""
    if names := sorted({name for function, name in writes.items() if f'"const": "{function}"' in schema}):
        raise Refused(
            f"Backstay can't fence {', '.join(names)} as one of several native or prompted outputs",
            hint="Use ToolOutput, which is the default, or make it a tool.",
        )
