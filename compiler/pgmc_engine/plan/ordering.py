"""Elimination orders: seeded greedy trials, then local repairs, under a budget of work."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from heapq import heapify, heappop, heappush
from math import inf, log2, prod
from random import Random
from typing import Any, NamedTuple

from pgmc_engine.plan.ops import Sizes

type Scopes = Sequence[Collection[int]]

# Work is counted in graph updates, not by a clock, so that every run finds the same order.
_MAX_WORK = 2_500_000
_ENTRIES_PER_WORK = 150  # table entries that numpy processes in the time of one update
_WORK_PER_VARIABLE = 12
_SMALL_CLIQUE_SIZE = 40
_MAX_REPAIRED_COST = 1e13
_MIN_DENSITY_TEST_SCOPES = 5000


class Order(NamedTuple):
    """An elimination order with its cliques."""

    variables: list[int]
    neighbors: list[frozenset[int]]  # of each variable, when it is eliminated
    cost: float  # the total size of the cliques; infinite if the search aborted
    final: bool = False  # whether a longer search would give the same order


class _Heuristic(NamedTuple):
    """Scores a variable by its weighted fill-in and the log2 of its clique's size."""

    weight: Callable[[int], float]
    score: Callable[[float, float], float]


_HEURISTICS = (
    _Heuristic(float, lambda fill, bits: fill),
    _Heuristic(lambda size: 1, lambda fill, bits: fill),
    _Heuristic(log2, lambda fill, bits: fill / (bits + 1)),
    _Heuristic(lambda size: 1, lambda fill, bits: 2 ** min(bits / 4, 200)),
    _Heuristic(float, lambda fill, bits: fill * 2 ** min(bits / 4, 200)),
)


def find_order(
    scopes: Scopes,
    sizes: Sizes,
    *,
    last: Collection[int] = (),
    keep: Collection[int] = (),
    budget: float = 1,
    max_cost: float = inf,
    start: Sequence[int] = (),
    max_clique_bits: float = inf,
) -> Order:
    """Return a cheap elimination order for the variables of `scopes`.

    Args:
        last: Variables to eliminate after all others.
        keep: Variables not to eliminate.
        budget: The search may take as long as this many runs of the resulting plan.
        max_cost: Orders that cost more are abandoned.
        start: An order to try among the others.
        max_clique_bits: A variable is postponed like `last` while its clique exceeds 2**this.
    """
    if len(scopes) > _MIN_DENSITY_TEST_SCOPES and _is_too_dense(scopes, sizes, keep, max_cost):
        return Order([], [], inf)
    search = _Search(sizes, frozenset(last), max_clique_bits)
    best, trial = search.run_greedy(scopes, keep, _HEURISTICS[0], max_cost), 0
    if best.cost < _SMALL_CLIQUE_SIZE * len(best.variables):
        return best._replace(final=True)  # call overhead, not arithmetic, will dominate
    while search.work < min(_MAX_WORK, budget * min(best.cost, max_cost) / _ENTRIES_PER_WORK):
        trial, bound = trial + 1, min(best.cost, max_cost)
        if trial < 2 + len(_HEURISTICS):
            sequence = start if trial == 1 else _sweep_graph(scopes) if trial == 2 else ()
            other = search.run_greedy(scopes, keep, _HEURISTICS[max(1, trial - 2)], bound, sequence)
        elif best.cost > _MAX_REPAIRED_COST or trial > 10 * len(best.variables) ** 2:
            break  # a few variables have few orders, however many states they have
        else:
            other = search.repair_order(best, scopes)
        if other.cost <= best.cost:
            best = other
    return best


def _is_too_dense(scopes: Scopes, sizes: Sizes, keep: Collection[int], max_cost: float) -> bool:
    """Return whether, in some subgraph, every variable's clique exceeds `max_cost`.

    This takes linear time, where scoring the variables of a dense graph takes cubic time.
    """
    cliques: dict[int, set[int]] = {}
    for scope in scopes:
        for variable in scope:
            cliques.setdefault(variable, set()).update(scope)
    log_sizes, max_bits = {v: log2(sizes[v]) for v in cliques}, log2(max(max_cost, 1)) + 1e-6
    bits = {v: sum(map(log_sizes.__getitem__, c)) for v, c in cliques.items() if v not in keep}
    removable = [variable for variable, total in bits.items() if total <= max_bits]
    for variable in removable:
        for other in cliques[variable]:
            if bits.get(other, 0) > max_bits:
                bits[other] -= log_sizes[variable]
                if bits[other] <= max_bits:
                    removable.append(other)
    return len(removable) < len(bits)


def is_cost_within(max_cost: float, scopes: Scopes, sizes: Sizes, order: Sequence[int]) -> bool:
    """Return whether the total clique size of exactly this `order` is at most `max_cost`."""
    graph = _FillGraph(scopes, sizes, float)
    for variable in order:
        if (max_cost := max_cost - 2 ** min(graph.bits[variable], 1000)) < 0:
            return False
        graph.eliminate(variable)
    return True


def index_scopes(scopes: Scopes) -> dict[int, list[Collection[int]]]:
    """Return the scopes that contain each variable."""
    by_variable: dict[int, list[Collection[int]]] = {}
    for scope in scopes:
        for variable in scope:
            by_variable.setdefault(variable, []).append(scope)
    return by_variable


def _sweep_graph(scopes: Scopes) -> list[int]:
    """Return the variables by distance from one end of the graph, which suits grids and strips."""
    by_variable, order = index_scopes(scopes), dict[int, None]()
    for variable in by_variable:
        if variable not in order:
            farthest = order_breadth_first(variable, by_variable)[-1]
            order.update(dict.fromkeys(order_breadth_first(farthest, by_variable)))
    return list(order)


def order_breadth_first(start: int, scopes: Mapping[int, Iterable[Collection[int]]]) -> list[int]:
    """Return the variables by distance from `start`; `scopes` is from `index_scopes`."""
    queue, visited = [start], {start}
    for variable in queue:
        for scope in scopes[variable]:
            new = [other for other in scope if other not in visited]
            visited.update(new)
            queue += new
    return queue


class _Search:
    def __init__(self, sizes: Sizes, last: frozenset[int], max_clique_bits: float) -> None:
        self.sizes, self.last, self.max_clique_bits = sizes, last, max_clique_bits
        self.random, self.work, self.noise = Random(0), 0, 0.0

    def get_clique_size(self, variable: int, neighbors: Iterable[int]) -> float:
        return prod(map(self.sizes.__getitem__, neighbors), start=float(self.sizes[variable]))

    def run_greedy(
        self, scopes: Scopes, keep: Any, heuristic: _Heuristic, max_cost: float, sequence: Any = ()
    ) -> Order:
        """Eliminate the best-scoring variable each time, or else the next one of `sequence`."""
        graph = _FillGraph(scopes, self.sizes, heuristic.weight)
        fill, bits, last, score = graph.fill, graph.bits, self.last, heuristic.score
        rank, noise = {variable: index for index, variable in enumerate(sequence)}, self.noise
        bias = {v: 1 + noise * self.random.random() if noise else 1 for v in fill if v not in keep}

        def compute_key(v: int) -> tuple[bool, float, float, int]:
            is_postponed = v in last or bits[v] > self.max_clique_bits
            if fill[v] < 1e-6:  # a simplicial variable: eliminating it is optimal
                return is_postponed, -1, bits[v], v
            value = rank.get(v, 0) if rank else score(fill[v], bits[v]) * bias[v]
            return is_postponed, value, bits[v] * bias[v], v

        keys = {v: compute_key(v) for v in bias}
        heapify(heap := list(keys.values()))
        variables, neighbors, cost = [], [], 0.0
        while keys and cost <= max_cost:
            key = heappop(heap)
            if keys.get(variable := key[-1]) is not key:
                continue
            del keys[variable]
            variables.append(variable)
            neighbors.append(frozenset(graph.adjacent[variable]))
            cost += self.get_clique_size(variable, neighbors[-1])
            for other in graph.eliminate(variable) if cost <= max_cost else ():
                if other in keys:
                    keys[other] = compute_key(other)
                    heappush(heap, keys[other])
                    graph.work += 2
        self.work += graph.work + _WORK_PER_VARIABLE * len(fill)
        return Order(variables, neighbors, inf if keys else cost)

    def repair_order(self, order: Order, scopes: Scopes) -> Order:
        """Reorder a connected region of the clique tree around a costly clique."""
        variables, neighbors, *_ = order
        indices, end = {variable: i for i, variable in enumerate(variables)}, len(variables)

        def find_first(scope: Iterable[int]) -> int:
            return min([indices.get(variable, end) for variable in scope], default=end)

        parents = list(map(find_first, neighbors))
        costs = list(map(self.get_clique_size, variables, neighbors))
        root = max(region := self._choose_region(parents, costs, variables))
        inner = [scope for scope in scopes if find_first(scope) in region]
        inner += [neighbors[i] for i in range(root) if parents[i] in region and i not in region]
        self.work += 3 * (end + len(scopes))
        heuristic, self.noise = self.random.choice(_HEURISTICS), self.random.choice((0.1, 0.5, 1.5))
        max_cost = sum(costs[i] for i in region)
        repaired = self.run_greedy(inner, neighbors[root], heuristic, max_cost)
        rest = [i for i in range(root) if i not in region]
        return Order(
            [variables[i] for i in rest] + repaired.variables + variables[root + 1 :],
            [neighbors[i] for i in rest] + repaired.neighbors + neighbors[root + 1 :],
            sum(cost for i, cost in enumerate(costs) if i not in region) + repaired.cost,
        )

    def _choose_region(self, parents: list[int], costs: list[float], order: list[int]) -> set[int]:
        adjacent: list[list[int]] = [[] for _ in parents]
        for child, parent in enumerate(parents):
            if parent < len(parents):
                adjacent[child].append(parent)
                adjacent[parent].append(child)
        (center,) = self.random.choices(range(len(costs)), costs)
        size, is_last = self.random.choice((20, 40, 80, 160)), order[center] in self.last
        region, frontier = set[int](), [(0.0, center)]
        while frontier and len(region) < size:
            _, clique = heappop(frontier)
            region.add(clique)
            for other in adjacent[clique]:
                if other not in region and (order[other] in self.last) == is_last:
                    heappush(frontier, (-costs[other] * self.random.random() ** 2, other))
        return region


class _FillGraph:
    """An undirected graph that maintains each variable's fill-in and log2 clique size."""

    def __init__(self, scopes: Scopes, sizes: Sizes, weight: Callable[[int], float]) -> None:
        self.adjacent: dict[int, set[int]] = {v: set() for scope in scopes for v in scope}
        self.weight = {v: weight(sizes[v]) for v in self.adjacent}
        self.log_sizes = {v: log2(sizes[v]) for v in self.adjacent}
        self.bits, self.work = dict(self.log_sizes), 0
        self.degree = dict.fromkeys(self.adjacent, 0.0)  # the total weight of the neighbors
        self.fill = dict.fromkeys(self.adjacent, 0.0)
        for scope in scopes:
            self._add_clique(set(scope), set())

    def _add_clique(self, clique: set[int], changed: set[int]) -> None:
        adjacent, weight, degree, fill = self.adjacent, self.weight, self.degree, self.fill
        for a in clique:
            for b in clique - adjacent[a]:
                if a == b:
                    continue
                common = adjacent[a] & adjacent[b]
                common_weight, edge_weight = 0.0, weight[a] * weight[b]
                for c in common:
                    fill[c] -= edge_weight
                    common_weight += weight[c]
                changed |= common
                for one, other in ((a, b), (b, a)):
                    fill[one] += weight[other] * (degree[one] - common_weight)
                    degree[one] += weight[other]
                    self.bits[one] += self.log_sizes[other]
                    adjacent[one].add(other)
                self.work += 5 + len(common) // 3

    def eliminate(self, variable: int) -> set[int]:
        """Join the variable's neighbors and remove it. Return those whose scores changed."""
        clique, weight = self.adjacent[variable], self.weight
        changed = set(clique)
        if self.fill[variable] > 1e-6 or not all(map(weight.__getitem__, clique)):
            self._add_clique(clique, changed)
        inside = self.degree[variable] + weight[variable]
        for other in clique:
            self.fill[other] -= weight[variable] * (self.degree[other] + weight[other] - inside)
            self.degree[other] -= weight[variable]
            self.bits[other] -= self.log_sizes[variable]
            self.adjacent[other].remove(variable)
        return changed
