# mypy: disable-error-code="no-any-return"
"""The queries that a model answers given evidence: for one case or sequence, or for a batch."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pgmc_runtime.arrays import Floats
from pgmc_runtime.columns import extract_columns
from pgmc_runtime.decoding import ResultDecoder, locate_first_error
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import BadEvidence, EngineUnavailable, ImpossibleEvidence, TooLarge
from pgmc_runtime.evidence import Sequences, make_empty_sequence
from pgmc_runtime.nodes import MAX_STEPS, require_count
from pgmc_runtime.results import Assignment, Marginals, Posterior, Samples
from pgmc_runtime.semirings import MAX_CANCELLATION
from pgmc_runtime.sequence_encoding import combine_sequences, encode_sequence, encode_sequences
from pgmc_runtime.solver import NO_TARGETS, Query, QueryKind
from pgmc_runtime.state import ModelState

if TYPE_CHECKING:
    from pgmc_engine.joint import Joint
    from pgmc_engine.temporal.stream import Stream

type Values = Mapping[str, Any] | None


class Case[Number = float]:
    """A model and its evidence. Results are exact unless a `method` is named.

    In a temporal model the evidence is a sequence, and the step is the first axis of a temporal
    node's result. Every query may raise `BadEvidence`, `ImpossibleEvidence`, `TooLarge` or
    `Unfitted`. `options` go to the approximate method.
    """

    _is_batch, _on_error, _failed = False, "raise", np.zeros(0, np.intp)
    keys: Any = None

    def __init__(self, state: ModelState, evidence: Any) -> None:
        self._state, self._evidence = state, evidence

    def given(self, evidence: Values = None, /, **named: Any) -> Case[Number]:
        """Return this case with more evidence, by name: a state, a set, a likelihood or None.

        An array takes an array, and a temporal node a list with a value for each step.
        """
        if evidence is not None and named:
            return self.given(evidence).given(named)
        evidence = named if evidence is None else evidence
        if not hasattr(evidence, "keys"):
            raise BadEvidence("evidence is a mapping from nodes to values; given_rows takes rows")
        if not (state := self._state).variable_index.is_temporal:
            return self._add(state.ready_encoder.encode_case(evidence))
        more, errors = encode_sequence(state.ready_encoder, evidence, state.limits)
        if errors:
            raise locate_first_error(errors)
        return self._add(more)

    def given_rows(
        self, rows: Any, *, by: Any = None, ignore: Collection[str] = (), on_error: str = "raise"
    ) -> Batch:
        """Return many cases or sequences at once.

        Args:
            rows: A list of mappings, a mapping of columns, or a data frame. In a temporal model,
                each mapping is a sequence, and each row of a table is a step.
            by: The column that assigns the rows of a table to sequences.
            ignore: Columns that are not evidence.
            on_error: With "nan", a bad or impossible row gets NaN, or None for a state.
        """
        state, batch = self._state, Batch(self._state, self._evidence)
        encoder, index, batch._on_error = state.ready_encoder, state.variable_index, on_error
        if on_error not in ("raise", "nan"):
            raise ValueError(f'on_error is "raise" or "nan", not {on_error!r}')
        if self._is_batch:
            raise BadEvidence("this is a batch already; pass all columns to given_rows at once")
        if by is not None or (index.is_temporal and not isinstance(rows, list)):
            encode_table = import_engine("inputs.sequences").encode_table
            more, errors, batch.keys, batch.order = encode_table(state, rows, by, ignore)
            return batch._add(more, errors)
        encode: Any = encode_sequences if index.is_temporal else type(encoder).encode_columns
        columns, row_count = extract_columns(rows, ignore, index.nodes)
        return batch._add(*encode(encoder, columns, row_count, state.limits))

    def steps(self, length: int) -> Case[Number]:
        """Return the same case, for a sequence of `length` steps."""
        self._require_temporal("steps")
        if not 0 < require_count(length, "a length") <= MAX_STEPS:
            raise ValueError(f"a length is from 1 to {MAX_STEPS:,} steps, not {length:,}")
        return self._add(make_empty_sequence(length, has_fixed_length=True))

    def do(self, settings: Values = None, /, **named: Any) -> Self:
        """Return the same with these nodes set by an intervention, which cuts the edges into them.

        A temporal node takes a list, or one state for every step.
        """
        state, more = import_engine("interventions").intervene(self._state, settings or {}, named)
        return self._replace(state)._add(more, keeps_type=True)

    def marginal(self, name: str, *, method: str | None = None, **options: Any) -> Posterior:
        """Return one node's posterior: a `Marginal`, or `Moments` if it is real or a count."""
        return self._query_marginals((name,), method, options).make_posterior(name)

    def marginals(self, *names: str, method: str | None = None, **options: Any) -> Marginals:
        """Return the posteriors of these nodes, or of every discrete one, from one pass."""
        decoder = self._query_marginals(names, method, options)
        return Marginals(decoder.targets.by_name, decoder.make_posterior, decoder.info)

    def filtered(self, name: str) -> Posterior:
        """Return, for each step, the node's posterior given the steps up to that one."""
        self._require_temporal("filtered")
        return self._query("filtered", (name,)).make_posterior(name)

    def log_weight(self, *, method: str | None = None, **options: Any) -> Number:
        """Return the log of the product of all factors, summed over what is not observed."""
        decoder = self._query("weight", None, method, options)
        value = decoder.select_rows(decoder.result.log_weight)
        return import_engine("outputs").make_estimate(value, decoder.info) if method else value

    def log_z(self, *, method: str | None = None, **options: Any) -> Number:
        """Return the log partition function, which depends only on inputs and sequence lengths."""
        (state := self._state).require_fitted()
        inputs = self._replace(state, self._evidence.select_inputs(state.variable_index))
        is_constant = not (state.variable_index.is_temporal or state.input_names)
        if method or options or not (state.code.directed or is_constant):
            return inputs.log_weight(method=method, **options)
        log_z: Any = 0.0 if state.code.directed else state.log_z
        return np.full(self._evidence.row_count, log_z) if self._is_batch else log_z  # type: ignore[return-value]

    def log_evidence(self, *, method: str | None = None, **options: Any) -> Number:
        """Return ln P(evidence), or -inf if the evidence is impossible."""
        weight = self.log_weight(method=method, **options)
        if method and not self._state.code.directed:
            log_z = self.log_z(method=method, **options)
            return import_engine("outputs").subtract_estimates(weight, log_z)
        return self._normalize(Query("weight", NO_TARGETS), weight)

    def best(self, *names: str, method: str | None = None, **options: Any) -> Assignment:
        """Return the MAP assignment (the Viterbi path) of these nodes, or of all discrete nodes.

        The other nodes are summed out.
        """
        return self._make_assignment(self._query("best", names, method, options))

    def top(self, k: int, *names: str) -> list[Assignment]:
        """Return the `k` best assignments, best first; fewer if fewer are possible."""
        query = replace(self._state.make_query("top", names), size=require_count(k, "k"))
        ranks = enumerate(self._solve(query).result.ranks)
        return [self._make_assignment(ResultDecoder(r, query, self._is_batch), i) for i, r in ranks]

    def sample(
        self, n: int = 1, *, seed: Any = None, method: str | None = None, **options: Any
    ) -> Samples:
        """Return `n` draws of every node from the posterior, with the draw axis first."""
        query = self._state.make_query("sample", self._state.node_names, method, options)
        query.size, query.is_seeded = require_count(n, "n"), seed is not None
        query.rng = np.random.default_rng(seed)
        return self._solve(query).make_samples()

    def joint(self, *names: str) -> Joint:
        """Return the joint posterior, with an axis for each discrete variable, in this order."""
        return import_engine("outputs").make_joint(self._state, self._query("joint", names))

    def information(self, name: str, among: Sequence[str] | None = None) -> dict[str, Number]:
        """Return the mutual information in nats of `name` with each of `among`, highest first.

        By default `among` is every other discrete variable that is not observed.
        """
        return import_engine("outputs").rank_information(self._state, self._solve, name, among)

    def forecast(self, name: str, steps: int = 1, inputs: Values = None, **named: Any) -> Posterior:
        """Return the node's posterior at each of the next `steps`, whose inputs are `inputs`."""
        module, state = import_engine("temporal.forecast"), self._require_temporal("forecast")
        longer = module.append_steps(state, self._evidence, name, steps, inputs or {}, named)
        return module.keep_last_steps(self._replace(state, longer).marginal(name), steps)

    def stream(self) -> Stream:
        """Return a filter that continues from these steps, one at a time, in constant memory."""
        if self._is_batch:
            raise BadEvidence("a stream follows one sequence, and this is a batch")
        state = self._require_temporal("stream")
        return import_engine("temporal.stream").Stream(state, self._evidence)

    def _require_temporal(self, call: str) -> ModelState:
        if not self._state.variable_index.is_temporal:
            raise BadEvidence(f"{call} needs a temporal model, one that declares `time`")
        return self._state

    def _query(self, kind: QueryKind, names: Any, *method: Any) -> ResultDecoder:
        return self._solve(self._state.make_query(kind, names, *method))

    def _query_marginals(self, names: Any, method: Any, options: Any) -> ResultDecoder:
        run = not (method or options or self._is_batch) and self._state.fast_paths.get(names)
        return (run and run(self._evidence)) or self._query("marginals", names, method, options)

    def _replace(self, state: ModelState, evidence: Any = None) -> Self:
        case = copy(self)
        case._state, case._evidence = state, evidence or self._evidence
        return case

    def _add(self, more: Any, errors: Sequence[BadEvidence] = (), keeps_type: bool = False) -> Any:
        """Return this case with the encoded evidence `more`, whose bad values are `errors`."""
        state, current = self._state, self._evidence
        if type(current) is Sequences and not current.is_empty:
            more, conflicts = combine_sequences(state.encoder, current, more, state.limits)
            errors = [*errors, *conflicts]
        elif type(current) is not Sequences and not current.is_empty:
            more = state.encoder.combine(current, more)
        case = self._replace(state, more) if self._is_batch or keeps_type else Case(state, more)
        if errors:
            case._failed = case._exclude(errors)
        return case

    def _exclude(self, errors: Sequence[Any]) -> Any:
        """Raise the first error or, with on_error="nan", return all the rows that have failed."""
        if self._on_error == "nan" and all(error.rows for error in errors):
            return np.union1d(self._failed, [*error.rows for error in errors])
        noun = "sequence" if self._state.variable_index.is_temporal else "row"
        raise locate_first_error(errors, noun * self._is_batch, self.keys) from None

    def _solve(self, query: Query) -> ResultDecoder:
        """Run `query` on the valid rows. The others raise, or are filled with NaN."""
        solver, (evidence, errors) = self._state.solver, self._state.prepare(query, self._evidence)
        failed = self._exclude(errors) if errors else self._failed
        while True:
            valid = np.setdiff1d(np.arange(evidence.row_count), failed) if len(failed) else None
            try:
                result = solver.solve(query, evidence if valid is None else evidence.take(valid))
                break
            except BadEvidence as error:  # such as an input that makes a factor invalid
                error.rows = error.rows if valid is None else valid[error.rows].tolist()
                failed = np.union1d(failed, self._exclude([error]))
        weights = result.log_weight
        if query.kind != "weight" and len(weights) and weights.item(weights.argmin()) == -np.inf:
            valid = np.arange(evidence.row_count) if valid is None else valid
            rows, reason, step = valid[weights == -np.inf], "the evidence has probability 0", None
            with suppress(EngineUnavailable, TooLarge):
                explain = import_engine("diagnosis").explain_impossible
                if self._on_error == "raise":
                    reason, step = explain(self._state, evidence.take(rows[:1]))
            failed = np.union1d(failed, self._exclude([ImpossibleEvidence(reason, rows, step)]))
        result = result if valid is None else result.fill_rows(valid, failed, evidence)
        return ResultDecoder(result, query, self._is_batch)

    def _make_assignment(self, decoder: ResultDecoder, rank: int = 0) -> Assignment:
        log_weight, states = decoder.select_rows(decoder.result.log_weight), decoder.decode_states()
        normalize: Any = partial(self._normalize, decoder.query, log_weight, rank)
        normalize = normalize if decoder.result.has_normalizer else None
        return Assignment(states, log_weight, normalize, decoder.info)

    def _normalize(self, query: Query, log_weight: Any, rank: int = 0) -> Any:
        """Return `log_weight` less ln Z; -inf stays so even where Z is 0."""
        if (state := self._state).code.directed:
            return log_weight
        evidence = state.prepare(query, self._evidence)[0]
        log_z: Any = self._replace(state, evidence).log_z()
        logs = np.atleast_1d(log_weight - np.where(log_weight == -np.inf, 0, log_z))
        rows = np.flatnonzero(np.abs(log_z) > MAX_CANCELLATION * (1 + np.abs(logs)))
        if len(rows) and not query.method:
            subtract = import_engine("diagnosis").subtract_exactly
            logs[rows] = subtract(state, query, evidence, rows, rank)
        return logs if self._is_batch else logs.item() + 0.0


class Batch(Case[Floats]):
    """Many cases or sequences. Every result has the row axis first.

    A temporal node gets a list with an array for each sequence instead.

    Attributes:
        keys: For a table of steps, each sequence's value of `by`.
        order: For such a table, its row for each step of the sequences end to end; None if that is
            the table's own order.
    """

    _is_batch, order = True, None

    def __len__(self) -> int:
        return self._evidence.row_count

    @property
    def lengths(self) -> Any:
        """The number of steps in each sequence."""
        return self._evidence.lengths
