"""OpenClaw: finding its places and tools, running it under `backstay exec`, and its plugin."""
