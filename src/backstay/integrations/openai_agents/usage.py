"""Passes the tokens that the SDK has counted on to the release's health."""

from agents import Usage

from backstay.integrations.chats.chat import Chat


class UsageMeter:
    """It is shared with the agents that a run uses as tools, since the SDK gives them the same `Usage`."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Usage, int]] = {}
        self._models: dict[int, str] = {}

    def expect(self, chat: Chat, usage: Usage, model: str) -> None:
        """Notes which model answers next. What a resumed run had used before is left out."""
        self.report(chat)
        self._seen.setdefault(id(usage), (usage, len(usage.request_usage_entries)))
        self._models[id(usage)] = model

    def report(self, chat: Chat) -> None:
        """Adds each request since the last report."""
        for key, (usage, seen) in list(self._seen.items()):
            for each in usage.request_usage_entries[seen:]:
                chat.used(
                    self._models[key], each.input_tokens, each.output_tokens, each.input_tokens_details.cached_tokens
                )
            self._seen[key] = (usage, len(usage.request_usage_entries))
