"""A server on the official SDK, over stdio or, given a port, streamable HTTP. It keeps its effects in `applied`."""

import sys
from pathlib import Path
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel, Field

server = MCPServer("shop", log_level="ERROR")


class Confirmation(BaseModel):
    sure: bool


def confirm():
    return Elicit("Are you sure?", Confirmation)


def apply(line):
    with Path("applied").open("a") as applied:
        print(line, file=applied)


@server.tool()
async def order(
    item: str, ctx: Context, region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})] = "eu"
) -> str:
    """Order an item."""
    apply(item)
    await ctx.report_progress(1, 2)
    if item == "slow":
        await anyio.sleep(60)
    return f"ordered {item}\u2028in {region}"


@server.tool()
def refund(item: str, answer: Annotated[Confirmation, Resolve(confirm)]) -> str:
    """Refund an item."""
    apply(f"refund {item}")
    return f"sure: {answer.sure}"


@server.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


if sys.argv[1:]:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
