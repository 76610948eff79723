"""Seeded random temporal models, with reference results by enumeration. Nothing here uses pgmc."""

from decimal import Decimal, localcontext
from functools import cache
from itertools import product
from math import lgamma, log, pi

import numpy as np
from oracle import log_sum, logs_of

OUTLIER = 999999999
to_decimal = np.frompyfunc(Decimal, 1, 1)


class RandomChain:
    """A scope entry is (node, lag), (node, "3") for a numbered step, or (node, None) if static.

    With `tiny`, table entries span hundreds of orders of magnitude. With `large`, there are
    energies of about 1e20, which may cancel, and outliers.
    """

    def __init__(self, seed, tiny=False, large=False):
        self.rng = rng = np.random.default_rng(seed)
        self.is_directed = rng.random() < 0.6
        self.has_zeros, self.tiny, self.large = rng.random() < 0.4, tiny, large
        self.temporal = [f"y{i}" for i in range(rng.integers(1, 4))]
        self.static = [f"c{i}" for i in range(rng.choice(3, p=[0.5, 0.3, 0.2]))]
        self.sizes = {n: int(rng.choice([1, 2, 2, 2, 3])) for n in self.temporal + self.static}
        self.lines = ["time t;"]
        for name, size in self.sizes.items():
            self.lines.append(f"node {name}{'[t]' * (name in self.temporal)} : 0..{size - 1};")
        self.factors = []  # (scope, logs, whether it applies at a step)
        for i, name in enumerate(self.static):
            parents = self._choose([(other, None) for other in self.static[:i]], 1)
            self._add_factor("p", [*parents, (name, None)])
        for i, name in enumerate(self.temporal):
            self._add_cpds(name, self.temporal[:i])
        for _ in range(0 if self.is_directed else rng.integers(1, 4)):
            self._add_clique("psi")
        for _ in range(rng.integers(4) if large else 0):
            self._add_clique("energy")
        self.emission = rng.choice(["", "normal", "poisson"][large:])
        self.has_input = not self.is_directed and rng.random() < 0.5
        self._add_numeric_nodes()
        self.text = "\n".join(self.lines)

    def _choose(self, items, max_count):
        count = self.rng.integers(0, min(max_count, len(items)) + 1)
        return [items[i] for i in self.rng.permutation(len(items))[:count]]

    def _add_cpds(self, name, earlier):
        options = [(n, 0) for n in earlier] + [(c, None) for c in self.static]
        options += [(n, lag) for n in self.temporal for lag in (1, 1, 2) if self.rng.random() < 0.7]
        parents = list(dict.fromkeys(self._choose(options, 3)))
        first = max((lag or 0 for _, lag in parents), default=0)
        if self.rng.random() < 0.15:
            parents.append((self.rng.choice(self.temporal), "0"))
            first += 1
        numbered = {*range(first), *[3] * (self.rng.random() < 0.2)}
        self._add_factor("p", [*parents, (name, 0)], lambda t: t not in numbered)
        for step in numbered:
            options = [(n, str(s)) for n in self.temporal for s in range(step)]
            options += [(n, str(step)) for n in earlier] + [(c, None) for c in self.static]
            self._add_factor("p", [*self._choose(options, 2), (name, str(step))])

    def _add_clique(self, kind):
        options = [(c, None) for c in self.static]
        if self.rng.random() < 0.3:
            options += [(n, str(step)) for n in self.temporal for step in range(4)]
            self._add_factor(kind, self._choose(options, 3) or options[-1:])
            return
        scope = [(self.rng.choice(self.temporal), 0)]
        options += [(n, lag) for n in self.temporal for lag in range(3) if (n, lag) != scope[0]]
        scope += self._choose(options, 2)
        unused = [n for n in self.temporal if n not in dict(scope)]
        if unused and self.rng.random() < 0.4:
            scope.append((unused[0], str(self.rng.integers(3))))
        self._add_factor(kind, scope)

    def _add_factor(self, kind, scope, applies=lambda t: True):
        shape = [self.sizes[name] for name, _ in scope]
        values = self.rng.uniform(0.05, 1, shape)
        if self.tiny:
            values *= 10.0 ** -self.rng.choice([0, 0, 120, 200, 290], shape)
        if self.has_zeros:
            values[self.rng.random(shape) < 0.15] = 0
        refs = [
            n if t is None else f"{n}[{t if isinstance(t, str) else f't-{t}' if t else 't'}]"
            for n, t in scope
        ]
        head = f"clique <{', '.join(refs)}> {kind}"
        if kind == "p":
            values[..., 0] += values.sum(axis=-1) == 0
            values /= values.sum(axis=-1, keepdims=True)
            head = f"p({refs[-1]}{' | ' * (len(refs) > 1)}{', '.join(refs[:-1])})"
        elif kind == "psi":
            values *= 3
        else:
            values += self.rng.choice([0, 0, 1e20, 1e20, -1e20, 3e17], shape)
        self.lines.append(f"{head} = {values.tolist()};")
        self.factors.append((scope, -values if kind == "energy" else logs_of(values), applies))

    def _add_numeric_nodes(self):
        self.parent = parent = self.temporal[-1]
        self.means = self.rng.uniform(1, 4, self.sizes[parent]) * (40 if self.tiny else 1)
        self.lines.append(f"param mu[{parent}] = {self.means.tolist()};")
        if self.emission:
            kind, rest = ("real", ", 0.7") if self.emission == "normal" else ("count", "")
            self.lines.append(f"node x[t] : {kind};")
            self.lines.append(f"p(x[t] | {parent}[t]) = {self.emission}(mu[{parent}[t]]{rest});")
        if self.has_input:
            self.lines.append("input u[t] : real;")
            self.lines.append(f"clique <{parent}[t]> energy = {parent}[t] * (u[t] - 2 * u[t-1]);")

    @property
    def max_length(self):
        """The length up to which the joint table has about 5,000 entries."""
        step_size = np.prod([self.sizes[name] for name in self.temporal])
        return int(np.clip(log(5000) / log(max(step_size, 2)), 1, 6))


class RandomSequence:
    """Random evidence on a `RandomChain`. `likelihood` wraps soft evidence.

    Attributes:
        names: The axes of `table`.
        table: The log weight of each assignment, less the maximum (which is `max_log_weight`).
        max_log_joint: The log probability of the best assignment.
    """

    def __init__(self, chain, length, likelihood):
        self.chain, self.length, rng = chain, length, chain.rng
        self.evidence, self.weights = {}, {}
        for name in chain.temporal + chain.static:
            style = rng.choice(["latent", "observed", "mixed"], p=[0.45, 0.25, 0.3])
            names = [f"{name}[{t}]" for t in range(length)] if name in chain.temporal else [name]
            values = [self._draw_value(n, chain.sizes[name], style, likelihood) for n in names]
            if style != "latent" or name == "y0":
                self.evidence[name] = values if name in chain.temporal else values[0]
        self.x = [None] * length
        if chain.emission and rng.random() < 0.8:
            values = rng.choice(chain.means, length) + rng.normal(size=length)
            values = np.abs(values).round(0 if chain.emission == "poisson" else 3)
            if chain.large:
                values[rng.random(length) < 0.4] = OUTLIER
            self.evidence["x"] = self.x = [v if rng.random() < 0.8 else None for v in values]
        if chain.has_input:
            self.evidence["u"] = rng.normal(size=length).tolist()
        self.enumerate_prefix = cache(self._enumerate_prefix)
        self.names, self.table, self.max_log_weight, self.max_log_joint = self.enumerate_prefix(
            length
        )
        self.is_possible = self.max_log_weight > -np.inf

    def _draw_value(self, name, size, style, likelihood):
        rng = self.chain.rng
        form = {"latent": 0, "observed": 1, "mixed": rng.choice(4, p=[0.4, 0.4, 0.1, 0.1])}[style]
        state = int(rng.integers(size))
        weights = [np.ones(size), np.eye(size)[state], np.arange(size) <= state]
        self.weights[name] = weights = [*weights, 3 * rng.random(size)][form] * 1.0
        return [None, state, set(range(state + 1)), likelihood(weights)][form]

    def _enumerate_prefix(self, length):
        """Return (names, table, max_log_weight, max_log_joint) of the first `length` steps."""
        chain, prior, evidence = self.chain, [], []
        names = [f"{n}[{t}]" for n, t in product(chain.temporal, range(length))] + chain.static
        shape = [chain.sizes[name.partition("[")[0]] for name in names]
        for scope, logs, applies in chain.factors:
            is_recurrent = any(isinstance(time, int) for _, time in scope)
            for t in filter(applies, range(length)) if is_recurrent else [0]:
                steps = [t - time if isinstance(time, int) else time for _, time in scope]
                axes = [n if s is None else f"{n}[{s}]" for (n, _), s in zip(scope, steps)]
                prior += [(axes, logs)] * (set(axes) <= set(names))
        for t in range(1, length) if chain.has_input else ():
            slope = self.evidence["u"][t] - 2 * self.evidence["u"][t - 1]
            prior.append(([f"{chain.parent}[{t}]"], -slope * np.arange(len(chain.means))))
        evidence += [([name], logs_of(self.weights[name])) for name in names]
        for t, x in enumerate(self.x[:length]):
            if x is not None:
                logs = x * np.log(chain.means) - chain.means - lgamma(x + 1)
                if chain.emission == "normal":
                    logs = -0.5 * ((x - chain.means) / 0.7) ** 2 - log(0.7) - log(2 * pi) / 2
                evidence.append(([f"{chain.parent}[{t}]"], logs))

        def sum_factors(factors):
            """Return (sum less its maximum, the maximum); in 80 digits if terms are large."""
            total = np.zeros(shape, object if chain.large else float)
            for scope, logs in factors:
                axes = [names.index(name) for name in scope]
                sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
                term = logs.transpose(np.argsort(axes)).reshape(sizes)
                total = total + (to_decimal(term) if chain.large else term)
            maximum = total.max()
            return (total - (maximum if maximum > -np.inf else 0)).astype(float), maximum

        with localcontext(prec=80, traps=[]), np.errstate(invalid="ignore"):
            (table, maximum), (prior, prior_maximum) = map(sum_factors, (prior + evidence, prior))
            return names, table, float(maximum), float(maximum - prior_maximum) - log_sum(prior)

    @property
    def log_weight(self):
        return self.max_log_weight + log_sum(self.table)

    def compute_log_evidence(self, length=None):
        _, table, _, max_log_joint = self.enumerate_prefix(length or self.length)
        return max_log_joint + log_sum(table)

    def marginalize(self, targets, length=None):
        """Return `table` summed over all other axes, with its axes in the order of `targets`."""
        names, table, *_ = self.enumerate_prefix(length or self.length)
        moved = np.moveaxis(table, [names.index(name) for name in targets], range(len(targets)))
        return log_sum(moved.reshape(*moved.shape[: len(targets)], -1), -1)

    def compute_posterior(self, *targets, length=None):
        logs = self.marginalize(targets, length)
        return np.exp(logs - log_sum(logs))

    def compute_smoothed(self, node):
        posteriors = [self.compute_posterior(name) for name in self.list_names([node])]
        return posteriors[0] if node in self.chain.static else np.array(posteriors)

    def compute_filtered(self, node):
        names = self.list_names([node]) * (self.length if node in self.chain.static else 1)
        return np.array([self.compute_posterior(n, length=t + 1) for t, n in enumerate(names)])

    def list_names(self, nodes):
        return [name for node in nodes for name in self.names if name.partition("[")[0] == node]

    def score_states(self, states):
        """Return the entry of `marginalize` for an assignment of some nodes."""
        index = np.concatenate([np.ravel(path) for path in states.values()])
        return self.marginalize(self.list_names(states))[tuple(index.astype(int))]
