import socket
from functools import reduce

import pytest

from backstay.compat import check_schemas
from backstay.core.errors import InvalidInput

BAD = {
    "unknown type": ({"type": "text"}, "not a valid JSON Schema"),
    "broken pattern": ({"pattern": "("}, "not a valid JSON Schema"),
    "dangling $ref": ({"$ref": "#/$defs/gone"}, "gone"),
    "text": ('{"type": "string"}', "not an object"),
    "not JSON": ({"const": object()}, "not JSON"),
    "deep": (reduce(lambda inner, _: {"items": inner}, range(5000), {}), "128 levels"),
    "large": ({"description": "x" * 4_000_000}, "4,000,000 bytes"),
    "aliased": (reduce(lambda inner, _: {"allOf": [inner] * 200}, range(9), {}), "4,000,000 bytes"),
}


@pytest.mark.parametrize(("schema", "cause"), BAD.values(), ids=BAD)
def test_a_bad_schema_is_refused_with_its_side_and_cause(schema, cause):
    with pytest.raises(InvalidInput, match=f"The reader's schema .*{cause}"):
        check_schemas({}, schema)


def test_a_file_ref_is_not_read(tmp_path):
    (target := tmp_path / "target.json").write_text("{}")
    with pytest.raises(InvalidInput, match="The writer's schema"):
        check_schemas({"$ref": target.as_uri()}, {})


@pytest.mark.parametrize("keyword", ["$ref", "$schema"])
def test_a_remote_schema_is_not_fetched(keyword):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(InvalidInput):
            check_schemas({}, {keyword: f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"})
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_pattern_with_a_bare_brace_is_compared():
    assert check_schemas({"const": "x"}, {"pattern": r"^\$\{[A-Z]+}$"}).verdict == "incompatible"
