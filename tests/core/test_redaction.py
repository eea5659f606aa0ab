"""What is taken for a secret, and what is left as it is."""

import base64
import json

import pytest

from backstay.core.redaction import Redactor
from backstay.core.secrets import _KEY_PREFIXES, is_secret_name
from backstay.core.values import encode

VALUE = "q7Zt4Lm9Xw2Rb8Nc5Vd1Hk3P"
LOGIN = base64.b64encode(f"ada:{VALUE}".encode()).decode()
NOTHING_KNOWN = Redactor((), {})


def kept(value, **variables):
    return json.loads(Redactor((), variables).json(encode(value)))


@pytest.mark.parametrize(
    "name",
    [
        *("STRIPE_API_KEY", "STRIPE_KEY", "GITHUB_TOKEN", "PGPASSWORD", "DB_PASS", "AWS_SECRET_ACCESS_KEY", "GH_PAT"),
        *("SECRET_KEY_BASE", "API_KEY_PROD", "TOKEN_2", "SLACK_WEBHOOK_URL", "SENTRY_DSN", "clientSecret", "X-Api-Key"),
        *("AZURE_STORAGE_KEY", "AZURE_SEARCH_KEY", "COSMOS_PRIMARY_KEY"),
    ],
)
def test_a_variable_that_is_named_like_a_secret_is_redacted_undeclared(name):
    assert kept([f"a {VALUE} b"], **{name: VALUE}) == [f"a [redacted {name.replace('-', '_')}] b"]


@pytest.mark.parametrize(
    "name",
    [
        *("SORT_KEY", "PARTITION_KEY", "MAX_TOKENS", "TOKEN_URL", "TOKENIZER", "PWD", "OLDPWD", "SSH_AUTH_SOCK"),
        *("NEXT_PAGE_TOKEN", "AWS_ACCESS_KEY_ID", "STRIPE_PUBLISHABLE_KEY", "SECRET_NAME", "MONKEY", "BYPASS"),
        *("PRIMARY_KEY", "STORAGE_KEY", "GOOGLE_SHEET_KEY"),
    ],
)
def test_a_setting_is_no_secret(name):
    assert not is_secret_name(name)
    assert kept([VALUE], **{name: VALUE}) == [VALUE]


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("password", ["postgres", "test", "1", "true", "password"])
def test_a_stock_password_damages_nothing(password, declared):
    redactor = Redactor(["DB_PASSWORD"] * declared, {"DB_PASSWORD": password})
    text = 'password authentication failed for user "postgres" in test 1: true'
    assert redactor.text(text) == text
    assert redactor.json(data := encode({"db": "postgres", "id": "test-1", "note": text})) is data


def test_a_short_password_is_redacted_from_errors_and_not_from_ids():
    redactor = Redactor((), {"DB_PASSWORD": "orders"})
    assert redactor.text("bad login ada/orders for reorders") == "bad login ada/[redacted DB_PASSWORD] for reorders"
    assert redactor.json(data := encode({"table": "orders"})) is data


@pytest.mark.parametrize(
    "value",
    [
        f"postgresql://app:{VALUE}@db/shop",
        f"host=db password={VALUE} user=app",
        f"https://api.example.com/?api_key={VALUE}",
        f"Server=db;Pwd=x;Password={VALUE};",
        json.dumps({"client_id": "shop", "client_secret": VALUE}),
    ],
)
def test_a_secret_inside_a_setting_is_known_by_itself(value):
    assert kept({"said": f"db shop {VALUE}"}, TARGET=value) == {"said": "db shop [redacted TARGET]"}


def test_a_known_secret_is_found_in_base64_at_any_offset():
    for user in ("a", "ab", "abc"):
        encoded = base64.b64encode(f"{user}:{VALUE}".encode()).decode()
        assert "[redacted API_KEY]" in Redactor((), {"API_KEY": VALUE}).text(f"sent {encoded}")


ANYWHERE = [
    f"postgresql://app:{VALUE}@db/shop",
    f"redis://:p@{VALUE}@db",
    f"https://api.example.com/v1?page=2&api_key={VALUE}",
    f"https://api.example.com/v1?accessToken={VALUE}&page=2",
    f"Authorization: Bearer {VALUE}",
    f"Authorization: Basic {LOGIN}",
    json.dumps({"refresh_token": VALUE}),
    *(f"line\n{prefix}{VALUE}" for prefix in ("sk_live_", "sk-ant-api03-", "ghp_", "xoxb-12-", "AIza", "glpat-")),
    f"https://hooks.slack.com/services/T01/B02/{VALUE}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{'A' * 64}\n{VALUE}\n-----END RSA PRIVATE KEY-----",
]
IN_ERRORS = [
    f"401 for url: https://api.example.com/v1?token={VALUE}",
    f"with url: /maps?key={VALUE} (Caused by",
    f"https://bucket.example.com/a?X-Amz-Signature={VALUE}",
    f"Invalid API Key provided: {VALUE}.",
    f"Headers([('x-api-key', '{VALUE}')])",
    f"{{'Authorization': 'token {VALUE}'}}",
    f"Illegal header value b'Bearer {VALUE}\\n'",
    f"Command '['deploy', '--token', '{VALUE}']' returned 1",
    f"deploy --api-key {VALUE} failed",
    f"Settings(db_password='{VALUE}', port=1)",
    f"expired: eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{VALUE}",
    f"https://api.telegram.org/bot123456789:AA{VALUE}abcdefgh/sendMessage",
]


@pytest.mark.parametrize("text", ANYWHERE + IN_ERRORS)
def test_an_unknown_secret_is_told_by_its_shape_or_label(text):
    shown = [NOTHING_KNOWN.text(text), *([kept(text)] if text in ANYWHERE else [])]
    for each in shown:
        assert VALUE not in each
        assert LOGIN not in each
        assert each.count("[redacted") == 1
        assert NOTHING_KNOWN.text(each) == each


@pytest.mark.parametrize(
    "text",
    [
        f"https://api.example.com/v1?pageToken={VALUE}&max_tokens=1000&sort_key=created_at&key=PROJ-12",
        f"Invalid page token: {VALUE}",
        f"duplicate key: {VALUE}, idempotency_key={VALUE}",
        "Invalid token: expired. password: too short. Unexpected token '<'. Basic authentication is required",
        "Send a Bearer token, as in postgresql://user:${PASSWORD}@db or https://example.com:8443/@ada",
        f"task-{VALUE} and sk-learn-is-a-library-for-python",
        "hf_hub_download_Llama3_8B_Instruct and sk-learn-Pipeline-With-StandardScaler-v2",
        "KeyError: 'STRIPE_API_KEY'",
    ],
)
def test_an_honest_message_is_left_as_it_is(text):
    assert NOTHING_KNOWN.text(text) == kept(text) == text


def test_ids_that_a_compensator_or_a_replay_needs_are_kept():
    receipt = dict.fromkeys(("token", "key", "next_page_token", "lock_token", "authorization", "secret_id"), VALUE)
    receipt |= {"AccessKeyId": "AKIAIOSFODNN7EXAMPLE", "client_secret": f"pi_3Mt_secret_{VALUE}", "max_tokens": 1000}
    receipt |= {"cancel": f"https://example.com/cancel?token={VALUE}", "code": "password = read_password(user2)"}
    assert kept(receipt, MAX_TOKENS="1000", REDIS_KEY="read_password") == receipt


def test_a_field_that_is_surely_a_secret_is_redacted():
    shown = kept({"id": "key_1", "login": {"password": "hunter2", "accessToken": VALUE}})
    assert shown == {
        "id": "key_1",
        "login": {"password": "[redacted password]", "accessToken": "[redacted accessToken]"},
    }


@pytest.mark.parametrize("scheme", ["Token", "Bot", "ApiKey", "Bearer"])
def test_an_authorization_header_is_redacted_whatever_its_scheme(scheme):
    headers = {"Authorization": f"{scheme} {VALUE}"}
    assert VALUE not in str(kept({"headers": headers, "as_text": json.dumps(headers)}))


@pytest.mark.parametrize(
    "address", ["0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48", "projects/48151623/secrets/StripeKey/versions/1"]
)
def test_an_address_in_a_variable_that_is_named_like_a_secret_is_kept(address):
    assert kept({"to": address}, PAY_TOKEN=address) == {"to": address}


def test_no_field_is_lost_when_two_names_are_secrets():
    assert list(kept({f"ghp_{VALUE}": 1, f"ghs_{VALUE}": 2}).values()) == [1, 2]


def test_a_model_gets_what_the_provider_issued_but_not_the_agents_own_key():
    redactor, issued = Redactor((), {"API_KEY": VALUE}), {"access_token": VALUE[::-1]}
    assert redactor.for_model(issued) is issued
    assert redactor.for_model(issued | {"sent": VALUE}) == issued | {"sent": "[redacted API_KEY]"}
    assert redactor.for_model([f"Basic {LOGIN}", "Basic plan"]) == ["Basic [redacted API_KEY]", "Basic plan"]


@pytest.mark.parametrize("prefix", _KEY_PREFIXES)
def test_a_key_of_each_prefix_is_found_in_a_long_text(prefix):
    key = prefix + "q7Zk2LmX9vB4nR8tW1yH" + ".p3Jd6FsG0cV5xN2mK8aQ" * (prefix == "SG.")
    text = encode({"content": f"{'some_long_identifier_name ' * 50}{key} and more"})

    assert key.encode() not in Redactor((), {}).json(text)


@pytest.mark.parametrize("name", ["api_key_prod", "accessTokenV2", "SECRET_KEY_BASE", "client-secret-2", "apiKeyValue"])
def test_a_credentials_name_may_have_a_suffix_whatever_else_the_data_holds(name):
    for data in ({name: VALUE}, {name: VALUE, "id": "task-7"}, {"url": f"https://pay.test/?{name}={VALUE}"}):
        assert VALUE not in json.dumps(kept(data))
