"""The encoded data of a temporal model, and its expected counts."""

from functools import cached_property
from typing import Any

import numpy as np

from pgmc.learn.rows import Contradiction, Visitor, encode_rows, optimize_layout
from pgmc.learn.summary import summarize_data
from pgmc_engine.model import CompiledModel
from pgmc_engine.temporal.engine import get_engine
from pgmc_runtime import BadEvidence, Batch, ImpossibleEvidence


class Sequences:
    """Encoded sequences. It has the same methods as `Rows`."""

    def __init__(self, model: CompiledModel, rows: Any, by: str | None) -> None:
        self.model = model
        data = encode_rows(model, rows, by)[0]
        self.summary = summarize_data(
            model.variable_index, data.steps.row_count, data.static, data.steps
        )
        self.data = data._replace(
            steps=optimize_layout(data.steps), static=optimize_layout(data.static)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("model", "summary", "data")}

    @cached_property
    def _schedules(self) -> dict[bool, Any]:
        return {}

    def _run_e_step(self, model: CompiledModel, visit: Visitor, inputs_only: bool) -> float:
        engine = get_engine(model)
        if inputs_only not in self._schedules:  # the layout of the steps outlives the params
            data = self.data.select_inputs(model.variable_index) if inputs_only else self.data
            self._schedules[inputs_only] = engine.prepare_sequences(data)
        try:
            log_weights, results = engine.compute_expected_counts(self._schedules[inputs_only])
        except BadEvidence as error:
            self.data.locate_error(error)
            raise error.locate(
                f"sequence {error.rows[0]}, step {error.step}" if error.rows else ""
            ) from None
        for counts in results:
            visit(counts)
        return float(np.sum(log_weights))

    def visit_counts(self, model: CompiledModel, visit: Visitor) -> float:
        """Return the log weight of the data. `visit` is called with its expected counts."""
        total = self._run_e_step(model, visit, inputs_only=False)
        if total == -np.inf:
            try:
                Batch(model, self.data).marginals()
            except ImpossibleEvidence as error:
                reason = f"the spec rules this out: {error.reason}"
                raise Contradiction(reason, error.rows, error.step).locate(
                    error.location, error.suffix
                ) from None
        return total

    def visit_partition_counts(self, model: CompiledModel, visit: Visitor) -> float:
        """Return ln Z, summed over the sequences. `visit` is called with its expected counts."""
        return self._run_e_step(model, visit, inputs_only=True)
