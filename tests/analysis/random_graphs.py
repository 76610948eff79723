"""Random graphs as definitions, and the same graphs in networkx as the reference."""

import itertools
import random

import networkx as nx
import numpy as np

from pgmc.ir import IR
from pgmc.structure import Structure
from pgmc_engine.definition import Definition, FactorTemplate, Ref
from pgmc_runtime.nodes import Domain, Node

KINDS = ("directed", "undirected", "mixed")


class RandomGraph:
    def __init__(self, seed, kind, max_nodes=9):
        self.rng = rng = random.Random(seed)
        self.names = names = [f"n{i}" for i in range(rng.randint(2, max_nodes))]
        order = rng.sample(names, len(names))
        density = rng.choice((0.15, 0.3, 0.5))
        self.cpd_scopes = [
            (*(parent for parent in order[:i] if rng.random() < density), child)
            for i, child in enumerate(order)
            if kind == "directed" or (kind == "mixed" and rng.random() < 0.8)
        ]
        potentials = {"directed": 0, "undirected": len(names), "mixed": rng.randint(1, 3)}[kind]
        self.potentials = [
            tuple(rng.sample(names, min(len(names), rng.choice((1, 2, 2, 2, 3)))))
            for _ in range(potentials)
        ]
        templates = [
            FactorTemplate(f"{kind}{i}", kind, tuple(map(Ref, scope)), None)
            for kind, scopes in (("p", self.cpd_scopes), ("psi", self.potentials))
            for i, scope in enumerate(scopes)
        ]
        nodes = tuple(Node(name, Domain((0, 1))) for name in names)
        self.spec = Structure(IR("random", Definition(nodes, (), tuple(templates))))
        self.dag = nx.DiGraph()
        self.dag.add_nodes_from(names)
        self.dag.add_edges_from((p, s[-1]) for s in self.cpd_scopes for p in s[:-1])
        self.dag.add_edges_from((n, i) for i, s in enumerate(self.potentials) for n in s)
        self.potential_vertices = set(range(len(self.potentials)))

    def sample_query(self):
        rng = self.rng
        names = rng.sample(self.names, len(self.names))
        left = [names.pop() for _ in range(1 + (len(names) > 3 and rng.random() < 0.3))]
        right = [names.pop() for _ in range(1 + (len(names) > 2 and rng.random() < 0.3))]
        return left, right, names[: rng.randint(0, len(names))]

    def is_separated(self, left, right, given):
        return nx.is_d_separator(
            self.dag, set(left), set(right), {*given, *self.potential_vertices}
        )

    def build_moral_graph(self):
        moral = nx.moral_graph(self.dag)
        moral.remove_nodes_from(self.potential_vertices)
        return moral

    def sample_joint(self):
        """Return the enumerated joint of random positive tables, with an axis for each name."""
        rng = np.random.default_rng(self.rng.getrandbits(32))
        operands = [np.ones((2,) * len(self.names)), list(range(len(self.names)))]
        for i, scope in enumerate(self.cpd_scopes + self.potentials):
            table = rng.uniform(0.05, 1, (2,) * len(scope))
            if i < len(self.cpd_scopes):
                table /= table.sum(axis=-1, keepdims=True)
            operands += [table, list(map(self.names.index, scope))]
        joint = np.einsum(*operands, operands[1])
        return joint / joint.sum()

    def is_independent_in(self, joint, left, right, given):
        def marginalize(*groups):
            kept = set(itertools.chain(*groups))
            summed = tuple(i for i, name in enumerate(self.names) if name not in kept)
            return joint.sum(axis=summed, keepdims=True)

        product = marginalize(left, right, given) * marginalize(given)
        return np.allclose(product, marginalize(left, given) * marginalize(right, given), 1e-11, 0)


def generate_graphs(kind, count, max_nodes=9):
    return (RandomGraph(seed, kind, max_nodes) for seed in range(count))
