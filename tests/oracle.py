"""Seeded random models as spec text, with their answers by brute-force enumeration.

Nothing here uses pgmc, so the two cannot share a bug.
"""

import numpy as np

KINDS = ("directed", "undirected", "mixed")


def log_sum(logs, axis=None):
    return np.logaddexp.reduce(logs, axis=axis) if axis is not None else log_sum(logs.ravel(), 0)


class RandomModel:
    """`log_table` is the log of the product of all factors, with an axis for each node.

    `extreme` spreads the numbers over hundreds of orders of magnitude.
    """

    def __init__(self, seed, kind="mixed", nodes=None, zeros=True, extreme=False, states=4):
        self.random = random = np.random.default_rng(seed)
        self.zeros, self.extreme = zeros and random.random() < 0.6, extreme
        count = nodes or int(random.integers(1, 8))
        self.names = [f"n{i}" for i in range(count)]
        probabilities = np.array([0.2] + [1.0] * (states - 1))
        self.sizes = (
            1 + random.choice(states, count, p=probabilities / probabilities.sum())
        ).tolist()
        self.states = {name: self._make_states(size) for name, size in zip(self.names, self.sizes)}
        self.lines = [f"node {n} : {{{', '.join(map(str, s))}}};" for n, s in self.states.items()]
        self.log_table = np.zeros(self.sizes)
        order = random.permutation(count).tolist()
        for index, node in enumerate(order):
            if kind == "directed" or (kind == "mixed" and random.random() < 0.7):
                self._add_cpt([*self._choose(order[:index], 3), node])
            else:
                self._add_clique([*self._choose(order[:index], 2), node])
        for _ in range(0 if kind == "directed" else random.integers(0, count + 1)):
            self._add_clique(self._choose(order, 3) or order[:1])
        self.text = "\n".join(self.lines)

    def _make_states(self, size):
        numbers = self.random.permutation(size + 2)[:size].tolist()
        return numbers if self.random.random() < 0.5 else [f"s{number}" for number in numbers]

    def _choose(self, nodes, max_count):
        count = self.random.integers(0, min(max_count, len(nodes)) + 1)
        return [nodes[i] for i in self.random.permutation(len(nodes))[:count]]

    def _make_entries(self, scope):
        shape = [self.sizes[node] for node in scope]
        entries = self.random.uniform(0.05, 1, shape)
        if self.extreme:
            entries *= 10.0 ** -self.random.choice([0, 0, 120, 200, 290], shape)
        if self.zeros:
            entries[self.random.random(shape) < 0.2] = 0
        return entries

    def _add_cpt(self, scope):
        entries = self._make_entries(scope)
        entries[..., 0] += entries.sum(axis=-1) == 0
        entries /= entries.sum(axis=-1, keepdims=True)
        *parents, child = (self.names[node] for node in scope)
        head = f"{child} | {', '.join(parents)}" if parents else child
        self.lines.append(f"p({head}) = {entries.tolist()};")
        self._multiply(scope, logs_of(entries))

    def _add_clique(self, scope):
        names = ", ".join(self.names[node] for node in scope)
        if self.random.random() < 0.5:
            entries = 3 * self._make_entries(scope)
            self.lines.append(f"clique <{names}> psi = {entries.tolist()};")
            self._multiply(scope, logs_of(entries))
        else:
            scale = 900 if self.extreme else 1
            energy = self.random.normal(0, scale, [self.sizes[node] for node in scope])
            self.lines.append(f"clique <{names}> energy = {energy.tolist()};")
            self._multiply(scope, -energy)

    def _multiply(self, scope, logs):
        self.log_table = self.log_table + self._broadcast(scope, logs)

    def _broadcast(self, scope, logs):
        shape = [size if node in scope else 1 for node, size in enumerate(self.sizes)]
        return logs.transpose(np.argsort(scope)).reshape(shape)

    def evidence(self, likelihood=None):
        """Random evidence, and `log_table` under it. With `likelihood`, some of it is soft."""
        given, table = {}, self.log_table
        for node in self._choose(list(range(len(self.names))), 4):
            name, size = self.names[node], self.sizes[node]
            form = self.random.choice(4 if likelihood else 2)
            weights = np.eye(size)[self.random.integers(size)]
            given[name] = self.states[name][weights.argmax()]
            if form == 2:
                weights = np.maximum(weights, self.random.random(size) < 0.5)
                given[name] = {s for s, weight in zip(self.states[name], weights) if weight}
            elif form == 3:
                weights = 5 * self._make_entries([node])
                given[name] = likelihood(weights)
            table = table + self._broadcast([node], logs_of(weights))
        return given, table

    def summed_to(self, table, names):
        """The logs of `table` summed over the other nodes, with axes in the order of `names`."""
        axes = [self.names.index(name) for name in names]
        moved = np.moveaxis(table, axes, range(len(axes)))
        return log_sum(moved.reshape(*moved.shape[: len(axes)], -1), -1)

    def posterior(self, table, *names):
        return np.exp(self.summed_to(table, names) - log_sum(table))

    def position(self, states, names):
        return tuple(self.states[name].index(states[name]) for name in names)


def logs_of(entries):
    with np.errstate(divide="ignore"):
        return np.log(entries)


class LargeTermModel(RandomModel):
    """Adds energies of up to 1e250, which cancel, tie, or are forced by zeros and evidence.

    `log_table` leaves them out; `large_table` has their exact sum, as Python integers.
    """

    def __init__(self, seed, kind="mixed", nodes=5):
        super().__init__(seed, kind, nodes, states=3)
        self.large_table = np.zeros(self.sizes, object)
        magnitude = self.random.choice([1e9, 1e17, 1e20, 1e250])
        signs = [[0, 1], [0, 0, 1, -1], [0, 1, 2]][self.random.integers(3)]
        for _ in range(self.random.integers(1, 4)):
            scope = self._choose(range(nodes), 2) or [0]
            large = magnitude * self.random.choice(signs, [self.sizes[node] for node in scope])
            small = np.where(large == 0, self.random.normal(size=large.shape), 0)
            names = ", ".join(self.names[node] for node in scope)
            self.text += f"\nclique <{names}> energy = {(large + small).tolist()};"
            self._multiply(scope, -small)
            self.large_table = self.large_table - self._broadcast(
                scope, np.frompyfunc(int, 1, 1)(large)
            )

    def add_large_terms(self, table):
        """Return `table` plus the large terms less their possible maximum, and that maximum."""
        offset = max(self.large_table[table > -np.inf], default=0)
        return table + np.minimum(self.large_table - offset, 0).astype(float), offset
