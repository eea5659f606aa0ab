"""Whether a release can read the state and queued work that others wrote, and bridges for when it can't."""
