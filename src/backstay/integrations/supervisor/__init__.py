"""`backstay exec`: a process that is kept running on the active release's files."""
