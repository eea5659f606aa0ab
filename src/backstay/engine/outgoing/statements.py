"""Says what an SQL statement may do, from its words alone. What it doesn't recognise counts as a write."""

import re
from typing import Literal

Kind = Literal["read", "maybe", "write", "commit", "rollback"]
"""A `maybe` is a query that calls a function which could write."""

_QUOTED = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*+'|"[^"]*+"|--[^\n]*+|/\*.*?(?:\*/|\Z)|\$(\w*+)\$.*?(?:\$\1\$|\Z)""",
    re.DOTALL,
)
_WORD = re.compile(r"[a-z_]\w*")
_CALLED = re.compile(r"(?<![\w.])(?:pg_catalog\.)?([\w.]++)\s*+\(")
_WRITES_INSIDE = re.compile(r"\b(insert|delete|merge|into|(?<!for )(?<!key )update)\b")
_QUERIES = {"select", "with", "values", "table", "explain", "declare"}
_HARMLESS = _WORD.findall(
    "begin start savepoint release set reset show fetch move close listen unlisten discard deallocate lock"
)
# Keywords that a bracket can follow, types, and the built-in functions that lookups commonly use.
_NEVER_WRITE = _WORD.findall(
    """select from where and or not in any all some exists as on using join values over filter by when then else case
    having union intersect except distinct between like ilike limit offset lateral materialized row array group is
    cast numeric decimal varchar char timestamp timestamptz count sum min max avg coalesce nullif greatest least
    lower upper length trim substring substr concat replace position round abs floor ceil now date date_trunc date_part
    extract age to_char to_date to_timestamp array_agg string_agg json_agg jsonb_agg json_build_object
    jsonb_build_object row_to_json to_json to_jsonb unnest generate_series row_number rank bool_and bool_or version
    current_schema current_database current_setting to_regtype to_regclass pg_advisory_unlock_all"""
)


def classify(sql: str) -> list[tuple[str, Kind]]:
    """Returns the keyword and the kind of each statement in the text."""
    # A quoted name becomes a word that is not known, in case it names a function.
    text = _QUOTED.sub(lambda found: "_" if found[0][0] == '"' else " ", sql).lower()
    statements = (" ".join(statement.split()) for statement in text.split(";"))
    return [_classify(word[0], statement) for statement in statements if (word := _WORD.search(statement))]


def _classify(word: str, statement: str) -> tuple[str, Kind]:
    kind: Kind = "write"
    if word in ("commit", "end") or statement.startswith("prepare transaction"):
        kind = "write" if statement.startswith("commit prepared") else "commit"
    elif word in ("rollback", "abort"):
        kind = "read" if " to " in statement else "rollback"
    elif word in _HARMLESS or (word == "copy" and " to stdout" in statement and "(" not in statement):
        kind = "read"
    elif word in _QUERIES and not _WRITES_INSIDE.search(statement):
        kind = "read" if all(name in _NEVER_WRITE for name in _CALLED.findall(statement)) else "maybe"
    return word.upper()[:20], kind
