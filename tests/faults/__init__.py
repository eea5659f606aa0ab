"""Real faults under load. The tests are short; `python -m tests.faults` is the long run."""
