"""Backstay on Pydantic AI.

agent = Agent(model, tools=tools, capabilities=[Backstay()])
"""

from importlib.util import find_spec

from backstay.core.errors import missing_extra

if not find_spec("pydantic_ai"):
    raise missing_extra("pydantic-ai", "fencing a Pydantic AI agent")

from backstay.integrations.pydantic_ai.capability import Backstay
from backstay.integrations.pydantic_ai.tools import wrap_iter

wrap_iter()

__all__ = ["Backstay"]
