import base64
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from backstay.core.errors import InvalidInput
from backstay.core.release import Model, Prompt, Spec, Tool
from backstay.evidence.validation.context_window import context_fit, estimate_tokens


def spec(text="one two three", tools=None, sampling=None, **model):
    return Spec("a", tools or {}, Model(**model), sampling or {}, {"system": Prompt("s.md", text)})


def test_prompts_tools_and_answer_all_count():
    parts = {"tools": {"t": Tool({"type": "object"})}, "sampling": {"max_output_tokens": 100}}
    fit = context_fit(spec(**parts))
    assert (fit.fits, fit.counted_with, fit.max_tokens) == (None, "estimate", 100)
    assert fit.tools > fit.prompts >= 3
    assert context_fit(spec(**parts, context_window=fit.total)).fits
    assert "exceed" in context_fit(spec(**parts, context_window=fit.total - 1)).describe()


@pytest.mark.parametrize(
    ("model", "window"),
    [
        ({"id": "openai:gpt-4o-2024-08-06"}, 128_000),
        ({"id": "anthropic/claude-haiku-4-5-20251001"}, 200_000),
        ({"id": "bedrock/us.anthropic.claude-haiku-4-5-20251001-v1:0"}, 200_000),
        ({"id": "gpt-4o", "fallbacks": ["gpt-4"]}, 8192),
        ({"id": "gpt-4o", "context_window": 5}, 5),
        ({"id": "ollama/llama3"}, None),
    ],
)
def test_window(model, window):
    assert context_fit(spec(**model)).window == window


def test_the_estimate_charges_dense_text_more():
    assert estimate_tokens("发布之前先验证") >= 14
    assert estimate_tokens('{"a":[1,2]}') == 11
    assert estimate_tokens("the cat sat on the mat") == 6


def test_bad_settings_are_named():
    with pytest.raises(InvalidInput, match="tiktoken:NAME"):
        context_fit(spec(tokenizer="o200k_base"))
    with pytest.raises(InvalidInput, match="max_tokens"):
        context_fit(spec(sampling={"max_tokens": "lots"}))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    fit = context_fit(spec(tokenizer="tiktoken:o200k_base"))
    assert fit.counted_with == "estimate"
    assert "pip install 'backstay[tiktoken]'" in fit.hint


def test_tiktoken_downloads_only_when_asked(monkeypatch, tmp_path):
    registry = pytest.importorskip("tiktoken.registry")
    from tiktoken.load import load_tiktoken_bpe

    requests = []

    class Vocabulary(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"".join(b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(256)))

    def encoding():
        ranks = load_tiktoken_bpe(f"http://127.0.0.1:{server.server_port}/bytes")
        return {"name": "bytes", "pat_str": ".", "mergeable_ranks": ranks, "special_tokens": {"<|end|>": 256}}

    def count(download):
        monkeypatch.setattr(registry, "ENCODINGS", {})
        fit = context_fit(spec("hi <|end|>", tokenizer="tiktoken:bytes"), download=download)
        return fit.counted_with, fit.prompts

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(registry, "ENCODING_CONSTRUCTORS", {"bytes": encoding})
    with HTTPServer(("127.0.0.1", 0), Vocabulary) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert (count(download=False)[0], requests) == ("estimate", [])
        assert count(download=True) == count(download=False) == ("tiktoken:bytes", 10)
        assert len(requests) == 1
        server.shutdown()


def test_a_local_hugging_face_tokenizer_counts_past_its_truncation(tmp_path):
    pytest.importorskip("tokenizers")
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
    }
    (tmp_path / "words").mkdir()
    (tmp_path / "words/tokenizer.json").write_text(json.dumps(tokenizer))
    fit = context_fit(spec(tokenizer="huggingface:words"), root=tmp_path)
    assert (fit.prompts, fit.counted_with) == (3, "huggingface:words")
    with pytest.raises(InvalidInput, match=r"gone\.json"):
        context_fit(spec(tokenizer="huggingface:gone.json"), root=tmp_path)


def test_hugging_face_is_not_asked_unless_told(monkeypatch, tmp_path):
    pytest.importorskip("tokenizers")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("reached for the network"))
    fit = context_fit(spec(tokenizer="huggingface:example/absent"), root=tmp_path)
    assert fit.counted_with == "estimate"
    assert "--download" in fit.hint
