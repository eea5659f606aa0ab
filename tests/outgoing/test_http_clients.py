"""Real HTTP clients and SDKs, used as their authors would, against a local server."""

import asyncio
import ssl
import subprocess
import sys
import textwrap
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import aiohttp
import httpx
import httpx2
import pytest
import requests
import trustme
import urllib3

from backstay.engine.outgoing import Stopped
from tests.support.services import Api, outcome, watched

SESSION, CLIENT = requests.Session(), httpx.Client()


def with_urllib(method, url):
    urllib.request.urlopen(urllib.request.Request(url, b"{}" if method == "POST" else None)).close()


def with_requests(method, url):
    SESSION.request(method, url, json={}).raise_for_status()


def with_httpx(method, url):
    CLIENT.request(method, url, json={}, follow_redirects=True).raise_for_status()


def with_httpx2(method, url):
    httpx2.request(method, url, json={}, follow_redirects=True, verify=False).raise_for_status()


async def with_async_httpx(method, url):
    async with httpx.AsyncClient(follow_redirects=True, verify=False) as client:
        (await client.request(method, url, json={})).raise_for_status()


async def with_aiohttp(method, url):
    async with aiohttp.ClientSession() as session, session.request(method, url, json={}) as response:
        response.raise_for_status()


CLIENTS = [with_urllib, with_requests, with_httpx, with_httpx2, with_async_httpx, with_aiohttp]
# The requests, and the outcome if the tool lets an error out, if it hides errors, and if it raises at the end anyway.
ENDINGS = [
    (["POST 200"], "SUCCEEDED", "SUCCEEDED", "UNKNOWN"),
    (["GET 200"], "SUCCEEDED", "SUCCEEDED", "FAILED"),
    (["GET 503"], "FAILED", "SUCCEEDED", "FAILED"),
    (["GET lose"], "FAILED", "SUCCEEDED", "FAILED"),
    *(([f"POST {status}"], "FAILED", "FAILED", "FAILED") for status in (400, 402, 409, 422, 429)),
    *(([f"POST {status}"], "UNKNOWN", "UNKNOWN", "UNKNOWN") for status in (408, 500, 503, "lose", 301)),
    (["POST down"], "NOT_SENT", "NOT_SENT", "NOT_SENT"),
    (["GET 200", "POST 422"], "FAILED", "FAILED", "FAILED"),
    (["POST 200", "POST 422"], "UNKNOWN", "SUCCEEDED", "UNKNOWN"),
    (["POST 200", "POST down"], "UNKNOWN", "SUCCEEDED", "UNKNOWN"),
    (["POST 303"], "SUCCEEDED", "SUCCEEDED", "UNKNOWN"),
]


def tool_of(client, api, lines, style):
    steps = [(method, f"{api.down if end == 'down' else api.url}/{end}") for method, end in map(str.split, lines)]
    hidden = () if style == "plain" else Exception

    async def tool():
        for step in steps:
            with suppress(hidden):
                if pending := client(*step):
                    await pending
        if style == "raises":
            raise ValueError("no such order")

    return tool


@pytest.mark.parametrize("client", CLIENTS)
def test_the_outcome_follows_from_the_requests(api, client):
    for lines, *expected in ENDINGS:
        found = [watched(tool_of(client, api, lines, style)) for style in ("plain", "hides", "raises")]
        assert [each.outcome for each in found] == expected, (lines, found)


def test_calls_at_once_keep_their_own_records(api):
    cases = [(client, ending) for client in (with_requests, with_httpx) for ending in ENDINGS] * 2

    def call(case):
        client, (lines, *_) = case
        steps = [(method, f"{api.down if end == 'down' else api.url}/{end}") for method, end in map(str.split, lines)]
        return outcome(lambda: [client(*step) for step in steps])

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(call, cases)) == [ending[1] for _, ending in cases]
        on_one_loop = pool.map(lambda ending: outcome(tool_of(with_aiohttp, api, ending[0], "plain")), ENDINGS * 3)
        assert list(on_one_loop) == [ending[1] for ending in ENDINGS * 3]


def test_the_bytes_that_open_and_close_tls_are_no_change():
    authority = trustme.CA()
    api = Api(authority.issue_cert("127.0.0.1"))
    authority.configure_trust(trust := ssl.create_default_context())

    async def by_aiohttp():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.post(f"{api.url}/422", json={}, ssl=trust)

    async def by_httpx():
        async with httpx.AsyncClient(verify=trust) as client:
            (await client.post(f"{api.url}/422")).raise_for_status()

    async def by_a_stream():
        _, writer = await asyncio.open_connection("127.0.0.1", api.port, ssl=trust)
        writer.transport.write(b"POST /200 HTTP/1.1\r\n\r\n")
        writer.close()
        raise ValueError

    with authority.cert_pem.tempfile() as path:
        assert outcome(lambda: requests.post(f"{api.url}/422", verify=path).text) == "FAILED"
    assert outcome(lambda: requests.post(f"{api.url}/200")) == "NOT_SENT"
    assert [outcome(tool) for tool in (by_aiohttp, by_httpx, by_a_stream)] == ["FAILED", "FAILED", "UNKNOWN"]
    api.close()


def test_a_conflict_is_no_refusal_if_the_request_has_a_key(api):
    for client in (requests, CLIENT):
        assert outcome(lambda: client.post(f"{api.url}/409", headers={"Idempotency-Key": "k"})) == "UNKNOWN"  # noqa: B023


def test_a_redirect_that_repeats_the_request_is_judged_by_its_end(api):
    api.script += [307, 422]
    assert outcome(lambda: requests.post(api.url).text) == "FAILED"
    api.script += [307, 201]
    assert outcome(lambda: requests.post(api.url).text) == "SUCCEEDED"


def test_telemetry_does_not_unsettle_a_success_if_destinations_are_declared(api):
    def tool(own, telemetry):
        def send():
            requests.post(f"{api.url}/{own}")
            with suppress(requests.ConnectionError):
                requests.post(f"http://localhost:{api.port}/{telemetry}")

        return send

    assert outcome(tool(200, "lose"), destinations=["127.0.0.1"]) == "SUCCEEDED"
    assert outcome(tool(422, 200), destinations=["127.0.0.1"]) == "UNKNOWN"
    undeclared = watched(tool(200, 500))
    assert undeclared.outcome == "UNKNOWN"
    assert "`destinations: [127.0.0.1]`" in undeclared.advice


def test_gets_count_as_changes_if_the_manifest_says_so(api):
    def tool():
        requests.get(f"{api.url}/200")
        raise ValueError

    assert (outcome(tool), outcome(tool, gets_write=True)) == ("FAILED", "UNKNOWN")


def test_a_clients_own_resend_is_stopped_unless_it_is_safe(api):
    retries = urllib3.Retry(3, allowed_methods=None, status_forcelist=[429, 503])

    def tool(**headers):
        return lambda: urllib3.request("POST", api.url, json={}, headers=headers, retries=retries).status

    for first, function, settings, expected in [
        ("lose", tool(), {}, ("UNKNOWN", 1)),
        (503, tool(), {}, ("UNKNOWN", 1)),
        (429, tool(), {}, ("SUCCEEDED", 2)),
        ("lose", tool(), {"idempotent": True}, ("SUCCEEDED", 2)),
        ("lose", tool(**{"Idempotency-Key": "k"}), {}, ("SUCCEEDED", 2)),
    ]:
        api.got.clear()
        api.script.append(first)
        assert (outcome(function, **settings), len(api.got)) == expected


@pytest.mark.parametrize(
    ("request_of", "sent"),
    [
        (lambda _: {"files": {"invoice": b"5 cents"}}, 1),
        (lambda second: {"json": {"at": time.time() + second}}, 1),
        (lambda second: {"params": {"at": time.time_ns() + second}}, 1),
        (lambda second: {"json": {"at": (datetime.now(UTC) + timedelta(seconds=second)).isoformat()}}, 1),
        (lambda second: {"data": {"at": str(datetime.now() + timedelta(seconds=second))}}, 1),
        (lambda day: {"json": {"due": (datetime.now(UTC) + timedelta(days=day + 1)).isoformat()}}, 3),
        (lambda number: {"json": {"phone": 2025550100 + number}}, 3),
        (lambda number: {"files": {"invoice": b"%d cents" % number}}, 3),
    ],
)
def test_a_resend_is_known_by_all_but_its_boundary_and_the_current_time(api, request_of, sent):
    def tool():
        return [requests.post(f"{api.url}/503", **request_of(number)).ok for number in range(3)]

    assert (outcome(tool), len(api.got)) == ("UNKNOWN", sent)


LOOKUPS = [
    ("/oauth/token", {"data": {"grant_type": "client_credentials", "scope": "refunds"}}),
    ("/oauth2/v2.0/token", {"json": {"grant_type": "refresh_token", "refresh_token": "r"}}),
    ("/graphql", {"json": {"query": "\n  query Order($id: ID!) { order(id: $id) { total } }", "variables": {}}}),
    ("/api/graphql.json", {"json": {"query": "{ shop { name } }"}}),
    ("/orders/_search?size=1", {"json": {}}),
    ("/v1/embeddings", {"json": {"model": "small", "input": "a refund"}}),
    ("/v1/chat/completions", {"json": {"messages": []}}),
    ("/", {"headers": {"X-Amz-Target": "DynamoDB_20120810.GetItem"}}),
    ("/", {"data": {"Action": "AssumeRole", "Version": "2011-06-15"}}),
]
NO_LOOKUPS = [
    ("/oauth/token", {"data": {"grant_type": "authorization_code", "code": "c"}}),
    ("/clients", {"json": {"grant_type": "client_credentials"}}),
    ("/graphql", {"json": {"query": "mutation { refund { id } }"}}),
    ("/graphql", {"json": {"query": "query A { a } mutation B { b }", "operationName": "B"}}),
    ("/graphql", {"json": [{"query": "{ a }"}, {"query": "mutation { b }"}]}),
    ("/graphql", {"json": {"extensions": {"persistedQuery": {}}}}),
    ("/v1/embeddings", {"json": {"id": 7, "vector": [0.5]}}),
    ("/saved-searches", {"json": {"query": "{ status: open }"}}),
    ("/", {"headers": {"X-Amz-Target": "DynamoDB_20120810.PutItem"}}),
    ("/", {"headers": {"X-Amz-Target": "AWSStepFunctions.GetActivityTask"}}),
    ("/", {"data": {"Action": "Publish", "Version": "2010-03-31"}}),
]


async def post_with_aiohttp(url, **options):
    async with aiohttp.ClientSession() as session:
        await session.post(url, **options)


@pytest.mark.parametrize("post", [SESSION.post, CLIENT.post, post_with_aiohttp])
def test_a_lookup_by_post_is_no_change(api, post):
    def tool_of(path, options):
        async def tool():
            if asyncio.iscoroutine(pending := post(api.url + path, **options)):
                await pending
            with_requests("POST", f"{api.url}/422")

        return tool

    for requests_made, expected in ((LOOKUPS, "FAILED"), (NO_LOOKUPS, "UNKNOWN")):
        for request in requests_made:
            assert outcome(tool_of(*request)) == expected, request


def test_a_lookup_may_be_tried_again_and_a_tool_that_gives_up_on_one_has_not_succeeded(api):
    def tool():
        for _ in range(2):
            if requests.post(f"{api.url}/token", {"grant_type": "client_credentials"}).ok:
                return requests.post(f"{api.url}/refunds").text
        return "Could not sign in"

    for script, expected in (([503, 200, 200], "SUCCEEDED"), ([401, 401], "FAILED"), ([503, 503], "NOT_SENT")):
        api.script += script
        assert (outcome(tool), len(api.script)) == (expected, 0)


def test_an_error_result_is_no_success_if_one_change_was_accepted_and_another_refused(api):
    def tool(result):
        return lambda: [requests.post(f"{api.url}/{status}") for status in (200, 422)] and result

    found = watched(tool("Error: sold out"))
    assert found.outcome == "UNKNOWN"
    assert "`failed_when: " in found.advice
    assert outcome(tool("Booked, but not the seat")) == "SUCCEEDED"


def test_a_request_after_the_deadline_is_stopped_if_the_fence_says_so(api):
    def refuse():
        raise Stopped

    for client in CLIENTS:
        assert outcome(tool_of(client, api, ["GET 200", "POST 200"], "plain"), renew=refuse) == "NOT_SENT"
    assert not api.changes
    assert outcome(lambda: with_requests("POST", api.url), renew=lambda: float("inf")) == "SUCCEEDED"


def test_the_rest_of_a_batch_is_sent_after_one_request_is_lost(api):
    api.script.append(500)
    assert outcome(lambda: [requests.post(api.url, json={"to": name}).ok for name in "abc"]) == "UNKNOWN"
    assert len(api.got) == 3


def test_boto3(api, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake", "region_name": "us-east-1"}

    def sender(url, **config):
        sqs = boto3.client("sqs", endpoint_url=url, config=Config(retries={"max_attempts": 1}, **config), **keys)
        return lambda: sqs.send_message(QueueUrl=f"{url}/1/jobs", MessageBody="go")

    send = sender(api.url)
    for answer, expected in [((200, {}), "SUCCEEDED"), ((400, {"__type": "Bad"}), "FAILED"), ("lose", "UNKNOWN")]:
        api.got.clear()
        api.script.append(answer)
        assert (outcome(send), len(api.got)) == (expected, 1)
    assert outcome(sender(api.down)) == "NOT_SENT"

    table = boto3.client("dynamodb", endpoint_url=api.url, **keys)
    api.script += [(200, {}), (400, {"__type": "Bad"})]
    assert outcome(lambda: table.get_item(TableName="orders", Key={"id": {"S": "7"}}) and send()) == "FAILED"


def test_stripe(api, monkeypatch):
    import stripe

    monkeypatch.setattr(stripe, "enable_telemetry", False)
    client = stripe.StripeClient("sk_test_fake", base_addresses={"api": api.url}, max_network_retries=1)

    def refund():
        return client.v1.refunds.create({"charge": "ch_1"})

    async def async_refund():
        return await client.v1.refunds.create_async({"charge": "ch_1"})

    declined = (402, {"error": {"type": "card_error", "message": "declined"}})
    for tool in (refund, async_refund):
        api.script.append(declined)
        assert outcome(tool) == "FAILED"
    # Stripe's client adds an idempotency key, so it may resend. A refused resend says nothing of the first request.
    for second, expected in [(200, "SUCCEEDED"), (declined, "UNKNOWN")]:
        api.script += ["lose", second]
        assert (outcome(refund), len(api.script)) == (expected, 0)

    def retrying():
        for _ in range(3):
            with suppress(stripe.StripeError):
                return client.v1.refunds.create({"charge": "ch_1"}, {"max_network_retries": 0})
        return None

    # Each call of the client has a new key, so the tool's own retry would be a second refund.
    api.got.clear()
    api.script.append("lose")
    assert (outcome(retrying), len(api.got)) == ("UNKNOWN", 1)


def test_slack(api):
    from slack_sdk import WebClient
    from slack_sdk.errors import SlackApiError
    from slack_sdk.web.async_client import AsyncWebClient

    slack = WebClient("xoxb-fake", base_url=f"{api.url}/api/")

    def post():
        return slack.chat_postMessage(channel="C1", text="hi").data

    async def async_post():
        await AsyncWebClient("xoxb-fake", base_url=f"{api.url}/api/").chat_postMessage(channel="C1", text="hi")

    def hiding():
        try:
            return post()
        except SlackApiError as error:
            return error.response.data

    def by_hand():
        return requests.post(f"{api.url}/api/chat.postMessage").json()

    refusal = (200, {"ok": False, "error": "channel_not_found"})
    for tool in (post, async_post, hiding, by_hand):
        for answer, expected in [
            (200, "SUCCEEDED"),
            (refusal, "FAILED"),
            ((200, {"ok": False, "error": "fatal_error"}), "UNKNOWN"),
            ("lose", "UNKNOWN"),
        ]:
            api.got.clear()
            api.script.append(answer)
            assert (outcome(tool), len(api.got)) == (expected, 1), (tool, answer)
    api.script += [200, refusal]
    assert outcome(lambda: post() and hiding()) == "UNKNOWN"


def test_a_tools_own_ok_false_is_no_proof_that_an_accepted_request_was_refused(api):
    found = watched(lambda: requests.post(f"{api.url}/200") and {"ok": False, "error": "bad_answer"})
    assert found.outcome == "UNKNOWN"
    assert "`failed_when: {properties: {ok: {const: false}}}`" in found.advice
    assert outcome(lambda: {"ok": False, "error": "no_such_order"}) == "FAILED"


@pytest.mark.parametrize("tracing_first", [True, False])
def test_late_imports_are_watched_beside_sentry_and_opentelemetry(api, tracing_first):
    script = f"""
        import logging, sys, threading
        from tests.support.services import outcome

        def start_tracing():
            global sentry_sdk, spans, tracer
            import sentry_sdk
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
            from sentry_sdk.integrations.httpx import HttpxIntegration

            class Exporter(SpanExporter):
                def export(self, batch):
                    import requests
                    requests.post("{api.url}/traces")

            provider = TracerProvider()
            provider.add_span_processor(SimpleSpanProcessor(Exporter()))
            tracer = provider.get_tracer("tools")
            sentry_sdk.init(
                "http://key@127.0.0.1:{api.port}/1", auto_enabling_integrations=False, integrations=[HttpxIntegration()]
            )

        def refund(status, library):
            def send():
                __import__(library).post("{api.url}/%s" % status)

            def tool():
                with tracer.start_as_current_span("refund"):
                    send()
                    thread = threading.Thread(target=send)
                    thread.start()
                    thread.join()
                    logging.error("no refund")
                    sentry_sdk.capture_message("no refund")
                    raise ValueError
            return tool

        if not {tracing_first}:
            outcome(lambda: None)
        start_tracing()
        assert "requests" not in sys.modules
        print(*(outcome(refund(status, name)) for name in ("requests", "httpx") for status in (422, 200)))
        crumbs = [crumb for crumb in sentry_sdk.get_isolation_scope()._breadcrumbs if crumb["type"] == "http"]
        print(any(crumb["data"]["url"].endswith("/422") for crumb in crumbs))
        sentry_sdk.flush()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.stdout.split() == ["FAILED", "UNKNOWN", "FAILED", "UNKNOWN", "True"], done.stderr
    assert {"/traces", "/api/1/envelope/"} <= set(api.changes)
