"""Whether a release's prompts, tool schemas and answer fit its model's context window."""

import json
import math
import re
import threading
from collections.abc import Callable
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.core.models import parse_id
from backstay.core.record import Record
from backstay.core.release import Model, NamedModel, Spec

Count = Callable[[str], int]

ESTIMATE = "estimate"
_ANSWER_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens", "maxOutputTokens", "maxTokens")
_ASCII_PIECE = re.compile(r"[A-Z]?[a-z]{1,4}| {2,8}| (?=[0-9])|[\x00-\x1f!-\x7f]")
_TOKENS_PER_OTHER_BYTE = 0.7
_tiktoken_loading = threading.Lock()


class ContextFit(Record, frozen=True):
    """The tokens that a model is sent and may answer with, beside its window."""

    prompts: int
    tools: int
    max_tokens: int
    window: int | None
    window_source: str | None
    """`manifest` or `genai-prices`."""
    counted_with: str
    """The declared tokenizer, or `estimate`."""
    hint: str | None = None
    """Why the declared tokenizer was not used, and how to get it."""

    @property
    def total(self) -> int:
        """The tokens that the window must hold."""
        return self.prompts + self.tools + self.max_tokens

    @property
    def fits(self) -> bool | None:
        """Whether they fit, or None if the window is not known."""
        return None if self.window is None else self.total <= self.window

    def describe(self) -> str:
        """Returns the counts and the verdict, for a checklist."""
        method = "a cautious estimate" if self.counted_with == ESTIMATE else f"by {self.counted_with}"
        needs = (
            f"{self.total:,} tokens ({method}: prompts {self.prompts:,}, tools {self.tools:,}, "
            f"max_tokens {self.max_tokens:,})"
        )
        if self.window is None:
            return f"{needs}; the window is unknown, so set model.context_window"
        return f"{needs} {'fit' if self.fits else 'exceed'} the window of {self.window:,} ({self.window_source})"


class _Unavailable(Exception):
    """The tokenizer is well named, but not on this machine."""


def context_fit(spec: Spec, name: str | None = None, *, download: bool = False, root: Path = Path()) -> ContextFit:
    """Counts what the main model, or the named one, is sent. A tokenizer's path is relative to `root`.

    A named model is counted with the prompt of the same name. The main one has all other prompts, and the tools.
    A tokenizer that is not installed, or not downloaded, gives the estimate and a hint.
    """
    count: Count = estimate_tokens
    counted_with, hint = ESTIMATE, None
    model = spec.models[name] if name else spec.every_model()["model"]
    if model.tokenizer:
        try:
            count, counted_with = _load(model.tokenizer, download, root), model.tokenizer
        except _Unavailable as error:
            hint = f"{model.tokenizer} {error}"
    prompts = (prompt for key, prompt in spec.prompts.items() if (key == name if name else key not in spec.models))
    tools = (
        json.dumps({"name": key, "description": tool.description, "parameters": tool.schema}, ensure_ascii=False)
        for key, tool in spec.tools.items()
    )
    window, source = _window(model)
    return ContextFit(
        prompts=sum(count(prompt.text) for prompt in prompts),
        tools=0 if name else sum(map(count, tools)),
        max_tokens=max(_answer_limit(model, setting) for setting in _ANSWER_LIMITS),
        window=window,
        window_source=source,
        counted_with=counted_with,
        hint=hint,
    )


def estimate_tokens(text: str) -> int:
    """Estimates high: a token for each short run of letters, each digit and each mark, and two a CJK character."""
    other_bytes = len(text.encode(errors="replace")) - len(text.encode("ascii", errors="ignore"))
    return _ASCII_PIECE.subn("", text)[1] + math.ceil(other_bytes * _TOKENS_PER_OTHER_BYTE)


def _answer_limit(model: NamedModel, name: str) -> int:
    value = model.sampling.get(name) or 0
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
        raise InvalidInput(f"sampling.{name} is {value!r}, which is not a whole number")
    return max(0, int(value))  # Some local servers take -1 for no limit.


def _window(model: Model) -> tuple[int | None, str | None]:
    if model.context_window is not None:
        return model.context_window, "manifest"
    # The smallest, since the same prompts go to a fallback.
    windows = [window for name in (model.id, *model.fallbacks) if name and (window := _listed_window(name))]
    return (min(windows), "genai-prices") if windows else (None, None)


def _listed_window(model_id: str) -> int | None:
    from genai_prices.data_snapshot import get_snapshot

    model = parse_id(model_id)
    provider = "aws" if model.provider == "bedrock" else model.provider
    try:
        return get_snapshot().find_provider_model(model.name, None, provider, None)[1].context_window
    except LookupError:
        return None


def _load(tokenizer: str, download: bool, root: Path) -> Count:
    library, _, name = tokenizer.partition(":")
    if library not in ("tiktoken", "huggingface") or not name:
        raise InvalidInput(
            f"model.tokenizer is {tokenizer!r}, which names no tokenizer",
            hint="Write tiktoken:NAME, such as tiktoken:o200k_base, or huggingface:NAME or huggingface:PATH.",
        )
    try:
        return _tiktoken(name, download) if library == "tiktoken" else _huggingface(name, download, root)
    except ImportError as error:
        raise _Unavailable(f"is not installed: pip install 'backstay[{library}]'") from error
    except OSError as error:
        raise _Unavailable(
            f"could not be downloaded: {error}" if download else "is not on this machine: validate with --download"
        ) from error


def _tiktoken(name: str, download: bool) -> Count:
    from unittest.mock import patch

    import tiktoken
    import tiktoken.load

    read_file = tiktoken.load.read_file

    def read_if_allowed(location: str) -> bytes:
        if "://" in location and not download:
            raise FileNotFoundError(location)
        return read_file(location)

    known = tiktoken.list_encoding_names()
    try:
        encoding_name = name if name in known else tiktoken.encoding_name_for_model(name)
    except KeyError:
        raise InvalidInput(f"tiktoken has no encoding {name!r}", hint=f"Use one of {', '.join(known)}.") from None
    # tiktoken has no offline switch. It calls read_file only for what its cache lacks.
    with _tiktoken_loading, patch.object(tiktoken.load, "read_file", read_if_allowed):
        encoding = tiktoken.get_encoding(encoding_name)
    return lambda text: len(encoding.encode_ordinary(text))


def _huggingface(name: str, download: bool, root: Path) -> Count:
    from tokenizers import CompiledTokenizer, Tokenizer

    path = root / name
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and not name.endswith(".json"):
        path = _hub_file(name, download)
    try:
        tokenizer = Tokenizer.from_file(path)
        # A tokenizer.json may cut or pad every text to the length that its model was trained on.
        tokenizer.truncation = None
        tokenizer.padding = None
        compiled: CompiledTokenizer = tokenizer.compile()
    except (OSError, ValueError) as error:
        raise InvalidInput(f"model.tokenizer: can't load {path}: {error}") from error
    return lambda text: len(compiled.encode(text, add_special_tokens=False))


def _hub_file(name: str, download: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    # Not hf_hub_download(local_files_only=True), which still makes a request, to fill in its user agent.
    fetch = hf_hub_download if download else try_to_load_from_cache
    try:
        found = fetch(repository, "tokenizer.json", revision=revision or None)
    except ValueError as error:
        raise InvalidInput(f"model.tokenizer: {name} is neither a file nor a Hugging Face name") from error
    if not isinstance(found, str):
        raise FileNotFoundError(name)
    return Path(found)
