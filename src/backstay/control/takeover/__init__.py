"""Whether a release can take over the state and queued work that others wrote, and bridges for when it can't."""
