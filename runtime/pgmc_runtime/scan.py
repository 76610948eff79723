"""One step of the loop along a sequence. A static model is a single step."""

from typing import Any

import numpy as np

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.evidence import Evidence, take_rows
from pgmc_runtime.program import FactorTables, Program
from pgmc_runtime.semirings import MIN_LOG_SCALE
from pgmc_runtime.tape import Tape, Tensor


class Step:
    """Time step `t`, under the static evidence and, for a sequence, the evidence on its steps.

    Attributes:
        variables: Name -> variable, for those that belong to this step.
        observed: Name -> state indices, for those that every row observes; they are sliced out.
        tensors: Any incoming message, and the factors, scaled to at most 1 under the evidence.
        densities: For each continuous node: its factor, tensor, density and values.
    """

    def __init__(self, program: Program, sizes: Ints, t: int, *evidence: Evidence) -> None:
        self.stage, self.t = program.stages[min(t, len(program.stages) - 1)], t
        self._evidence, self._sizes, self._rows = evidence, sizes, np.arange(evidence[0].row_count)
        sources = [(name, v, evidence[0], slice(None), 0) for name, v in program.static.items()]
        for name, (v, lag, step) in program.temporal.items():
            if 0 <= (s := t - lag if step is None else step) <= t - (step is not None):
                sources.append((name, v, evidence[1], slice(s, s + 1), s))
        self.variables = {name: v for name, v, _, _, step in sources if step == t}
        self.observed, self._masks, self._soft = (dict[str, Any]() for _ in range(3))
        for name, v, part, rows, step in sources:
            if v in part.soft:
                self._masks[name] = part.soft[v][:, rows] > -np.inf
                self._soft |= {name: part.soft[v][:, rows]} if step == t else {}
            for indices in part.state_indices[part.variables == v, rows]:
                allowed = (np.arange(sizes[v])[:, None] == indices) | (indices < 0)
                self._masks[name] = self._masks.get(name, True) & allowed
                self.observed |= {name: indices} if indices.min() >= 0 else {}

    def _read_values(self, delay: int, name: str, lag: Any = None, step: Any = None) -> Any:
        if lag is None and step is None:
            return self._evidence[0].values[name]
        value, t = self._evidence[1].values[name], step if lag is None else self.t - delay - lag
        return take_rows(value, slice(t, t + 1))

    def _scale(self, tape: Tape, logs: Floats, axes: tuple[str, ...]) -> Tensor:
        if not self.observed.keys().isdisjoint(axes):
            logs, axes = Tensor(logs, axes).select(self.observed, self._rows)
        for name in self._masks.keys() & axes:
            logs = np.where(Tensor(self._masks[name], (name,)).align(axes), logs, -np.inf)
        maximum, encode = logs.max(axis=tuple(range(len(axes)))), tape.semiring.encode
        tape.log_scale = tape.log_scale + encode(maximum)
        tape.magnitude = tape.magnitude + np.where(maximum > -np.inf, np.abs(maximum), 0)
        shifted = encode(logs) - encode(np.maximum(maximum, MIN_LOG_SCALE))
        return Tensor(shifted if tape.is_log else np.exp(shifted), axes)

    def eliminate(self, tape: Tape, tables: FactorTables, message: Tensor) -> Tensor:
        """Run the stage on the incoming message, and return the outgoing one."""
        self.tensors, self.densities = [message] * (self.t > 0), list[Any]()
        start, computed, soft = len(tape.operations), dict[Any, Any](), self._soft
        for name, logs in soft.items():
            soft[name] = self._scale(tape, *((logs, (name,)) if len(logs) > 1 else (logs[0], ())))
        for factor in self.stage.factors:
            try:
                logs, density = tables.compute_logs(factor, self._read_values, computed)
            except BadEvidence as error:
                error.step = self.t - factor.delay if self._evidence[1:] else None
                raise
            self.tensors.append(self._scale(tape, logs, factor.axes))
            for name in [name for name in factor.axes if name in soft]:
                self.tensors[-1] = tape.contract(self.tensors[-1], soft.pop(name))
            self.densities += [(factor, self.tensors[-1], *density)] if density else []
        self.result = result = self.stage.eliminate(tape.contract, *self.tensors)
        self.operations = slice(start, len(tape.operations))
        return Tensor(result.values, tuple([self.stage.carry.get(a, a) for a in result.axes]))

    def _compute_joint(self, tape: Tape, adjoints: Any, tensor: Tensor, sizes: Any) -> Any:
        """Return the posterior of the variables in `sizes`, name -> size, which `tensor` has."""
        axes, hidden = tuple(sizes), tuple([name for name in sizes if name not in self.observed])
        joint = tape.multiply(tensor, Tensor(adjoints[id(tensor.values)], tensor.axes), hidden)
        weights = tape.compute_weights(joint)
        probs = Tensor((weights / weights.sum(0)).reshape(joint.values.shape), hidden).align(axes)
        for name in self.observed.keys() & axes:
            is_state = np.arange(sizes[name])[:, None] == self.observed[name]
            probs = probs * Tensor(is_state, (name,)).align(axes)
        return probs

    def compute_posteriors(self, tape: Tape, adjoints: Any, variables: Any) -> dict[int, Floats]:
        """Return the posteriors of `variables`, name -> variable: (rows, states), or moments."""
        holders, results = {axis: t for t in self.tensors for axis in t.axes}, {}
        for name, v in variables.items():
            sizes = {name: self._sizes[v]} if self._sizes[v] > 1 else {}
            probs = self._compute_joint(tape, adjoints, holders.get(name, self.result), sizes)
            results[v] = probs.T if sizes else np.ones(1)
        for factor, tensor, density, values in [d for d in self.densities if d[0].child in results]:
            sizes = dict(zip(factor.axes, [size for size in density.sizes if size > 1]))
            probs = self._compute_joint(tape, adjoints, tensor, sizes).reshape(*density.sizes, -1)
            observed = density.select_observed(values, instance := factor.instance or 0)
            moments = density.compute_moments(instance, probs, observed)
            results[factor.child] = np.moveaxis(moments, -1, 0)
        return results

    def sample_continuous(self, states: Any, rows: Ints, rng: Any) -> dict[int, Floats]:
        """Return a draw of each continuous variable for each of `rows`, given their `states`."""
        draws = {}
        for factor, _, density, values in self.densities:
            parents, instance = iter(factor.axes), factor.instance or 0
            index = [states[next(parents)] if size > 1 else 0 for size in density.sizes]
            observed = density.select_observed(values, instance)[rows]
            draws[factor.child] = density.sample([*index, instance, rows], observed, rng)
        return draws
