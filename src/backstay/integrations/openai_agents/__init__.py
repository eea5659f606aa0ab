"""Backstay on the OpenAI Agents SDK.

agent = fence(Agent(name="ops", tools=tools))
"""

from importlib.util import find_spec

from backstay.core.errors import missing_extra

if not find_spec("agents"):
    raise missing_extra("openai-agents", "fencing an agent of the OpenAI Agents SDK")

from backstay.integrations.openai_agents.fencing import fence, wrap_runner
from backstay.integrations.openai_agents.invocation import remember_groups

wrap_runner()
remember_groups()

__all__ = ["fence"]
