"""Budgets as an operator sees them: counting what was spent before, how full each is, and trying a policy out."""
