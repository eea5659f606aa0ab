"""Checks that a policy's rules mean what they say: alone, against one tool's schema, and across releases."""
