"""Three ways in which people write a tool. None of them has heard of Backstay. Each project gets a copy."""

import os

import httpx
import requests

_client = httpx.Client(trust_env=False, verify=False)
_session = requests.Session()
_session.trust_env = False


def raise_for_status(method, url, args):
    return _client.request(method, url, json=args).raise_for_status().text


def value_error(method, url, args):
    response = _session.request(method, url, json=args)
    if not response.ok:
        raise ValueError(response.text)
    return response.text


def error_text(method, url, args):
    try:
        return raise_for_status(method, url, args)
    except Exception as error:
        return f"Error: {error}"


STYLES = {style.__name__: style for style in (raise_for_status, value_error, error_text)}


def send(effect, tool, args):
    style, url = STYLES[os.environ["TOOL_STYLE"]], f"{os.environ['PROVIDER_URL']}/{tool}"
    return style("POST", url, args) if effect == "write" else style("GET", url, None)
