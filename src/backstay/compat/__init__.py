"""Decides whether one JSON Schema accepts all that another does, and finds a *witness* if it doesn't.

`check` is the way in. `document` reads a schema, `keywords` turns it into the constraints of `logic`, and `search`
looks for a value that meets the writer's and breaks the reader's, which `witnesses` and `patterns` build. `hazards`
finds the changes that leave a value valid but alter its meaning.
"""

from backstay.compat.check import SchemaCheck, ToolsCheck, check_schemas, check_tools
from backstay.compat.hazards import Hazard

__all__ = ["Hazard", "SchemaCheck", "ToolsCheck", "check_schemas", "check_tools"]
