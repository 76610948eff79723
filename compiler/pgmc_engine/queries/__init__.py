"""Exact inference in a static model: select the factors, slice them, and run a plan."""
