import asyncio
import json
import uuid
from contextlib import closing
from itertools import takewhile

from agents import Agent, RunConfig, Runner, RunState, SQLiteSession, WebSearchTool, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from backstay.integrations.openai_agents import fence
from tests.integrations.frameworks.scripts import MODEL, OWN_PROMPT, Driver, Request


class OpenAiAgents(Driver):
    def model(self, name):
        def answer(call):
            tail = takewhile(lambda item: item.get("type") not in ("function_call", "message"), reversed(call.input))
            results = [item["output"] for item in tail if "output" in item][::-1]
            tools = {tool.name: getattr(tool, "params_json_schema", None) for tool in call.tools}
            request = Request(name, call.system_instructions, call.model_settings.temperature, tools, results)
            calls = [
                function_call(self.script.tool, json.dumps(args), call_id=each)
                for each, args in self.script.answer(request)
            ]
            return calls or [assistant_message("Done.", item_id=f"msg_{uuid.uuid4().hex}")]

        model = ScriptedModel([ModelStep.respond(lambda call: asyncio.to_thread(answer, call))] * 10)
        model.model = f"openai/{name}"
        return model

    def build(self):
        tools = [
            function_tool(self.function, name_override=self.script.tool),
            *[WebSearchTool()] * self.options.get("hosted", 0),
        ]
        return fence(
            Agent(name="ops", instructions=OWN_PROMPT, model=self.model(MODEL), tools=tools),
            connection=self.connection,
            unfenced=self.options.get("unfenced", ()),
            models=lambda model_id: self.model(model_id.removeprefix("openai/")),
        )

    def session(self):
        return closing(SQLiteSession(self.id, self.folder / "session.db"))

    def trim(self):
        async def keep_the_last():
            with self.session() as session:
                last = await session.pop_item()
                await session.clear_session()
                await session.add_items([last])

        asyncio.run(keep_the_last())

    def send(self, text):
        return self.run(self.build(), text)

    def go_on(self, answer):
        agent = self.build()
        state = asyncio.run(RunState.from_string(agent, (self.folder / "state.json").read_text()))
        for item in state.get_interruptions() if answer is not None else ():
            (state.approve if answer else state.reject)(item)
        return self.run(agent, state)

    def run_options(self, session):
        config = RunConfig(trace_metadata=self.labels) if self.labels else None
        return {"session": session, "run_config": config} | ({"context": self.context} if self.context else {})

    def run(self, agent, input):
        if self.mode != "sync":
            return self.arun(agent, input)
        with self.session() as session:
            return self.finish(Runner.run_sync(agent, input, **self.run_options(session)))

    async def arun(self, agent, input):
        with self.session() as session:
            if self.mode == "stream":
                result = Runner.run_streamed(agent, input, **self.run_options(session))
                async for _ in result.stream_events():
                    pass
            else:
                result = await Runner.run(agent, input, **self.run_options(session))
            self.finish(result)

    def finish(self, result):
        self.paused = bool(result.interruptions)
        if self.paused:
            (self.folder / "state.json").write_text(result.to_state().to_string())


def make(name, *args, **options):
    return OpenAiAgents(*args, **options)
