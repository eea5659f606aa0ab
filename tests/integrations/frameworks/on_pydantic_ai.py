import json

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool, capture_run_messages
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.native_tools import WebSearchTool

from backstay.integrations.pydantic_ai import Backstay
from tests.integrations.frameworks.scripts import MODEL, OWN_PROMPT, Driver, Request


class PydanticAi(Driver):
    def model(self, name):
        def calls(messages, info):
            results = [
                part.model_response_str(wrap_if_error=False)
                for part in messages[-1].parts
                if isinstance(part, ToolReturnPart)
            ]
            tools = {tool.name: tool.parameters_json_schema for tool in info.function_tools}
            temperature = (info.model_settings or {}).get("temperature")
            return self.script.answer(Request(name, info.instructions, temperature, tools, results))

        def answer(messages, info):
            parts = [ToolCallPart(self.script.tool, args, call_id) for call_id, args in calls(messages, info)]
            return ModelResponse(parts or [TextPart("Done.")])

        async def stream(messages, info):
            deltas = [
                DeltaToolCall(self.script.tool, json.dumps(args), tool_call_id=each)
                for each, args in calls(messages, info)
            ]
            yield dict(enumerate(deltas)) or "Done."

        return FunctionModel(answer, stream_function=stream, model_name=name)

    def build(self):
        fence = Backstay(
            connection=self.connection,
            unfenced=self.options.get("unfenced", ()),
            models=lambda model_id: self.model(model_id.removeprefix("openai/")),
        )
        model = self.model(MODEL)
        model._system = "openai"
        return Agent(
            model,
            instructions=OWN_PROMPT,
            tools=[Tool(self.function, name=self.script.tool)],
            output_type=self.options.get("output", [str, DeferredToolRequests]),
            retries=3,
            capabilities=[
                fence,
                *self.options.get("capabilities", ()),
                *[NativeTool(WebSearchTool())] * self.options.get("hosted", 0),
            ],
        )

    @property
    def history(self):
        path = self.folder / f"{self.id}.json"
        return ModelMessagesTypeAdapter.validate_json(path.read_bytes()) if path.exists() else []

    def keep(self, messages):
        (self.folder / f"{self.id}.json").write_bytes(ModelMessagesTypeAdapter.dump_json(messages))

    def trim(self):
        self.keep(self.history[-1:])

    def send(self, text):
        history = self.history
        return self.run(text, message_history=history[:-1] if self.paused else history, metadata=self.labels)

    def go_on(self, answer):
        """The framework wants an answer, so one that was given in Backstay is repeated as a yes."""
        history = self.history
        plan = next(message for message in reversed(history) if isinstance(message, ModelResponse))
        answered = {getattr(part, "tool_call_id", None) for part in history[-1].parts if history[-1] is not plan}
        approvals = {
            call.tool_call_id: answer is not False for call in plan.tool_calls if call.tool_call_id not in answered
        }
        return self.run(None, message_history=history, deferred_tool_results=DeferredToolResults(approvals=approvals))

    def run(self, text, **options):
        if self.mode == "sync":
            with capture_run_messages() as messages:
                try:
                    return self.finish(
                        self.build().run_sync(text, conversation_id=self.id, deps=self.context, **options).output
                    )
                finally:
                    self.keep(messages)
        return self.arun(text, conversation_id=self.id, deps=self.context, **options)

    async def arun(self, text, **options):
        with capture_run_messages() as messages:
            try:
                if self.mode == "stream":
                    async with self.build().run_stream(text, **options) as result:
                        self.finish(await result.get_output())
                else:
                    self.finish((await self.build().run(text, **options)).output)
            finally:
                self.keep(messages)

    def finish(self, output):
        self.paused = isinstance(output, DeferredToolRequests)


def make(name, *args, **options):
    return PydanticAi(*args, **options)
