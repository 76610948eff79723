"""Approximate inference for models whose treewidth is too high for exact inference.

grounding     builds a `graph` under the evidence; `constraints` and `large_terms` simplify it
schedule      lays the variables out in blocks of one color, from `coloring`
messages      the message update that `bp` and `dual` share
conditionals  the full conditionals that `gibbs` and the local search of `decoding` share. They
              read `implicit` factors, and a graph that `reduction` and `merging` have reduced

`backends.numba.fields` has the inner loops of `messages` and `conditionals` for numba.
"""

from pgmc_engine.approx.grounding import InferenceProblem
from pgmc_engine.approx.info import BestInfo, BPInfo, GibbsInfo, Info
from pgmc_engine.approx.methods import (
    compute_bp_marginals,
    compute_gibbs_marginals,
    draw_gibbs_samples,
    estimate_log_weight,
    find_map_assignment,
)

__all__ = [
    "BPInfo",
    "BestInfo",
    "GibbsInfo",
    "Info",
    "InferenceProblem",
    "find_map_assignment",
    "compute_bp_marginals",
    "compute_gibbs_marginals",
    "estimate_log_weight",
    "draw_gibbs_samples",
]
