"""Builds the results of the calls that only the engine answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from pgmc_engine.inputs.labels import list_cell_names
from pgmc_engine.joint import Joint
from pgmc_runtime.decoding import ResultDecoder
from pgmc_runtime.nodes import Node
from pgmc_runtime.results import Samples
from pgmc_runtime.solver import Query
from pgmc_runtime.state import ModelState


class Estimate(float):
    """An approximate number, with the method's diagnostics in `info`."""

    info: Any = None

    def __repr__(self) -> str:
        return f"{float(self)!r} (approximate)"


class Estimates(np.ndarray[Any, np.dtype[np.float64]]):
    """An approximate number for each row, with a list of the method's diagnostics in `info`."""

    info: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray.view, (np.array(self), Estimates), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    __copy__ = __deepcopy__ = None  # type: ignore[assignment]  # numpy's own would drop `info`


def make_estimate(value: Any, info: Any) -> Estimate | Estimates:
    """Return a number, or an array with one for each row, with its diagnostics."""
    estimate = value.view(Estimates) if np.ndim(value) else Estimate(value)
    estimate.info = info
    return estimate


def subtract_estimates(log_weight: Any, log_z: Any) -> Estimate | Estimates:
    """Return the estimate of ln P(evidence), whose diagnostics have the warnings of both."""

    def merge_info(given: Any, prior: Any) -> Any:
        if given is None or prior is None:
            return None
        warnings = given.warnings + tuple(f"for ln Z, {warning}" for warning in prior.warnings)
        converged, tree = given.converged and prior.converged, given.tree and prior.tree
        return replace(given, warnings=warnings, converged=converged, tree=tree)

    with np.errstate(invalid="ignore"):
        value = np.where(log_weight == -np.inf, -np.inf, log_weight - log_z)
    infos = log_weight.info, log_z.info
    return make_estimate(value, list(map(merge_info, *infos)) if value.ndim else merge_info(*infos))


def make_joint(state: ModelState, decoder: ResultDecoder) -> Joint:
    """Return the result of a "joint" query."""
    names, probs = decoder.result.labels, decoder.result.packed.T
    encoders = [
        state.encoder.get_state_encoder(state.variable_index.parse_name(n).node) for n in names
    ]
    probs = probs.reshape(len(probs), *(len(encoder.states) for encoder in encoders))
    return Joint(names, encoders, decoder.select_rows(probs))


def rank_information(
    state: ModelState, solve: Callable[[Query], ResultDecoder], name: str, among: Any
) -> dict[str, Any]:
    """Return the mutual information of `name` with each of `among`, highest first."""
    others = (among,) if isinstance(among, str) else tuple(among or ())
    decoder = solve(replace(state.make_query("information", (name, *others)), size=among is None))
    names, nats = decoder.result.labels, decoder.result.packed
    ranking = np.argsort(-np.nansum(nats, axis=1).round(13), kind="stable")
    return {names[i]: decoder.select_rows(nats[i]) for i in ranking}


def convert_samples(samples: Samples, nodes: Sequence[Node], is_batch: bool) -> Any:
    """Return a pandas frame with a row for each draw or, in a temporal model, each of its steps.

    The steps of a draw share a number in the column `sequence`. For a batch, the index has the
    number of the batch's row.
    """
    pandas = import_module("pandas")
    if is_batch:
        rows = zip(*(samples[node.name] for node in nodes))
        frames = [convert_samples(Samples(zip(samples, row)), nodes, False) for row in rows]
        return pandas.concat(frames, keys=range(len(frames))).droplevel(1)
    draw_count, columns = len(samples[nodes[0].name]), {}
    step_count = max((samples[node.name].shape[1] for node in nodes if node.is_temporal), default=0)
    if step_count:
        name = "sequence" + "_" * sum(n.rstrip("_") == "sequence" for n in samples)
        columns[name] = np.arange(draw_count).repeat(step_count)
    for node in nodes:
        draws, names = samples[node.name], list_cell_names(node)
        draws = draws.repeat(step_count, axis=0) if step_count and not node.is_temporal else draws
        columns |= dict(zip(names, draws.reshape(-1, len(names)).T))
    return pandas.DataFrame(columns)
