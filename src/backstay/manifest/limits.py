"""What a manifest and a release may hold. Each bound is far above what real agents need."""

import re

from backstay.core.errors import InvalidInput

MIB = 1024 * 1024
MAX_DOCUMENT_BYTES = 2 * MIB
MAX_DEPTH = 64
MAX_VALUES = 200_000
"""In one document, counting a YAML alias each time that it is used."""
MAX_EXPANDED_TEXT = 16 * MIB
"""Characters in one document, counted likewise."""
MAX_TOOLS = 2_000
MAX_FILES = 20_000
MAX_FILE_BYTES = 32 * MIB
MAX_SPEC_BYTES = 64 * MIB
"""Prompts and schema files, counted at each use, since each use is a copy in every worker's memory."""
MAX_RELEASE_BYTES = 256 * MIB
MAX_PATH_LENGTH = 1024
MAX_SECONDS = 10 * 365 * 86_400
MAX_COUNT = 2**31 - 1

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def check_name(name: str) -> None:
    """Names of agents, tools, prompts and checks go into commands, URLs and file names."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:140]!r} is not a valid name",
            hint="Use 1 to 128 ASCII letters, digits, '_', '-' or '.', and don't start with '-' or '.'.",
        )
