"""The tools of the agent under test. Each project gets a copy."""

import asyncio
import json
import os
import signal
from http.client import HTTPConnection

import backstay


def _post(path, body):
    connection = HTTPConnection(os.environ["CLUSTER_URL"].removeprefix("http://"), timeout=60)
    try:
        try:
            connection.connect()
        except ConnectionRefusedError as error:
            raise backstay.NotSent("the cluster is down") from error
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        answer = json.load(response)
    finally:
        connection.close()
    if response.status != 200:
        raise backstay.Failed(answer["error"])
    return answer


def _signal_self_at(point):
    name, _, signal_name = os.environ.get("DIE_AT", "").partition(":")
    if name == point:
        os.kill(os.getpid(), getattr(signal, signal_name or "SIGKILL"))


def launch(**args):
    _signal_self_at("before_request")
    receipt = _post("/launch", {"key": backstay.current().idempotency_key, "args": args})
    _signal_self_at("after_request")
    return receipt


async def launch_async(**args):
    return await asyncio.to_thread(launch, **args)


def find(effect):
    receipt = _post("/find", {"key": effect.idempotency_key})
    return backstay.Found(receipt) if receipt else backstay.Absent()


def cancel(effect):
    return _post("/cancel", {"job": effect.receipt["job"]})
