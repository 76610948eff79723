"""Checks that every node and step has one conditional distribution (CPD), and implies the rest."""

from collections.abc import Iterator
from copy import copy
from itertools import compress
from math import prod
from typing import Any

import numpy as np

from pgmc.semantics.implied import ImpliedFactors
from pgmc.semantics.scopes import Factors, LocatedFactor
from pgmc.semantics.terms import fold_lookup, list_reads
from pgmc_engine.definition import Ref, Steps
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import Where, evaluate_per_instance
from pgmc_runtime.arrays import Ints
from pgmc_runtime.errors import format_list

type Parent = tuple[int, int | None, int | None]  # a variable, its lag and its numbered step
type Child = tuple[int, int | None]  # a variable, and a numbered step or None for all steps
type Arcs = dict[Parent, LocatedFactor]  # into one child


class CpdIndex:
    """The `p` factors of a spec, written and implied, in `factors`."""

    def __init__(self, implied: ImpliedFactors, cpds: Factors) -> None:
        self.implied, self.variables, self.errors = implied, implied.variables, implied.errors
        self.factors: list[LocatedFactor] = []
        # By node and numbered step (or None): each element's index in `factors` plus 1, or 0.
        self._cpd_ids: dict[str, dict[int | None, Ints]] = {n: {} for n in self.variables.nodes}
        for cpd in cpds:
            self._add_cpd(cpd)

    def _add_cpd(self, cpd: LocatedFactor) -> None:
        child, step = cpd.template.scope[-1], _get_step(cpd)
        shape, by_step = self.variables.nodes[child.node].shape, self._cpd_ids[child.node]
        if step not in by_step:
            self.errors.count_steps(prod(shape) // 1000)
            by_step[step] = np.zeros(shape, np.int32)
        index, count = _select_elements(child, cpd, shape)
        if count == cpd.nest.instance_count and not by_step[step][index].any():
            self.factors.append(cpd)
            by_step[step][index] = len(self.factors)
            return
        earlier = by_step[step].ravel()[elements := self._list_children(cpd)]
        element = elements[earlier.argmax()] if earlier.any() else np.bincount(elements).argmax()
        name = self._format_element(child, int(element), cpd.template.steps)
        other = (self.factors[earlier.max() - 1] if earlier.any() else cpd).location
        if other.start != cpd.location.start:
            message = t"{name} already has a p, on line {self.errors.get_span(other).line}"
            self.errors.add_error(message, cpd.location, "a `clique` adds a second factor")
        else:
            hint = "move it out of the loop, or index the node with the loop's variables"
            self.errors.add_error(t"the loop gives {name} more than one p", cpd.location, hint)

    def _list_children(self, cpd: LocatedFactor) -> Ints:
        """Return the flat index of the child's element in each instance."""
        ids = self.variables.get_scopes(cpd.template._replace(scope=cpd.template.scope[-1:]))
        return ids[:, 0] - self.variables.first_variable[cpd.template.scope[-1].node]

    def _format_element(self, ref: Ref, element: int, steps: Steps | None) -> str:
        variable = self.variables.first_variable[ref.node] + element
        return self.implied.format_variable(ref, variable, steps)

    def _make_ref(self, parent: Parent) -> Ref:
        return Ref(self.variables.get_node(parent[0]).name, (), *parent[1:])

    def _has_cpd(self, variable: int, step: int | None) -> bool:
        ids = self._cpd_ids[name := self.variables.get_node(variable).name].get(step)
        return ids is not None and bool(ids.flat[variable - self.variables.first_variable[name]])

    def _list_families(self, factor: LocatedFactor) -> Iterator[tuple[Child, list[Parent]]]:
        scope, step = factor.template.scope, _get_step(factor)
        with self.errors.catch_errors(factor.location):
            self.errors.count_steps(factor.nest.instance_count // 4)
        for *parents, child in self.variables.get_scopes(factor.template).tolist():
            yield (child, step), [(v, ref.lag, ref.step) for v, ref in zip(parents, scope)]

    def check_and_cover_arcs(self, arcs: Factors) -> None:
        """Check each `p` against the arcs into its child, and imply one where there is none."""
        by_child: dict[Child, Arcs] = {}
        for arc in arcs:
            for child, (parent,) in self._list_families(arc):
                by_child.setdefault(child, {}).setdefault(parent, arc)
        targets = {arc.template.scope[-1].node for arc in arcs}
        for cpd in (cpd for cpd in self.factors if cpd.template.scope[-1].node in targets):
            for child, parents in self._list_families(cpd):
                if child in by_child and by_child[child].keys() != set(parents):
                    self._compare_parents(cpd, child, parents, by_child[child])
        self._imply_cpds(self._find_uncovered(by_child))

    def _compare_parents(self, cpd: LocatedFactor, child: Child, parents: Any, arcs: Arcs) -> None:
        def format_parent(parent: Parent) -> str:
            return self.implied.format_variable(self._make_ref(parent), parent[0], steps)

        steps = cpd.template.steps
        name = self.implied.format_variable(cpd.template.scope[-1], child[0], steps)
        if omitted := sorted(map(format_parent, arcs.keys() - parents)):
            message = t"this p leaves out the edge into {name} from {format_list(omitted)}"
            self.errors.add_error(message, cpd.location, "list the same parents in both")
        elif extra := [format_parent(p) for p in parents if p not in arcs and child[1] is None]:
            message = t"edges point into {name}, but none from {format_list(extra)}"
            self.errors.add_error(message, cpd.location, t"add `edge {extra[0]} -> {name};`")

    def _find_uncovered(self, by_child: dict[Child, Arcs]) -> dict[Child, Arcs]:
        """Return the arcs into each child that has no `p`, and into its initial steps."""
        uncovered: dict[Child, Arcs] = {}
        for (child, step), arcs in by_child.items():
            if self._has_cpd(child, step):
                continue
            general = by_child.get((child, None), {}) if step is not None else {}
            uncovered[child, step] = arcs | _select_arcs_at(general, child, step or 0)
            if step is None and self.variables.get_node(child).is_temporal:
                steps = self._compute_steps(child, None, arcs) or Steps()
                for initial in (*range(steps.first), *steps.skip):
                    if (child, initial) not in by_child and not self._has_cpd(child, initial):
                        self.errors.count_steps(1)
                        uncovered[child, initial] = _select_arcs_at(arcs, child, initial)
        return uncovered

    def _compute_steps(self, child: int, step: int | None, parents: Arcs) -> Steps | None:
        if step is not None:
            return Steps(step, step)
        if not self.variables.get_node(child).is_temporal:
            return Steps(0, 0) if any(lag is not None for _, lag, _ in parents) else None
        first = max((lag or fixed or 0 for _, lag, fixed in parents), default=0)
        lagged = [(child, 0), *((v, lag) for v, lag, _ in parents if lag is not None)]
        shared = {s + lag for v, _, s in parents if s is not None for u, lag in lagged if u == v}
        return Steps(first, None, tuple(sorted(step for step in shared if step >= first)))

    def _imply_cpds(self, uncovered: dict[Child, Arcs]) -> None:
        groups: dict[Any, tuple[Any, list[list[int]]]] = {}
        for child, step in sorted(uncovered, key=lambda child: (child[0], child[1] is None)):
            node, arcs = self.variables.get_node(child), uncovered[child, step]
            refs = (*map(self._make_ref, arcs), Ref(node.name, (), 0 if node.is_temporal else None))
            location = next((arc.location for arc in arcs.values()), None)
            key = refs, self._compute_steps(child, step, arcs)
            groups.setdefault(key, (location, []))[1].append([*(v for v, _, _ in arcs), child])
        for (refs, steps), (location, rows) in groups.items():
            self._add_cpd(self.implied.make_factor("p", refs, np.array(rows), steps, location))

    def cover_remaining_nodes(self, potentials: Factors) -> None:
        """Imply an open `p` for each element that is in no factor, and check the time steps."""
        by_node: dict[str, list[tuple[Ref, LocatedFactor]]] = {}
        for potential in potentials:
            for ref in potential.template.scope:
                by_node.setdefault(ref.node, []).append((ref, potential))
        for name, node in self.variables.nodes.items():
            by_step, child = self._cpd_ids[name], Ref(name, (), 0 if node.is_temporal else None)
            if node.is_input or (None in by_step and by_step[None].all()):
                continue
            uncovered = np.array(by_step.get(None, np.zeros(node.shape, bool)) == 0)
            for ref, potential in by_node.get(name, ()):
                uncovered[_select_elements(ref, potential, node.shape)[0]] = False
                if not uncovered.any():
                    break
            for step, ids in by_step.items():
                if step is not None and (partial := uncovered & (ids > 0)).any():
                    cpd = self.factors[ids.flat[partial.argmax()] - 1]
                    self._report_missing(child, int(partial.argmax()), Steps(), cpd)
                    uncovered &= ~partial
            if uncovered.any():
                ids = np.flatnonzero(uncovered)[:, None] + self.variables.first_variable[name]
                steps = Steps() if node.is_temporal else None
                self._add_cpd(self.implied.make_factor("p", [child], ids, steps))
        self.factors = [*self._exclude_numbered_steps(cpd) for cpd in self.factors]

    def _report_missing(self, ref: Ref, element: int, steps: Steps, cpd: LocatedFactor) -> None:
        name = self._format_element(ref, element, steps)
        hint = t"add `p({name}) = ...;`, with any parents that it has"
        self.errors.add_error(t"{name} has no p", cpd.location, hint)

    def _exclude_numbered_steps(self, cpd: LocatedFactor) -> list[LocatedFactor]:
        """Return a `p` in t without the steps that numbered ones replace; split if those differ."""
        if (steps := cpd.template.steps) is None or steps.last is not None:
            return [cpd]
        child, elements, parts = cpd.template.scope[-1], self._list_children(cpd), []
        by_step = self._cpd_ids[child.node]
        for step in (*range(steps.first), *steps.skip):
            ids = by_step[step].ravel()[elements] if step in by_step else np.zeros(len(elements))
            if not ids.all():
                self._report_missing(child, int(elements[ids.argmin()]), Steps(step, step), cpd)
                break
        if not (later := sorted(s for s in by_step if s is not None and s >= steps.first)):
            return [cpd]
        is_replaced = np.array([by_step[step].ravel()[elements] > 0 for step in later])
        patterns, labels = np.unique(is_replaced, return_inverse=True, axis=1)
        for label, pattern in enumerate(patterns.T):
            nest, skip = copy(cpd.nest), tuple(compress(later, pattern))
            if labels.any():
                label_term = fold_lookup(labels.ravel(), nest.add_counter())
                nest.add_loop(Where(call("==", label_term, label)))
            template = cpd.template._replace(loops=nest.loops, steps=steps._replace(skip=skip))
            parts.append(LocatedFactor(template, nest, cpd.location))
        return parts


def _get_step(factor: LocatedFactor) -> int | None:
    """Return the numbered step of the child of a `p` or an arc, if it has one."""
    steps = factor.template.steps
    return steps.last if steps and factor.template.scope[-1].lag is not None else None


def _select_arcs_at(arcs: Arcs, child: int, step: int) -> Arcs:
    """Return the arcs whose parents exist at a numbered `step`, with each parent by its lag."""
    selected: Arcs = {}
    for (variable, lag, fixed), arc in arcs.items():
        lag = lag if fixed is None else step - fixed
        if lag is None or (0 <= lag <= step and (variable, lag) != (child, 0)):
            selected[variable, lag, None] = arc
    return selected


def _select_elements(ref: Ref, factor: LocatedFactor, shape: tuple[int, ...]) -> tuple[Any, int]:
    """Return a numpy index of the elements that `ref` reads in any instance, and their count."""
    if not any(isinstance(index, Expr) for index in ref.indices):
        return tuple(map(int, ref.indices)), 1  # type: ignore[arg-type]
    is_product, columns = factor.nest.are_independent(ref.indices), []
    for index in ref.indices:
        names = list_reads(index if is_product else ref.indices, "loop")
        count, loops = factor.nest.expand_variables(names)
        columns.append(evaluate_per_instance(index, loops, count).astype(np.intp))
    if not is_product:
        (mask := np.zeros(shape, bool))[tuple(columns)] = True
        return mask, int(np.count_nonzero(mask))
    axes = [np.flatnonzero(np.bincount(column)) for column in columns]
    slices = tuple(slice(axis[0], axis[-1] + 1) for axis in axes)
    is_contiguous = all(axis[-1] - axis[0] + 1 == len(axis) for axis in axes)
    return slices if is_contiguous else np.ix_(*axes), prod(map(len, axes))
