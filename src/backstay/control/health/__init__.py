"""What each release does: counting it, reporting it, and judging a newly active release by it."""
