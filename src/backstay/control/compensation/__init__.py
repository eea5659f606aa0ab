"""Undoes effects, or hands them to their owners. Start at `procedure.compensate`."""
