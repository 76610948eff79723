"""The cost of exact inference, from the plans that a compiled model would run."""

from dataclasses import dataclass
from itertools import chain

from pgmc import planning
from pgmc.analysis.graph import ModelGraph
from pgmc.analysis.junction import MAX_ORDERED_VARIABLES
from pgmc.analysis.names import format_element, format_names
from pgmc.ir import IR, Query
from pgmc_engine.model import CompiledModel
from pgmc_engine.plan.ordering import Order
from pgmc_runtime import BadEvidence, TooLarge
from pgmc_runtime.errors import pluralize
from pgmc_runtime.limits import format_bytes


@dataclass(frozen=True)
class Cost:
    """The cost of one plan, or of one step of it. Without a plan, `why_unknown` has the reason."""

    query: str | None  # None for the general plan
    operations: int | None = None  # multiply-adds
    largest_table: int | None = None  # entries
    memory: int | None = None  # estimated bytes
    why_unknown: str | None = None

    def __str__(self) -> str:
        name = "general plan" if self.query is None else f"query {self.query}"
        if self.operations is None or self.largest_table is None or self.memory is None:
            return f"{name}: {self.why_unknown}"
        return (
            f"{name}: {pluralize(self.operations, 'operation')}, "
            f"largest table {pluralize(self.largest_table, 'entry', 'entries')}, "
            f"memory about {format_bytes(self.memory)}"
        )


def estimate_costs(ir: IR, graph: ModelGraph, order: Order | None) -> list[Cost]:
    """Return the cost of the general plan, which may reuse `order`, then of each declared query."""
    model, nodes, why_unknown = CompiledModel(ir.definition), ir.definition.nodes, None
    if sum(node.element_count for node in nodes if not node.is_input) > MAX_ORDERED_VARIABLES:
        why_unknown = f"not planned, as the model has over {MAX_ORDERED_VARIABLES:,} nodes"
    elif open_nodes := [n.name for n in nodes if n.kind == "discrete" and not n.states]:
        why_unknown = f"not known until {format_element(open_nodes[0])} has its states"

    def estimate_cost(query: Query | None) -> Cost:
        sets = (query.targets, query.given) if query else ()
        name = " | ".join(format_names(names) for names in sets if names) or None
        if why_unknown:
            return Cost(name, why_unknown=why_unknown)
        try:
            graph.find_variables(chain(*sets), skip_inputs=True)  # raises past the last step
            return Cost(name, *planning.estimate_cost(model, query, None if query else order))
        except (TooLarge, BadEvidence) as error:
            return Cost(name, why_unknown=str(error))

    return [estimate_cost(query) for query in (None, *ir.queries)]
