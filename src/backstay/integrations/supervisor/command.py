"""The supervised command, whose paths were typed in one folder and are used in another."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.release import Spec
from backstay.manifest.checkout import digests_of

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    project: Path
    typed_in: Path

    def arguments(self, release: str, spec: Spec, checkout: Path = Path()) -> list[str]:
        """A file of the release means the checkout's copy, however it is spelt. Any other stays where it is."""
        files = digests_of(spec)

        def moved(word: str, is_program: bool) -> str:
            if is_program and os.sep not in word:
                return word  # It is looked up on PATH.
            option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
            path = Path(os.path.normpath(self.typed_in / value))
            inside = path.relative_to(self.project).as_posix() if path.is_relative_to(self.project) else ""
            if inside in files:
                return f"{option}{equals}{checkout / inside}"
            if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
                return word
            if inside.endswith(_SCRIPTS) and not is_program:
                raise InvalidInput(
                    f"{inside} is not part of {release}, so it would not roll back",
                    hint="Add it to `files` in the manifest, and release that.",
                )
            return f"{option}{equals}{path}"

        return [moved(word, is_program=index == 0) for index, word in enumerate(self.words)]

    def uses_this_python(self) -> bool:
        found = shutil.which(self.words[0])
        return found is not None and Path(found).absolute().parent == Path(sys.executable).parent
