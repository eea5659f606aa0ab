"""OpenClaw: drafting a release from its config, running it under `backstay exec`, and its plugin."""

from backstay.integrations.openclaw.drafting import draft_from_config

__all__ = ["draft_from_config"]
