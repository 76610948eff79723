"""Temporal models: one step's plan, in a loop that carries the separator."""
