"""Files on disk to a release, and back."""
