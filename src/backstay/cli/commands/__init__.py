"""The commands, grouped by subject.

Running a command imports its whole module, so whatever is slow to import is imported by the function that needs it.
"""
