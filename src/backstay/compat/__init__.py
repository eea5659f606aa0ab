"""Schema inclusion and witnesses."""

from backstay.compat.check import SchemaCheck, ToolsCheck, check_schemas, check_tools
from backstay.compat.hazards import Hazard

__all__ = ["Hazard", "SchemaCheck", "ToolsCheck", "check_schemas", "check_tools"]
