"""The fault drill: the eight boundaries, with real processes, in stores that are thrown away."""
