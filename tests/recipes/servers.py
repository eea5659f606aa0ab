"""A scripted model that speaks Anthropic's, OpenAI's and Gemini's APIs, and the shop that records refunds."""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    """One request to the model."""

    model: str
    system: str
    last: str
    """The latest message, which holds the result of the latest call."""


class Servers(ThreadingHTTPServer):
    """Each request that offers the refund tool takes the next item of `script`, and with none says "Done."

    An item is the arguments of a call, or a function that is run in place of answering.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = deque()
        self.asked = []
        self.refunds = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def next_call(self, tools, asked):
        name = next((name for name in tools if name.endswith("refund")), None)
        if name is None:
            return None
        self.asked.append(asked)
        item = self.script.popleft() if self.script else None
        if callable(item):
            item()
            raise _Refuse
        return item and (f"call_{len(self.asked)}", name, item)


class _Refuse(Exception):
    """Answers with an error that no SDK retries."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        path = self.path.partition("?")[0]
        try:
            if path == "/refunds":
                self.server.refunds.append(body)
                self._send({"id": f"refund-{len(self.server.refunds)}"})
            elif path.endswith("/messages"):
                self._anthropic(body)
            elif path.endswith("/chat/completions"):
                self._openai(body)
            elif path.endswith(":generateContent"):
                self._gemini(body, path.rpartition("/")[2].partition(":")[0])
            else:
                self._send({}, 404)
        except _Refuse:
            self._send({"error": {"type": "invalid_request_error", "message": "scripted"}}, 400)

    def _anthropic(self, body):
        latest = next(message for message in reversed(body["messages"]) if message["role"] == "user")
        asked = Asked(body["model"], json.dumps(body.get("system")), json.dumps(latest))
        call = self.server.next_call([tool["name"] for tool in body.get("tools", ())], asked)
        block = {"type": "text", "text": "Done."}
        if call:
            block = {"type": "tool_use", "id": call[0], "name": call[1], "input": call[2]}
        stop = {"stop_reason": "tool_use" if call else "end_turn"}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{len(self.server.asked)}", "type": "message", "role": "assistant", "usage": usage}
        message["model"] = body["model"]
        if not body.get("stream"):
            return self._send(message | stop | {"content": [block]})
        delta = {"type": "text_delta", "text": "Done."}
        if call:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[2])}
        events = {
            "message_start": {"message": message | {"content": []}},
            "content_block_start": {"index": 0, "content_block": block | ({"input": {}} if call else {"text": ""})},
            "content_block_delta": {"index": 0, "delta": delta},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": stop, "usage": usage},
            "message_stop": {},
        }
        lines = (f"event: {kind}\ndata: {json.dumps({'type': kind} | data)}\n\n" for kind, data in events.items())
        return self._write("".join(lines), "text/event-stream")

    def _openai(self, body):
        results = [message for message in body["messages"] if message["role"] == "tool"]
        asked = Asked(body["model"], json.dumps(body["messages"][0]), json.dumps(results[-1:]))
        call = self.server.next_call([tool["function"]["name"] for tool in body.get("tools", ())], asked)
        message = {"role": "assistant", "content": None if call else "Done."}
        if call:
            function = {"name": call[1], "arguments": json.dumps(call[2])}
            message["tool_calls"] = [{"id": call[0], "type": "function", "function": function}]
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
        self._send({"id": "1", "object": "chat.completion", "created": 1, "model": body["model"], "choices": [choice]})

    def _gemini(self, body, model):
        tools = [each["name"] for group in body.get("tools", ()) for each in group["functionDeclarations"]]
        asked = Asked(model, json.dumps(body.get("systemInstruction")), json.dumps(body["contents"][-1]))
        call = self.server.next_call(tools, asked)
        part = {"functionCall": {"name": call[1], "args": call[2]}} if call else {"text": "Done."}
        self._send({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})

    def _send(self, answer, status=200):
        self._write(json.dumps(answer), "application/json", status)

    def _write(self, text, kind, status=200):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass
