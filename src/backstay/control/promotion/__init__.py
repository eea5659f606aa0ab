"""Promoting. `procedure.prepare_and_promote` is the way in."""
