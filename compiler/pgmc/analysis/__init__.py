"""Structural analysis: what a model's graph implies for any parameter values."""

from pgmc.analysis.assertions import check_assertions

MAX_LISTED = 20  # the default length of each list in an analysis

__all__ = ["MAX_LISTED", "check_assertions"]
