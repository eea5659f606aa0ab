"""Measures check_schemas on the Pydantic models of real packages, each changed as real edits change them.

    python benchmarks/schemas.py [--pairs FILE.jsonl] [MODULE ...]

Each edit widens a schema at one place, and is asked both ways. Narrow to wide must be compatible. Wide to
narrow is right if the `jsonschema` package confirms the witness. A `compatible` there is counted apart as
unconfirmed: it is correct when another branch of a union still accepts the value.
"""

import argparse
import copy
import importlib
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import jsonschema
import pydantic

from backstay.compat import check_schemas

MODULES = ["mcp.types", "openai.types", "openai.types.chat", "openai.types.responses"]
LIMITS = {
    "string": [
        {"maxLength": 64},
        {"minLength": 1},
        {"pattern": "^[a-z][a-z0-9_-]{2,30}$"},
        {"enum": ["a", "b"]},
    ],
    "integer": [{"minimum": 1}, {"maximum": 100}, {"multipleOf": 5}],
    "number": [{"exclusiveMinimum": 0.25}, {"type": "integer"}],
    "array": [{"minItems": 1}, {"maxItems": 20}, {"uniqueItems": True}],
}


def model_schemas(module_name):
    for _, model in sorted(vars(importlib.import_module(module_name)).items()):
        if isinstance(model, type) and issubclass(model, pydantic.BaseModel) and model.model_fields:
            yield model.model_json_schema()


def places(schema):
    if isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "$defs"):
            for child in schema.get(keyword, {}).values():
                yield from places(child)
        for child in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
            yield from places(child)


def narrowings(place):
    """Changes to `place` after which it accepts less."""
    if optional := [name for name in place.get("properties", {}) if name not in place.get("required", ())]:
        yield {"required": [*place.get("required", ()), optional[-1]]}
    for keyword in ("enum", "anyOf", "oneOf"):
        if len(place.get(keyword, ())) > 1:
            yield {keyword: place[keyword][1:]}
    if isinstance(place.get("type"), str) and not place.keys() & {"const", "enum"}:
        for limit in LIMITS.get(place["type"], ()):
            if limit.keys() & place.keys() <= {"type"}:
                yield limit


def questions(module_name, edits):
    rng = random.Random(module_name)
    for wide in model_schemas(module_name):
        for _ in range(edits):
            narrow = copy.deepcopy(wide)
            if changes := [(place, change) for place in places(narrow) for change in narrowings(place)]:
                place, change = rng.choice(changes)
                place.update(change)
                yield narrow, wide, True
                yield wide, narrow, None


def labelled_questions(path):
    for row in map(json.loads, path.read_text().splitlines()):
        yield row["writer"], row["reader"], row["compatible"]


def judge(check, writer, reader, compatible):
    if check.verdict == "undecided":
        return "undecided"
    if check.verdict == "compatible":
        return {True: "right", False: "wrong", None: "unconfirmed"}[compatible]
    emitted, accepted = (
        jsonschema.validators.validator_for(schema)(schema).is_valid(check.witness) for schema in (writer, reader)
    )
    return "right" if emitted and not accepted and not compatible else "wrong"


def measure(name, asked):
    outcomes, times, sizes = Counter(), [], []
    for writer, reader, compatible in asked:
        start = time.process_time()
        check = check_schemas(writer, reader)
        times.append((time.process_time() - start) * 1000)
        sizes.append(len(json.dumps(writer)))
        outcomes[judge(check, writer, reader, compatible)] += 1
    counts = ", ".join(f"{outcomes[o]} {o}" for o in ("right", "wrong", "unconfirmed", "undecided"))
    print(
        f"{name}: {len(times)} questions, {counts}; CPU time median {statistics.median(times):.2f} ms, "
        f"99th percentile {statistics.quantiles(times, n=100)[98]:.1f} ms, worst {max(times):.0f} ms; "
        f"median {statistics.median(sizes):,.0f} bytes, largest {max(sizes):,}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument("--edits", type=int, default=2, help="edits for each model")
    parser.add_argument("--pairs", type=Path, help="lines of {writer, reader, compatible} to measure too")
    arguments = parser.parse_args()
    if arguments.pairs:
        measure(arguments.pairs.name, labelled_questions(arguments.pairs))
    for module in arguments.modules:
        measure(module, questions(module, arguments.edits))
