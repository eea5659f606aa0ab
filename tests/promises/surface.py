"""Describes Backstay's public surface as text. After a deliberate change, bring `surface.txt` up to date with:

    python -m tests.promises.surface > tests/promises/surface.txt

Each line is `PLACE: WORD WORD …`. A word that ends in `!` is required, `key=VALUE` gives a default, and `key(a|b)` the
values that are allowed. `PLACE: -> OTHER` means that it has the same keys as an earlier place, at every depth.

Nothing here names an internal module or class, so this also describes an older version that is first on `PYTHONPATH`.
"""

import enum
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import urllib.request
from importlib import import_module
from importlib.metadata import entry_points

import click
import msgspec

MODULES = [
    "backstay",
    "backstay.compat",
    "backstay.integrations.http",
    "backstay.integrations.langchain",
    "backstay.integrations.openai_agents",
    "backstay.integrations.pydantic_ai",
]
# Users construct these. Backstay constructs the other classes, so their arguments are not public.
CONSTRUCTED = {"Absent", "AsyncClient", "Backstay", "Client", "Found"}
# A file's record is the one that has these fields and is made of none of the stored ones.
FILES = {
    "manifest": {"agent", "tools", "model", "prompts", "contract"},
    "policy": {"tools", "destinations", "approval", "gates"},
    "probes": {"env", "fixture", "probes"},
}


def python_lines():
    for module_name in MODULES:
        module = import_module(module_name)
        yield f"python {module_name}", sorted(module.__all__)
        for name in sorted(module.__all__):
            value, place = getattr(module, name), f"python {module_name}.{name}"
            if inspect.isclass(value):
                yield from _class_lines(place, name, value)
            elif callable(value):
                yield f"{place}()", _parameters(value)


def _class_lines(place, name, kind):
    if issubclass(kind, enum.Enum):
        yield place, [f"{member.name}={member.value}" for member in kind]
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("backstay")]
    if issubclass(kind, Exception):
        roots = import_module("backstay")
        bases = [name for name in roots.__all__ if getattr(roots, name) in ours[1:]]
        yield place, [f"extends:{base}" for base in bases]
        return
    if name in CONSTRUCTED:
        yield f"{place}()", _parameters(kind)
    # What an adapter overrides is for its framework to call.
    if "integrations" in place:
        return
    members = sorted({member for base in ours for member in vars(base) if not member.startswith("_")})
    yield place, members
    for member in members:
        if inspect.isfunction(method := getattr(kind, member)):
            yield f"{place}.{member}()", _parameters(method)


def _parameters(function):
    """A parameter that can be passed by position has that position in front."""
    words = ["async"] if inspect.iscoroutinefunction(function) else []
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name[0] != "_"]
    for position, one in enumerate((one for one in parameters if one.name != "self"), 1):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            words.append("*" if one.kind is one.VAR_POSITIONAL else "**")
            continue
        name = one.name if one.kind is one.KEYWORD_ONLY else f"{position}:{one.name}"
        is_plain = isinstance(one.default, str | int | float | None)
        words.append(f"{name}!" if one.default is one.empty else name + (_default(one.default) if is_plain else ""))
    return words


def _default(value):
    return "=" + json.dumps(value).replace(" ", "\\u0020")


def _choices(values):
    return f"({'|'.join(sorted(str(value).replace(' ', '_') for value in values))})" if values else ""


def command_lines(command=None, place="command backstay"):
    command = command or entry_points(group="console_scripts")["backstay"].load()
    words = []
    arguments = [one for one in command.params if isinstance(one, click.Argument)]
    for position, one in enumerate(arguments, 1):
        words.append(f"argument{position}" + "…" * (one.nargs == -1) + _accepted(one))
    for one in command.params:
        if one not in arguments and not one.hidden:
            takes = "" if one.is_flag else ":value" * one.nargs + "…" * one.multiple
            words += [flag + takes + _accepted(one) for flag in (*one.opts, *one.secondary_opts)]
    yield place, sorted(words)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in sorted(command.list_commands(context)):
            yield from command_lines(command.get_command(context, name), f"{place} {name}")


def _accepted(parameter):
    choices = [getattr(choice, "value", choice) for choice in getattr(parameter.type, "choices", ())]
    return _choices(choices) + "!" * parameter.required


def http_lines():
    document = _served_document()
    schemas = document["components"]["schemas"]
    for path, methods in sorted(document["paths"].items()):
        for method, route in methods.items():
            place = f"http {path.replace('/v1/agents/{agent}/', '')}"
            yield place, [method.upper(), path, f"role:{route['tags'][0]}"]
            for side, part in (("in", route["requestBody"]), ("out", route["responses"]["200"])):
                schema = part["content"]["application/json"]["schema"]
                yield from _schema_lines(f"{place} {side}", schema, schemas, is_input=side == "in")
    [problem] = {json.dumps(one["content"]) for one in document["components"]["responses"].values()}
    yield from _schema_lines("http error", json.loads(problem)["application/json"]["schema"], schemas, is_input=False)


def _served_document():
    code = "from importlib.metadata import entry_points as e; e(group='console_scripts')['backstay'].load()()"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-u", "-c", code, "serve", "--port", "0", "--watch-every", "0", "--json"]
        environment = {**os.environ, "BACKSTAY_URL": f"{folder}/backstay.db"}
        with subprocess.Popen(command, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
            try:
                printed = server.stdout.readline()
                while printed and not printed.rstrip().endswith("}"):
                    printed += server.stdout.readline() or sys.exit("the server ended before it gave its address")
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with opener.open(json.loads(printed)["url"] + "/openapi.json") as answer:
                    return json.load(answer)
            finally:
                server.terminate()


def file_lines():
    for package in ("backstay.core", "backstay.manifest", "backstay.evidence"):
        for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
            if not module.name.endswith("__main__"):
                import_module(module.name)
    records = set(_subclasses(msgspec.Struct))
    for name, fields in FILES.items():
        found = [_file_lines(name, record) for record in records if fields <= set(record.__struct_fields__)]
        [lines] = [lines for lines in found if not any("schema_path" in words for _, words in lines)]
        yield from lines


def _file_lines(name, record):
    [schema], schemas = msgspec.json.schema_components([record])
    return list(_schema_lines(f"file {name}", schema, schemas, is_input=True))


def _subclasses(kind):
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _alternatives(schema, schemas):
    if "$ref" in schema:
        return _alternatives(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    return [found for one in schema.get("anyOf", ()) for found in _alternatives(one, schemas)] or [schema]


def _schema_lines(place, schema, schemas, *, is_input, inside=()):
    """The keys of each object in a JSON Schema. `[]` is an item of a list, and `.*` a value of a mapping."""
    for one in _alternatives(schema, schemas):
        if any(one is outer for outer in inside):
            continue
        parts = {f".{key}": part for key, part in sorted(one.get("properties", {}).items())}
        tags = [part["enum"][0] for part in parts.values() if len(part.get("enum", ())) == 1]
        here = place + "".join(f"<{tag}>" for tag in tags)
        if parts:
            required = one.get("required", ()) if is_input else ()
            yield (
                here,
                [_key(key[1:], part, schemas, is_input) + "!" * (key[1:] in required) for key, part in parts.items()],
            )
        parts |= {"[]": one.get("items"), ".*": one.get("additionalProperties")}
        parts |= {f"[{index}]": part for index, part in enumerate(one.get("prefixItems", ()))}
        for step, part in parts.items():
            if isinstance(part, dict):
                yield from _schema_lines(here + step, part, schemas, is_input=is_input, inside=(*inside, one))


def _key(name, schema, schemas, is_input):
    values = [value for one in _alternatives(schema, schemas) for value in one.get("enum", ())]
    default = schema.get("default") if is_input else None
    return name + _choices(values) + (_default(default) if isinstance(default, str | int | float) else "")


def describe():
    """Returns the words at each place."""
    surface = {}
    for lines in (python_lines(), command_lines(), file_lines(), http_lines()):
        for place, words in lines:
            surface[place] = list(dict.fromkeys([*surface.get(place, ()), *words]))
    return surface


def _under(place, surface):
    """The place and all that is inside it, by the rest of their names."""
    rests = {other[len(place) :]: words for other, words in surface.items() if other.startswith(place)}
    return {rest: words for rest, words in rests.items() if rest[:1] in ("", ".", "[")}


def write(surface):
    lines, first, skipped = [], {}, set()
    for place, words in surface.items():
        if place in skipped:
            continue
        inside = _under(place, surface)
        same = first.setdefault(repr(inside), place) if place.startswith("http") and len(words) > 2 else place
        if same != place:
            skipped |= {place + rest for rest in inside}
        lines.append(" ".join([f"{place}:", *(words if same == place else ["->", same])]))
    return "\n".join(lines) + "\n"


def read(text):
    surface = {}
    for line in text.splitlines():
        place, _, words = f"{line} ".partition(": ")
        if words.startswith("-> "):
            surface |= {place + rest: same for rest, same in _under(words[3:].strip(), surface).items()}
        else:
            surface[place] = words.split()
    return surface


if __name__ == "__main__":
    sys.stdout.buffer.write(write(describe()).encode())
