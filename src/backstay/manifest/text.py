"""Reading files, and the one form in which their text is kept."""

import re
import stat
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.manifest.limits import MAX_FILE_BYTES, MIB

_MARKS = re.compile(rb"\A(?:\xef\xbb\xbf)++")


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidInput(f"{path} is not a regular file")
        if status.st_size > limit:
            raise InvalidInput(f"{path} is larger than the limit of {limit // MIB} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} can't be read: {error.strerror}") from None


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    text = as_text(_plain(read_bytes(path, limit)))
    if text is None:
        raise InvalidInput(f"{path} is not UTF-8 text", hint="Save it as UTF-8.")
    return text


def read_stored_form(path: Path) -> bytes:
    """Text with LF line ends and no byte-order mark; anything else untouched."""
    content = read_bytes(path)
    # A PDF can be pure ASCII, yet it holds byte offsets.
    if path.suffix == ".py" or (as_text(content) is not None and not content.startswith(b"%PDF-")):
        return _plain(content)
    return content


def as_text(content: bytes) -> str | None:
    try:
        return None if b"\0" in content else content.decode()
    except UnicodeDecodeError:
        return None


def _plain(content: bytes) -> bytes:
    return _MARKS.sub(b"", content).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
