"""Expected counts: the gradient of the data's log weight by each factor's log entries."""

from typing import NamedTuple

from pgmc_engine.factors.tables import Reader
from pgmc_runtime.arrays import Floats


class ExpectedCounts(NamedTuple):
    """The posterior usage of each entry of a template's table. Records for one template add up.

    Attributes:
        template: Index into `Definition.templates`.
        counts: Has the axes of `compute_table`, or of the table of `link`. It may be summed over
            the instances and rows that share a table.
        read: Reads the rows' inputs and continuous nodes, if the template depends on any.
        link: Index into the chain of a decomposed `CausalIndependence`.
    """

    template: int
    counts: Floats
    read: Reader | None = None
    link: int | None = None
