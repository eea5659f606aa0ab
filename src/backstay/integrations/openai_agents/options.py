"""What `fence` was given, and which of the release's prompts and models an agent gets."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import agents

from backstay.integrations.chats.prompts import Variables
from backstay.runtime.agent import Agent


class Options(NamedTuple):
    """A fenced agent has these as `backstay`, and so do its clones."""

    connection: Agent | None
    prompt: str | None
    unfenced: Collection[str]
    models: Callable[[str], agents.Model] | None
    variables: Variables
    built: dict[tuple[str, str], tuple[Any, Any]]
    """By agent and model id: the agent's own model, and the one that was built in its place."""
    lead: tuple[str, Any] | None
    """The name and instructions of the agent that was passed to `fence`. None for its helpers."""
    is_guest: bool = False
    """It only takes part in a fenced agent's run. Its writes of the release are fenced, and all else is its own."""


def is_fenced(agent: Any) -> bool:
    """Whether the agent is served the release."""
    return hasattr(agent, "backstay") and not agent.backstay.is_guest


def is_lead(agent: Any) -> bool:
    """Whether it was passed to `fence`. A clone with another name and other instructions is a helper."""
    lead = agent.backstay.lead
    return lead is not None and (agent.name == lead[0] or agent.instructions == lead[1])


def name_in_release(agent: Any) -> str:
    """Returns the agent's name as a release's `prompts` and `models` spell it."""
    return re.sub(r"[^a-z0-9]+", "_", agent.name.lower()).strip("_")


def prompt_name(agent: Any) -> str:
    """Returns the name of the release's prompt for this agent."""
    return (is_lead(agent) and agent.backstay.prompt) or name_in_release(agent)
