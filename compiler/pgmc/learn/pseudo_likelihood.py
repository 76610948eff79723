"""Pseudo-likelihood: each variable's probability given all the others, which needs no Z."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

import numpy as np

from pgmc.learn.autodiff import sum_by_index
from pgmc_engine.approx.grounding import count_tables
from pgmc_engine.factors.counts import ExpectedCounts
from pgmc_engine.factors.tables import list_value_refs, make_reader
from pgmc_engine.factors.values import compute_log_table
from pgmc_engine.model import CompiledModel
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.limits import check_memory, make_limits

_MAX_CHUNK_SIZE = 1 << 21
_ENTRY_BYTES = 48  # of an index, a score, a count and their temporaries
_MAX_PRECISE_SCORE = 1e6


# A template's entries as a function of one variable of each factor: the flat log table, its flat
# derivatives, indices (states, instances, rows) into both, and score columns (instances, rows).
type _Conditional = tuple[Floats, Floats, Ints, Ints]


class PseudoLikelihood:
    """The pseudo-likelihood of rows in which every discrete node is observed.

    Templates other than the `partition_templates` contribute their ordinary likelihood.

    Raises:
        TooLarge: A single row needs more memory than `limit` allows.
    """

    def __init__(self, index: VariableIndex, partition_templates: set[int], limit: int) -> None:
        self.variable_index, self.partition_templates = index, partition_templates
        self.scopes = [index.get_scopes(template) for template in index.definition.templates]
        row_size, shared_size = int(index.sizes.sum()), 0
        for template, scopes in zip(index.definition.templates, self.scopes):
            sizes = [index.nodes[ref.node].size for ref in template.scope]
            size = prod(sizes) * count_tables(template, len(scopes))
            per_row = bool(list_value_refs(template))
            row_size += len(scopes) * sum(sizes) + size * per_row
            shared_size += size * (not per_row)
        budget = make_limits(limit).preparation_bytes
        check_memory("the pseudo-likelihood", _ENTRY_BYTES * (row_size + shared_size), budget)
        chunk_size = min(_MAX_CHUNK_SIZE, budget // _ENTRY_BYTES - shared_size)
        self.chunk_rows = max(chunk_size // row_size, 1)

    def compute_counts(
        self, model: CompiledModel, evidence: Evidence, weights: Floats, logs: Floats, squared: bool
    ) -> Iterator[ExpectedCounts]:
        """Yield the derivatives by each template's log entries, or their variances if `squared`.

        Args:
            weights: The multiplicity of each row, shape (rows,).
            logs: Receives each row's log pseudo-likelihood, shape (rows,).
        """
        for start in range(0, evidence.row_count, self.chunk_rows):
            rows = slice(start, start + self.chunk_rows)
            part, logs[rows] = evidence.take(rows), 0
            yield from self._score_rows(model, part, weights[rows], logs[rows], squared)

    def _score_rows(
        self, model: CompiledModel, evidence: Evidence, weights: Floats, logs: Floats, squared: bool
    ) -> list[ExpectedCounts]:
        index, rows = self.variable_index, np.arange(count := evidence.row_count)
        read = make_reader(index, evidence.values)
        states = np.zeros((index.count, count), np.intp)
        states[evidence.variables] = np.maximum(evidence.state_indices, 0)
        result, conditionals = [], defaultdict(list)
        for i, (template, scopes) in enumerate(zip(index.definition.templates, self.scopes)):
            table = compute_log_table(template, index, model.params, read)
            strides = [prod(table.shape[k + 1 :]) for k in range(table.ndim)]
            observed: Ints = np.arange(len(scopes))[:, None] * strides[-2] * (table.shape[-2] > 1)
            observed = observed + rows * (table.shape[-1] > 1)
            observed += sum(states[variables] * step for variables, step in zip(scopes.T, strides))
            entries, counts = table.ravel(), np.zeros(table.size)
            result.append(ExpectedCounts(i, counts.reshape(table.shape), read))
            if i not in self.partition_templates:
                logs += entries[observed].sum(axis=0)
                counts += sum_by_index(observed, weights, table.size)
                continue
            logs[np.isneginf(entries[observed]).any(axis=0)] = -np.inf
            for ref, variables, stride in zip(template.scope, scopes.T, strides):
                if not (node := index.nodes[ref.node]).is_input and node.size > 1:
                    steps = (np.arange(node.size)[:, None, None] - states[variables]) * stride
                    columns = (variables[:, None] - index.first_variable[ref.node]) * count + rows
                    conditionals[ref.node].append((entries, counts, observed + steps, columns))
        for name, terms in conditionals.items():
            observed = states[index.find_variables(name)[1]].reshape(1, -1)
            scores = _compute_log_conditionals(terms, observed.size)
            logs += np.take_along_axis(scores, observed, 0).reshape(-1, count).sum(axis=0)
            probs, is_observed = np.exp(scores), np.arange(len(scores))[:, None] == observed
            derivatives = probs * (1 - probs) if squared else is_observed - probs
            for _, counts, indices, columns in terms:
                counts += sum_by_index(indices, derivatives[:, columns] * weights, len(counts))
        return result


def _compute_log_conditionals(terms: list[_Conditional], column_count: int) -> Floats:
    """Return the log probability of each state of a node's variables: (states, column_count)."""
    scores, likeliest = np.zeros((len(terms[0][2]), column_count)), None
    for _ in range(2):
        for entries, _, indices, columns in terms:
            logs = entries[indices]
            if likeliest is not None:
                logs -= np.take_along_axis(logs, likeliest[columns][None], 0).clip(min=-1e300)
            scores += [sum_by_index(columns, state_logs, column_count) for state_logs in logs]
        max_scores = scores.max(axis=0)
        if likeliest is not None or np.abs(max_scores).max() < _MAX_PRECISE_SCORE:
            break
        # A large term has absorbed the others: sum again, relative to the likeliest state.
        likeliest, scores = scores.argmax(axis=0), np.zeros_like(scores)
    scores -= np.maximum(max_scores, -1e300)
    return np.asarray(scores - np.log(np.maximum(np.exp(scores).sum(axis=0), 1)))
