"""Turns a solver's arrays into what the caller sees."""

from itertools import pairwise
from operator import getitem
from typing import Any

import numpy as np

from pgmc_runtime.errors import EvidenceError, format_list, format_value
from pgmc_runtime.results import Marginal, Moments, Samples
from pgmc_runtime.solver import Query, QueryResult, Target


class ResultDecoder:
    """Names and shapes a result. Only a batch keeps the row axis, and lists its sequences."""

    def __init__(self, result: QueryResult, query: Query, is_batch: bool) -> None:
        self.result, self.query, self.is_batch, self.info = result, query, is_batch, result.info
        self.targets = query.targets
        if result.info is not None:
            self.info = result.info.tolist() if is_batch else result.info[0]

    def select_rows(self, array: Any) -> Any:
        """Return `array`, whose first axis is the row, without that axis unless this is a batch."""
        return array if self.is_batch else array.item() if array.ndim == 1 else array[0]

    def _arrange(self, name: str, array: Any) -> Any:
        if name not in self.result.step_values:
            return self.select_rows(array)
        if not self.is_batch:
            return array
        if len(lengths := np.diff(offsets := self.result.offsets)) and not np.ptp(lengths):
            return list(array.reshape(len(lengths), lengths[0], *array.shape[1:]))
        return [array[start:stop] for start, stop in pairwise(offsets.tolist())]

    def get_array(self, target: Target, is_posterior: bool) -> Any:
        """Return the target's array with the row or the step first; see `QueryResult`."""
        if (result := self.result).packed is None or target.encoder is None:
            return result.step_values.get(target.name, result.values.get(target.name))
        array = result.packed[target.state_slice if is_posterior else target.variable_slice].T
        return array.reshape(*array.shape[:-1], *target.shape, *[target.node.size] * is_posterior)

    def make_posterior(self, name: str) -> Any:
        """Return a target's `Marginal`, or its `Moments` if it is continuous."""
        target, packed = self.targets.by_name[name], self.result.packed
        if target.encoder is None:
            mean, covariance = np.split(self.get_array(target, True), [1], axis=-2)
            parts = [mean[..., 0, :], np.einsum("...kk->...k", covariance), covariance]
            parts = parts if target.node.width else [part[..., 0] for part in parts[:2]]
            return Moments(name, self.info, *(self._arrange(name, part) for part in parts))
        if packed is None or self.is_batch or target.shape:
            probs = self._arrange(name, self.get_array(target, True))
        else:  # the usual case, in the fewest steps
            probs = packed[target.state_slice, 0]
        return Marginal(target, probs, self.info)

    def decode_states(self) -> dict[str, Any]:
        """Return each target's state or value in an assignment, or its draws."""
        targets, packed = self.targets, self.result.packed
        if packed is None or self.is_batch or not targets.scalar_states:
            return {name: self._decode_target(target) for name, target in targets.by_name.items()}
        if packed.ndim == 3:
            draws = zip(targets.by_name.values(), packed[..., 0])
            return {t.name: t.encoder.array.take(indices) for t, indices in draws if t.encoder}
        indices = packed[:, 0].tolist()
        return dict(zip(targets.by_name, map(getitem, targets.scalar_states, indices)))

    def make_samples(self) -> Samples:
        """Return the draws of every target, with the draw axis before any step axis."""
        samples = Samples(self.decode_states())
        samples.info, samples.is_batch = self.info, self.is_batch
        samples.nodes = [target.node for target in self.targets.by_name.values()]
        for name, raw in [(name, samples[name]) for name in self.result.step_values]:
            samples[name] = [d.swapaxes(0, 1) for d in raw] if self.is_batch else raw.swapaxes(0, 1)
        return samples

    def _decode_target(self, target: Target) -> Any:
        array, encoder = self.get_array(target, False), target.encoder
        if encoder is None:
            is_count = target.node.kind == "count" and not np.isnan(array).any()
            array = array.astype(np.int64) if is_count else array
        elif self.is_batch and array.min(initial=0) < 0:
            array = np.array([*encoder.states, None], object).take(array)
        elif not (encoder.is_identity and array.dtype == np.intp):
            array = encoder.array.take(array)
        return self._arrange(target.name, array)


def locate_first_error(errors: Any, noun: str = "", keys: Any = None) -> EvidenceError:
    """Return the earliest of `errors`, with its location and with the rows of all of them.

    `noun` is what a batch calls its rows, or "" for a single case. `keys` are the rows' names.
    """
    error: EvidenceError = min(errors, key=lambda error: (error.rows[:1], error.step or 0))
    rows = error.rows = sorted({*error.rows for error in errors}) if noun and error.rows else []
    parts = [f"{noun} {i}" + (f" ({format_value(keys[i])})" if keys else "") for i in rows[:1]]
    parts += [f"step {error.step}"] * (error.step is not None)
    others = f" (also {noun}{'s' * (len(rows) > 2)} {format_list(rows[1:], 5)})"
    return error.locate(", ".join(parts), others * (len(rows) > 1))
