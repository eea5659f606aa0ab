"""What a model id promises: whether it can move, when it retires, and which answers are that model."""

import re
from datetime import date
from functools import lru_cache
from typing import Literal

from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.release import Model, Release, Spec

ModelKind = Literal["pinned", "moving", "unverifiable"]

_WEAKEST_LAST: tuple[ModelKind, ...] = ("pinned", "unverifiable", "moving")
_SPELLINGS = {
    "anthropic": "anthropic",
    "openai": "openai openai-chat openai-responses",
    "google": "google gemini google-gla google-genai google-cloud google-vertex google-vertexai vertex "
    "vertex-ai google-anthropic-vertex anthropic-vertex",
    "bedrock": "bedrock bedrock-converse amazon-bedrock anthropic-bedrock aws",
    "azure": "azure azure-openai azure-ai",
    "ollama": "ollama ollama-chat",
    "huggingface": "huggingface hf",
    "mistral": "mistral mistralai",
    "x-ai": "x-ai xai grok",
    "together": "together together-ai",
    "fireworks": "fireworks fireworks-ai",
    **{name: name for name in ("openrouter", "groq", "deepseek", "cohere", "cerebras", "perplexity")},
}
_PROVIDERS = {spelling: provider for provider, names in _SPELLINGS.items() for spelling in names.split()}
_PREFIX = re.compile(r"(?:(?:gateway|litellm|litellm_proxy)[/:])?(?:([a-z_-]+)[/:])?")
_BEDROCK_MAKER = re.compile(
    r"^(?:[a-z-]+\.)?(?:anthropic|amazon|meta|mistral|cohere|ai21|deepseek|openai|qwen|writer|google)\."
)
_OPENAI = re.compile(r"(?:chat)?gpt-(?!oss)|o\d(?:-|$)|codex-")
_OPENAI_MODEL_NAME = re.compile(r"(?:gpt-[\d-]+o?|o\d)(?:-(?:mini|nano|turbo|pro|codex|sol|terra|luna))*")
_PINNED_WITHOUT_DATE = {"gpt-5-6-sol"}
_OPENAI_TIER = re.compile(r"(gpt-[\d-]+)-(?:sol|terra|luna|astra)")
_CLAUDE = re.compile(r"claude-(?:([a-z]+)-(\d+)(?:-(\d\d?))?|(\d+)(?:-(\d))?-([a-z]+))")
_SNAPSHOT = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d\d-\d{4}|(?<=preview-)\d\d-\d\d|\d{4}|00\d)(?=$|-preview$)")
_REVISION = re.compile(r"sha256[:-][0-9a-f]{64}|[0-9a-f]{40}")
_TAG = re.compile(r"v?\d|latest$|instruct|mini$|small$|medium$|large$")
_MAKER_WORD = re.compile(
    r"(?:(?:chat)?gpt|claude|sonnet|opus|haiku|gemini|gemma|llama|qwen|mi[sx]tral|deepseek|grok|command|nova|phi|kimi"
    r"|glm)\d*|o\d"
)
_VARIANT_WORD = re.compile(
    r"v?\d\w*|mini|nano|turbo|pro|codex|sol|terra|luna|astra|flash|lite|small|medium|large|audio|search|realtime"
    r"|preview"
)
_REPEATED = re.compile(r"(.{2,200}?)\1+")
_RENAMED = {"gpt-4-turbo-preview": "gpt-4-preview"}
"""Aliases whose snapshots go by another name."""


class ModelClass(Record, frozen=True):
    """Whether a model id always names the same model, and how that is known."""

    kind: ModelKind
    reason: str


class Retirement(Record, frozen=True):
    """The day on which a provider withdraws a model."""

    on: date
    days_left: int

    @property
    def retired(self) -> bool:
        """Whether that day has come."""
        return self.days_left <= 0


class ModelId(Record, frozen=True):
    """An id, taken apart so that every host's spelling of a model has the same family and snapshot."""

    provider: str | None
    name: str
    """As the provider spells it, in lower case."""
    family: str
    snapshot: str | None
    revision: str | None
    """What follows `@`: a commit, a digest or a branch."""
    latest: bool


@lru_cache(maxsize=256)
def parse_id(model_id: str) -> ModelId:
    """Takes a model id apart, in any host's or framework's spelling."""
    provider, name = _split_provider(model_id.strip().lower())
    family, _, revision = name.partition("@")
    if revision.isdigit() and len(revision) <= 8:  # Vertex writes the snapshot there.
        family, revision = name, ""
    family, on_bedrock = _BEDROCK_MAKER.subn("", family.rpartition("/")[2])
    provider = provider or ("bedrock" if on_bedrock else _maker(name))
    if provider in ("openrouter", "huggingface"):  # After the colon comes a route, not a model.
        family = family.partition(":")[0]
    family, latest = re.subn(r"[-:]latest$", "", family.removesuffix("[1m]").replace(".", "-"))
    version = None
    if (on_bedrock or family.startswith("claude-")) and (
        found := re.search(r"-(v\d+(?::\d+)?)(?::\w+)?(?=$|@)", family)
    ):
        family, version = family.replace(found[0], ""), found[1]
    snapshot = _SNAPSHOT.search(family)
    family = _SNAPSHOT.sub("", family).replace("gpt-35", "gpt-3-5")
    if claude := _claude(family):
        family, version = "claude-{}-{}-{}".format(*claude), None
    return ModelId(
        provider,
        name,
        _RENAMED.get(family, family),
        snapshot[1].replace("-", "") if snapshot else version,
        revision or None,
        bool(latest) or revision == "latest",
    )


def _split_provider(text: str) -> tuple[str | None, str]:
    prefix = _PREFIX.match(text)
    assert prefix is not None
    if provider := _PROVIDERS.get((prefix[1] or "").replace("_", "-")):
        return provider, text[prefix.end() :]
    if prefix[1] is None:
        return None, text[prefix.end() :]
    if text.startswith("arn:aws"):
        return "bedrock", text
    # An unknown word before a colon is a provider, unless it marks a fine-tune or a tag follows it.
    rest = text[prefix.end() :]
    if prefix[0].endswith(":") and prefix[1] != "ft" and not _TAG.match(rest):
        return prefix[1], rest
    return None, text


def named_provider(model_id: str) -> str | None:
    """Returns the provider that an id spells out, as opposed to the maker that its name suggests."""
    return _split_provider(model_id.strip().lower())[0]


def _maker(name: str) -> str | None:
    if name.startswith("claude-"):
        return "anthropic"
    if name.startswith(("gemini-", "models/gemini-")):
        return "google"
    return "openai" if _OPENAI.match(name) else None


def _claude(family: str) -> tuple[str, int, int] | None:
    """Returns a Claude model's tier and version, which Anthropic has written in either order."""
    if not (found := _CLAUDE.fullmatch(family)):
        return None
    return found[1] or found[6], int(found[2] or found[4]), int(found[3] or found[5] or 0)


def classify(model: Model) -> ModelClass:
    """Returns the weakest promise among the model and its fallbacks, since any of them may answer."""
    if model.pinned is False:
        return ModelClass("moving", "the manifest says `pinned: false`")
    classes = [_classify_id(model.id) if model.id else ModelClass("unverifiable", "the host picks the model")]
    classes += [ModelClass(c.kind, f"fallback {c.reason}") for c in map(_classify_id, model.fallbacks)]
    weakest = max(classes, key=lambda found: _WEAKEST_LAST.index(found.kind))
    if model.pinned and weakest.kind == "moving":
        return ModelClass("moving", f"{weakest.reason}, whatever `pinned: true` says")
    if model.pinned and model.id and weakest.kind == "unverifiable":
        return ModelClass("pinned", f"the manifest vouches for it, though {weakest.reason}")
    return weakest


def classify_all(spec: Spec) -> ModelClass:
    """Returns the weakest promise among a release's models. A model that the host picks is left out."""
    classes = [
        (classify(model), "" if component == "model" else f"{component}: ")
        for component, model in spec.every_model().items()
        if model.id
    ]
    kind: ModelKind = max((found.kind for found, _ in classes), key=_WEAKEST_LAST.index, default="pinned")
    reasons = "; ".join(label + found.reason for found, label in classes if found.kind == kind)
    return ModelClass(kind, reasons or "the host picks the model")


def _classify_id(model_id: str) -> ModelClass:
    kind, reason = _promise(parse_id(model_id))
    return ModelClass(kind, f"{model_id} {reason}")


def _promise(model: ModelId) -> tuple[ModelKind, str]:
    if model.provider == "azure":
        return "unverifiable", "names a deployment, which Azure may upgrade unless it is NoAutoUpgrade"
    if model.revision and _REVISION.fullmatch(model.revision):
        return "pinned", "names its exact content"
    if model.latest:
        return "moving", "follows the latest version"
    if model.provider == "ollama":
        return "moving", "is a tag, which a pull can replace; add @sha256:DIGEST from /api/tags"
    if model.provider == "huggingface":
        return "moving", "is a branch or a tag; add @COMMIT, in full"
    if model.family.startswith("gemini-"):
        if {"preview", "exp"} & set(model.family.split("-")):
            return "moving", "is a preview, which Google may replace"
        return "unverifiable", "is a stable id, which Google doesn't promise to keep unchanged"
    if claude := _claude(model.family):
        if model.snapshot or claude[1:] >= (4, 6):
            return _pinned_at(model, "anthropic", "bedrock", "google")
        return "moving", "is an alias for the newest snapshot; use the dated id"
    if model.provider == "bedrock" and model.snapshot:
        return "pinned", "names one version"
    if model.provider in ("openai", "openrouter") and _OPENAI.match(model.family):
        if model.snapshot or model.family in _PINNED_WITHOUT_DATE:
            return _pinned_at(model, "openai")
        if not _OPENAI_TIER.fullmatch(model.family):  # Some of these are snapshots, so the name can't say.
            return "moving", "is an alias for the newest snapshot; use a dated id"
    return "unverifiable", "is not known to be either a snapshot or an alias"


def _pinned_at(model: ModelId, *hosts: str) -> tuple[ModelKind, str]:
    if model.provider in hosts:
        return "pinned", "names one snapshot"
    return "unverifiable", "names a snapshot, but through a host that makes no known promise"


def retirement(model: Model, today: date) -> Retirement | None:
    """Returns the model's retirement, or None if the manifest gives no date."""
    if model.retires is None:
        return None
    try:
        on = date.fromisoformat(model.retires)
    except ValueError:
        raise InvalidInput(
            f"model.retires is {model.retires!r}, which is not a date", hint="Write it as YYYY-MM-DD."
        ) from None
    return Retirement(on, (on - today).days)


def retirements(spec: Spec, today: date) -> dict[str, Retirement]:
    """Returns the retirement of each of a release's models that has a date, by model id, soonest first."""
    dated = [(ends, str(model.id)) for model in spec.every_model().values() if (ends := retirement(model, today))]
    found: dict[str, Retirement] = {}
    for ends, model_id in sorted(dated, key=lambda pair: pair[0].on):
        found.setdefault(model_id, ends)
    return found


def model_drift(release: Release, answered: str, name: str | None = None) -> str | None:
    """Says how an answer contradicts the named model or, with no name, every model of the release."""
    models = [release.model_for(name)] if name else [release.model, *release.spec.models.values()]
    if any(same_model(model, answered) for model in models):
        return None
    return f"model {answered} answered, and {release.id} has {', '.join(str(model.id) for model in models)}"


def same_model(model: Model, answered: str) -> bool:
    """Says whether the model that answered can be the release's, or one of its fallbacks."""
    if not model.id or not answered.strip():
        return True
    answer = parse_id(_said_once(answered))
    return any(_answers_for(parse_id(declared), answer) for declared in (model.id, *model.fallbacks))


def model_that_answered(asked: str, answered: str | None) -> str:
    """Returns the name to judge drift by. A gateway may answer with a name of its own, which shows nothing."""
    if answered and (not asked or _model_words(parse_id(_said_once(answered)))):
        return _said_once(answered)
    return asked


def _said_once(answered: str) -> str:
    """Returns the name once. A client that adds up a stream's chunks repeats it for each chunk that carried it."""
    repeated = _REPEATED.fullmatch(answered)
    return repeated[1] if repeated else answered


def _model_words(model: ModelId) -> list[str]:
    """Returns the words of a name that tell one model from another, or none if it has no known maker's word."""
    words = re.split(r"[-_:]", model.family)
    if not any(map(_MAKER_WORD.fullmatch, words)):
        return []
    return sorted(word for word in words if _MAKER_WORD.fullmatch(word) or _VARIANT_WORD.fullmatch(word))


def _may_be_alias(declared: ModelId, answer: ModelId) -> bool:
    """Says whether a gateway's name, such as `smart`, `claude-sonnet` or `team-gpt-4o`, can stand for this model."""
    told, real = _model_words(declared), _model_words(answer)
    if not real or declared.revision or (told and declared.snapshot):
        return False
    has_version = any(char.isdigit() for word in told for char in word)
    return told == real and answer.family in declared.family if has_version else set(told) <= set(real)


def _answers_for(declared: ModelId, answer: ModelId) -> bool:
    if _names_no_model(declared):
        return True
    if not _same_family(declared, answer):
        return not (declared.latest and _model_words(declared)) and _may_be_alias(declared, answer)
    # Servers seldom echo a revision, so only a different one tells.
    if declared.revision and answer.revision and _REVISION.fullmatch(declared.revision):
        return declared.revision == answer.revision
    if declared.snapshot is None or declared.snapshot == answer.snapshot:
        return True
    # An alias in the answer means that the alias was called, except where hosts drop the snapshot.
    drops_it = declared.provider in ("azure", "openrouter") or declared.snapshot.startswith("v")
    return answer.snapshot is None and drops_it


def _names_no_model(declared: ModelId) -> bool:
    """Says whether the id is of a deployment, a profile or a router, and so says nothing of the model behind it."""
    if declared.provider == "azure":
        return not (_OPENAI_MODEL_NAME.fullmatch(declared.family) or _claude(declared.family))
    if declared.provider == "openrouter":
        return declared.family == "auto"
    return any(f":{kind}/" in declared.name for kind in ("application-inference-profile", "provisioned-model"))


def _same_family(declared: ModelId, answer: ModelId) -> bool:
    if declared.family == answer.family:
        return True
    if declared.latest and not any(char.isdigit() for char in declared.family):
        # gemini-flash-latest is answered by whichever Flash is newest.
        words = [word for word in answer.family.split("-") if not word.isdigit() and word != "preview"]
        return declared.family.split("-") == words
    return declared.snapshot is None and answer.family == f"{declared.family}-sol"  # gpt-5.6 is its alias.
