"""The expected counts of a static model over a batch of rows."""

from collections.abc import Iterator

from pgmc_engine.definition import CausalIndependence
from pgmc_engine.factors.causal_independence import decompose
from pgmc_engine.factors.counts import ExpectedCounts
from pgmc_engine.factors.tables import Reader, make_reader
from pgmc_engine.queries.counting import CountTables, TableKey
from pgmc_engine.queries.engine import Engine
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.evidence import Evidence


def compute_expected_counts(
    engine: Engine, evidence: Evidence, sample_weight: Floats, log_weights: Floats
) -> Iterator[ExpectedCounts]:
    """Yield the rows' counts. Barren factors, which sum to 1 under any params, may be left out.

    Args:
        sample_weight: How often each row counts, shape (rows,).
        log_weights: Filled with each row's log weight, shape (rows,).
    """
    graph, totals = engine.values.graph, CountTables()
    index, shapes = graph.variable_index, dict[tuple[int, int | None], list[int]]()

    def make_record(key: TableKey, counts: Floats, read: Reader | None) -> ExpectedCounts:
        if key not in shapes:
            template = index.definition.templates[key[0]]
            shapes[key[0], None] = sizes = [index.nodes[ref.node].size for ref in template.scope]
            if isinstance(template.body, CausalIndependence):
                chain = decompose(template.body, sizes[-1])
                for i, (parents, transitions, size) in enumerate(chain):
                    shapes[key[0], i] = [len(transitions), *(sizes[k] for k in parents), size]
        return ExpectedCounts(key[0], counts.reshape(*shapes[key], *counts.shape[1:]), read, key[1])

    for rows, solve, part in engine.iterate_chunks(("counts", (), True), evidence):
        try:
            log_weights[rows], tables = solve(part, (sample_weight[rows],), False)
        except BadEvidence as error:
            error.rows = [rows.start + row for row in error.rows]
            raise
        for key, counts in tables.items():
            if key[0] in graph.computed:
                yield make_record(key, counts, make_reader(index, part.values))
            elif key in totals:
                totals[key] += counts
            else:
                totals[key] = counts
    yield from (make_record(key, counts, None) for key, counts in totals.items())
