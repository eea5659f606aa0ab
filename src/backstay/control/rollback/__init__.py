"""Rolls a release back. Start at `procedure.roll_back`."""
