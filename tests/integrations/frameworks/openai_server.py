"""A loopback server that speaks enough of OpenAI's two APIs for the real clients, at any path."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    path: str
    headers: dict
    body: dict


class OpenAiServer:
    """A step is a text, a `(tool, arguments)` pair, or an HTTP status. With no steps left it says "Done."."""

    def __init__(self):
        self.steps, self.requests, self.answers_as = [], [], None
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                path = self.path.partition("?")[0]
                outer.requests.append(Received(path, {key.lower(): value for key, value in self.headers.items()}, body))
                status, kind, text = outer.answer(path, body)
                self.send_response(status)
                self.send_header("content-type", kind)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, body):
        step = self.steps.pop(0) if self.steps else "Done."
        if isinstance(step, int):
            return step, "application/json", '{"error": {"message": "no"}}'
        build = _response if path.endswith("/responses") else _completion
        whole, events = build(step, self.answers_as or body["model"], uuid.uuid4().hex)
        if body.get("stream"):
            return 200, "text/event-stream", "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return 200, "application/json", json.dumps(whole)


def _completion(step, model, key):
    message, finish = {"role": "assistant", "content": step}, "stop"
    if not isinstance(step, str):
        function = {"name": step[0], "arguments": json.dumps(step[1])}
        call = {"index": 0, "id": f"call_{key}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    head = {"id": key, "created": 1, "model": model}
    whole = head | {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": finish}]}
    whole["usage"] = {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1010}
    whole["usage"]["prompt_tokens_details"] = {"cached_tokens": 400}
    choices = [{"delta": message}, *[{"delta": {}, "finish_reason": finish}] * 2]  # As some gateways end a stream.
    return whole, [head | {"object": "chat.completion.chunk", "choices": [{"index": 0} | each]} for each in choices]


def _response(step, model, key):
    item = {"id": f"item_{key}", "status": "completed"}
    if isinstance(step, str):
        text = {"type": "output_text", "text": step, "annotations": []}
        item |= {"type": "message", "role": "assistant", "content": [text]}
        delta = {"type": "response.output_text.delta", "content_index": 0, "delta": step, "logprobs": []}
        middle = [{"type": "response.output_item.added", "item": item | {"content": []}}, delta]
    else:
        item |= {"type": "function_call", "call_id": f"call_{key}", "name": step[0], "arguments": json.dumps(step[1])}
        middle = [{"type": "response.output_item.added", "item": item}]
    whole = {"id": f"resp_{key}", "object": "response", "created_at": 1, "model": model, "status": "completed"}
    whole |= {"output": [item], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    whole["usage"] = {"input_tokens": 1000, "output_tokens": 10, "total_tokens": 1010}
    whole["usage"] |= {"input_tokens_details": {"cached_tokens": 400}, "output_tokens_details": {"reasoning_tokens": 0}}
    events = [
        {"type": "response.created", "response": whole | {"output": [], "status": "in_progress"}},
        *middle,
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": whole},
    ]
    where = {"output_index": 0, "item_id": item["id"]}
    return whole, [where | event | {"sequence_number": number} for number, event in enumerate(events)]
