"""What shows that a release works."""
