"""Schema inclusion and witnesses."""
