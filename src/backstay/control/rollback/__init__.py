"""Rolling back. `procedure.roll_back` is the way in."""
