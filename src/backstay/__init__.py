"""Release, fence and roll back AI agents."""
