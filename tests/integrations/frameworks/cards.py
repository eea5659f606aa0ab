"""Tools that take their customer from what each framework injects."""

from dataclasses import dataclass

from agents import RunContextWrapper
from langgraph.prebuilt import ToolRuntime
from pydantic_ai import RunContext

from tests.support import cluster


@dataclass
class Customer:
    customer: str


def langchain(runtime: ToolRuntime[Customer]) -> dict:
    """Block the customer's card."""
    return cluster.launch(customer=runtime.context.customer)


def pydantic_ai(ctx: RunContext[Customer]) -> dict:
    """Block the customer's card."""
    return cluster.launch(customer=ctx.deps.customer)


def openai_agents(ctx: RunContextWrapper[Customer]) -> dict:
    """Block the customer's card."""
    return cluster.launch(customer=ctx.context.customer)
