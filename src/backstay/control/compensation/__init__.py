"""Undoing effects, or handing them to their owners. `procedure.compensate` is the way in."""
