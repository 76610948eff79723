"""The planner: from scopes and sizes to an elimination order, a contraction tree, and ops.

It reads no factor values.
"""
