from datetime import date

import pytest

from backstay.core.errors import InvalidInput
from backstay.core.models import classify, model_that_answered, retirement, same_model
from backstay.core.release import Model

SONNET = "claude-sonnet-4-5-20250929"
KINDS = {
    "pinned": f"""
        {SONNET} anthropic/{SONNET} anthropic:claude-3-5-haiku-20241022 claude-sonnet-4-6 claude-opus-5
        gateway/anthropic:claude-opus-4-6 gpt-4o-2024-08-06 openai:gpt-4-0613 openai/gpt-5.6-sol o3-2025-04-16
        bedrock/us.anthropic.{SONNET}-v1:0 anthropic.{SONNET}-v1:0 bedrock:global.anthropic.claude-opus-4-6-v1
        bedrock/converse/amazon.nova-pro-v1:0 vertex_ai/claude-sonnet-4-5@20250929 gpt-4-0125-preview
        huggingface/org/model@{"a" * 40} ollama/llama3@sha256:{"b" * 64}""",
    "moving": """
        claude-sonnet-4-5 anthropic/claude-3-7-sonnet-latest claude-opus-4-0 claude-opus-4 gpt-4o openai:gpt-5
        openai/o3 gpt-5.6 chatgpt-4o-latest gemini-flash-latest google-gla:gemini-2.5-flash-preview-05-20
        ollama:llama3:8b ollama/qwen3-2507 hf:org/model huggingface/org/model@abc123
        mistral/mistral-large-latest
        openrouter/openai/gpt-4o openrouter/anthropic/claude-sonnet-4.5 llama3:latest""",
    "unverifiable": """
        azure/gpt-4o-2024-08-06 azure_openai:prod gemini-2.5-pro gemini/gemini-2.0-flash-001 acme-20250101
        model-a openai/gpt-oss-120b openai/my-local-model groq:llama-3.3-70b-versatile org/model
        openrouter/openai/gpt-4o-2024-08-06""",
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in KINDS for name in KINDS[kind].split()])
def test_classify(kind, name):
    found = classify(Model(id=name))
    assert found.kind == kind
    assert name in found.reason


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (Model(), "unverifiable"),
        (Model(pinned=True), "unverifiable"),
        (Model("azure/prod", pinned=True), "pinned"),
        (Model(SONNET, pinned=False), "moving"),
        (Model("gpt-4o", pinned=True), "moving"),
        (Model(SONNET, pinned=True, fallbacks=["gpt-4o"]), "moving"),
        (Model(SONNET, fallbacks=["azure/prod"]), "unverifiable"),
    ],
)
def test_vouching_and_fallbacks(model, kind):
    assert classify(model).kind == kind


@pytest.mark.parametrize(
    ("declared", "same", "other"),
    [
        (f"anthropic/{SONNET}", SONNET, "claude-sonnet-4-5-20251101"),
        (SONNET, f"us.anthropic.{SONNET}-v1:0", "claude-sonnet-4-20250514"),
        (f"bedrock:eu.anthropic.{SONNET}-v1:0", SONNET, "claude-haiku-4-5-20250929"),
        (
            "vertex_ai/claude-3-5-sonnet-v2@20241022",
            "claude-3-5-sonnet-20241022",
            "claude-3-5-sonnet-20240620",
        ),
        ("bedrock/anthropic.claude-opus-4-6-v1", "claude-opus-4-6", "claude-opus-4-7"),
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514", SONNET),
        ("claude-3-7-sonnet-latest", "claude-3-7-sonnet-20250219", "claude-3-5-sonnet-20241022"),
        ("openrouter/anthropic/claude-sonnet-4.5:nitro", "anthropic/claude-4.5-sonnet-20250929", "gpt-4o"),
        ("openai:gpt-4o", "gpt-4o-2024-08-06", "gpt-4o-mini"),
        ("gpt-4o", "GPT-4o", "gpt-4o-mini-2024-07-18"),
        ("gpt-4o-2024-08-06", "openai/gpt-4o-2024-08-06", "gpt-4o-2024-11-20"),
        ("gpt-4o-2024-08-06", "gpt-4o-2024-08-06", "gpt-4o"),
        ("gpt-4", "gpt-4-0613", "gpt-4.1"),
        ("gpt-4-turbo-preview", "gpt-4-0125-preview", "gpt-4-0613"),
        ("gpt-5.6", "gpt-5.6-sol", "gpt-5.6-luna"),
        ("azure/gpt-35-turbo", "gpt-3.5-turbo-0125", "gpt-4o"),
        ("gemini/gemini-2.0-flash", "models/gemini-2.0-flash-001", "gemini-2.0-flash-lite-001"),
        ("gemini-flash-latest", "gemini-2.5-flash-preview-09-2025", "gemini-2.5-flash-lite"),
        ("mistral:mistral-large-latest", "mistral-large-2411", "mistral-small-2411"),
        ("ollama/llama3", "llama3:latest", "llama3:70b"),
        (f"ollama:llama3:8b@sha256:{'b' * 64}", "llama3:8b", f"llama3:8b@sha256:{'c' * 64}"),
        (f"hf:org/model@{'a' * 40}", "org/model", f"org/model@{'b' * 40}"),
        ("deepseek/deepseek-v3", "deepseek-v3", "deepseek-v2"),
        ("acme:model-a", "model-a", "model-b"),
        ("test:test", "test", "other"),
        ("acme/model-a", "model-a", "model-b"),
        ("qwen:7b", "qwen:7b", "gemma:7b"),
        ("ft:gpt-4o-2024-08-06:org::a1", "openai:ft:gpt-4o-2024-08-06:org::a1", "gpt-4o-2024-08-06"),
    ],
)
def test_d14_same_model(declared, same, other):
    assert same_model(Model(declared), same)
    assert not same_model(Model(declared), other)
    assert same_model(Model(declared, fallbacks=[other]), other)


@pytest.mark.parametrize(
    "declared", [None, "azure/prod", "bedrock/arn:aws:bedrock:us-east-1:1:application-inference-profile/x"]
)
def test_an_id_that_names_no_model_raises_no_alarm(declared):
    assert same_model(Model(declared), SONNET)


@pytest.mark.parametrize(
    ("declared", "answered", "is_same"),
    [
        ("openai/gpt-4.1", "gpt-4.1-2025-04-14" * 2, True),
        ("openai/gpt-4.1", "gpt-4o" * 3, False),
        ("openai/smart", "gpt-4.1-2025-04-14", True),
        ("litellm/prod-chat-v2", SONNET, True),
        ("openai/claude-sonnet", "claude-sonnet-4-5-20250929", True),
        ("openai/claude-sonnet", "claude-haiku-4-5-20251001", False),
        ("deepseek/deepseek-chat", "deepseek-v3.2", True),
        ("openai/team-gpt-4.1", "gpt-4.1-2025-04-14", True),
        ("openai/team-gpt-4.1", "gpt-4.1-mini-2025-04-14", False),
        ("openai/gpt-4.1-mini", "gpt-4.1", False),
        ("openai/gpt-4.1", "gpt-4", False),
    ],
)
def test_only_another_model_is_drift(declared, answered, is_same):
    assert same_model(Model(declared), answered) is is_same


def test_a_gateways_own_name_for_a_model_is_no_evidence():
    answers = ("prod-east", "", None, "gpt-4o" * 2)
    assert [model_that_answered("gpt-4.1", each) for each in answers] == ["gpt-4.1"] * 3 + ["gpt-4o"]


def test_retirement():
    model = Model(retires="2027-03-01")
    assert retirement(model, date(2027, 2, 1)).days_left == 28
    assert not retirement(model, date(2027, 2, 28)).retired
    assert retirement(model, date(2027, 3, 1)).retired
    assert retirement(Model(), date(2027, 3, 1)) is None
    with pytest.raises(InvalidInput, match="soon"):
        retirement(Model(retires="soon"), date(2027, 3, 1))
