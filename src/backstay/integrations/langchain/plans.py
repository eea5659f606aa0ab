"""Which answer of a model planned a call, and so under which release."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig

from backstay.core.checkpoints import StepCheckpoint
from backstay.core.errors import InvalidInput
from backstay.integrations.chats.chat import read_mark
from backstay.integrations.langchain import _private
from backstay.integrations.langchain.invocation import Place, Thread


class Plan(NamedTuple):
    """A model's call."""

    id: str
    mark: StepCheckpoint | None
    """None for a plan from before Backstay was added."""


def node_of(config: RunnableConfig) -> str:
    """Returns the id of the node's task, which stays the same when it is retried or resumed."""
    return str(config.get("configurable", {}).get("checkpoint_ns", ""))


def plan_for(place: Place, config: RunnableConfig, name: str, args: Any, call_id: str | None) -> Plan | None:
    """Returns the model's call that a tool's run carries out, or None if the graph's own code makes the call."""
    chat = place.sub_agent if place.tool else place.chat
    if chat and call_id and (mark := chat.marks.get(call_id)):
        return Plan(call_id, mark)
    # The plans in the state of a tool's own node are not for the tools that it calls.
    state = {} if place.tool and place.node == node_of(config) else _private.state_of(config)
    histories = [value for value in state.values() if isinstance(value, list | tuple)]
    if call_id:
        answers = (each for history in histories for each in reversed(history) if isinstance(each, AIMessage))
        plan = next((each for each in answers if any(call["id"] == call_id for call in each.tool_calls)), None)
        return Plan(call_id, _mark_on(plan, place.thread(), name)) if plan else None
    # A node that calls its tools by hand gives only arguments, which a person may have edited.
    latest, answered = _latest_answers(histories)
    for plan in (*latest, chat.plans.get(name) if chat else None):
        if plan and (
            calls := [each for each in plan.tool_calls if each["name"] == name and each["id"] not in answered]
        ):
            equal = [each for each in calls if each["args"] == args] or calls
            chosen = equal[_count(place.thread(), config, equal[0]["id"]) % len(equal)]
            return Plan(chosen["id"] or "", _mark_on(plan, place.thread(), name))
    return None


def id_for_code(chat: Thread, config: RunnableConfig, name: str) -> str:
    """Returns an id for a call that no model planned. A node that is retried gives its calls the same ids."""
    return f"{node_of(config)}/{name}/{_count(chat, config, name)}"


def _count(chat: Thread, config: RunnableConfig, what: object) -> int:
    """Counts the calls of one kind in this attempt at this node."""
    attempt = getattr(getattr(_private.runtime_of(config), "execution_info", None), "node_attempt", 1)
    key = (node_of(config), attempt, what)
    chat.calls_by_hand[key] += 1
    return chat.calls_by_hand[key] - 1


def _latest_answers(histories: Sequence[Sequence[Any]]) -> tuple[list[AIMessage], set[str]]:
    """Returns each history's last message from a model, and the ids of the calls that have their results."""
    latest = [last for history in histories if (last := next(_answers_in(history), None))]
    answered = {call_id for history in histories for each in history if (call_id := _call_answered_by(each))}
    return latest, answered


def _answers_in(history: Sequence[Any]) -> Iterator[AIMessage]:
    return (each for each in reversed(history) if isinstance(each, AIMessage))


def _call_answered_by(message: Any) -> str | None:
    if isinstance(message, ToolMessage):
        return message.tool_call_id
    return message.get("tool_call_id") if isinstance(message, Mapping) else None


def _mark_on(plan: AIMessage, chat: Thread, name: str) -> StepCheckpoint | None:
    mark = read_mark(plan.response_metadata)
    if mark is None:
        if not chat.resumed or (chat.unmarked and chat.unmarked != plan):
            raise InvalidInput(
                f"nothing says under which release the call of {name} was planned",
                hint="Pass middleware=[Backstay()] to create_agent, or call the model through serve(model).",
            )
        chat.unmarked = plan
    return mark
