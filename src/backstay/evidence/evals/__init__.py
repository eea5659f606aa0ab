"""Running a user's eval command on a release's files."""
