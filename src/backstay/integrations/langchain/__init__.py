"""Backstay on LangChain and LangGraph.

agent = fence(create_agent(model, tools, middleware=[Backstay()]))
"""

from importlib.util import find_spec

from backstay.core.errors import missing_extra

if not (find_spec("langchain") and find_spec("langgraph")):
    raise missing_extra("langchain", "fencing a LangChain agent")

from backstay.integrations.langchain.graphs import fence
from backstay.integrations.langchain.models import Backstay, release_prompt, serve
from backstay.integrations.langchain.threads import check_threads

__all__ = ["Backstay", "check_threads", "fence", "release_prompt", "serve"]
