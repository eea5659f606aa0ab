"""Refuses a request that has a tool which no hook reaches."""

from collections.abc import Collection, Sequence
from typing import Any

from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel

from backstay.integrations.chats import serving
from backstay.integrations.chats.hosted import hosted_in
from backstay.integrations.pydantic_ai.models import chain_of


def hosted_names(tools: Sequence[Any]) -> list[str]:
    """Every agent has tool search, which only finds functions that are then fenced."""
    return [tool.kind for tool in tools if getattr(tool, "kind", "tool_search") != "tool_search"]


def refuse_hosted(model: Model, settings: Any, parameters: ModelRequestParameters, unfenced: Collection[str]) -> None:
    """Raises if the request has a native or external tool that `unfenced` doesn't name."""
    external = [tool.name for tool in parameters.function_tools if tool.kind == "external"]
    in_settings = [
        name for each in chain_of(model) for name in hosted_in({**(each.settings or {}), **(settings or {})})
    ]
    serving.refuse_unfenced([*external, *hosted_names(parameters.native_tools), *in_settings], unfenced)


class CheckedModel(WrapperModel):
    """Checks a request as it leaves, after every hook that could add a tool to it."""

    def __init__(self, wrapped: Model, unfenced: Collection[str]) -> None:
        super().__init__(wrapped)
        self._unfenced = unfenced

    async def request(self, messages: Any, model_settings: Any, model_request_parameters: Any) -> Any:
        refuse_hosted(self.wrapped, model_settings, model_request_parameters, self._unfenced)
        return await super().request(messages, model_settings, model_request_parameters)

    def request_stream(
        self, messages: Any, model_settings: Any, model_request_parameters: Any, run_context: Any = None
    ) -> Any:
        refuse_hosted(self.wrapped, model_settings, model_request_parameters, self._unfenced)
        return super().request_stream(messages, model_settings, model_request_parameters, run_context)
