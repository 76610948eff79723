"""d-separation queries against pyAgrum and networkx, and how `analyse` scales with the model.

    python benchmarks/analysis.py CORPUS [NETWORK...]

Each network's recorded queries (CORPUS/networks/NAME.dsep.json.gz) are made by name on a model
that is already loaded, through each library's public call. All three must first give the recorded
results. No result is cached: each call searches the graph, with bit sets that are built once for
each model. "Explained" also formats the explanation, which the peers do not give. Times are CPU
time per query on one core.

`analyse` is timed from a freshly read spec to its full text, on seeded sparse networks in which
each node has up to three parents among the ten nodes before it.
"""

import argparse
import copy
import gzip
import json
import random
from operator import attrgetter
from pathlib import Path

import timing  # isort: skip

lazy import networkx as nx
lazy import pyagrum

import pgmc

NETWORKS = ["asia", "alarm", "win95pts", "andes", "pigs", "link", "diabetes", "munin"]
NODE_COUNTS = 1000, 10_000


def read_workload(corpus, name):
    """Return the spec, its (left, right, given) queries, and whether each is d-separated."""
    path = corpus / "networks" / f"{name}.dsep.json.gz"
    records = json.loads(gzip.decompress(path.read_bytes()))["queries"]
    queries, expected = zip(*(((r["X"], r["Y"], r["Z"]), r["separated"]) for r in records))
    return pgmc.read(path.with_name(f"{name}.bif.gz")), queries, list(expected)


def make_query_call(spec, queries, convert):
    return lambda: [convert(spec.independent(*query)) for query in queries]


def make_analyse_call(node_count):
    rng, lines = random.Random(0), [f"node n{i};" for i in range(node_count)]
    for child in range(1, node_count):
        parents = {rng.randrange(max(0, child - 10), child) for _ in range(rng.randint(1, 3))}
        lines += [f"edge n{parent} -> n{child};" for parent in sorted(parents)]
    spec = pgmc.parse("\n".join(lines))

    def call():
        analysis = copy.copy(spec).analyse()  # the copy has no cached graph
        assert analysis.treewidth_bound is not None and str(analysis)
        return analysis

    return call


def make_jobs(options):
    for name in NETWORKS:
        spec, queries, _ = read_workload(options.corpus, name)
        yield timing.Job("analysis independent", name, make_query_call(spec, queries, bool))
        call = make_query_call(spec, queries, str)  # the wording may differ between versions
        yield timing.Job("analysis explained", name, call, len)
    for count in NODE_COUNTS:
        call = make_analyse_call(int(count * options.scale) + 1)
        yield timing.Job("analysis analyse", f"{count:,} nodes", call, attrgetter("factorisation"))


def compare_peers(corpus, name):
    spec, queries, expected = read_workload(corpus, name)
    set_queries = [tuple(map(set, query)) for query in queries]
    dag, network = spec.to_networkx(), pyagrum.BayesNet()
    for node in dag:
        network.add(pyagrum.LabelizedVariable(node, node, 2))
    for parent, child in dag.edges:
        network.addArc(parent, child)
    calls = [
        make_query_call(spec, queries, bool),
        lambda: [network.isIndependent(*query) for query in queries],
        lambda: [nx.is_d_separator(dag, *query) for query in set_queries],
    ]
    assert all(call() == expected for call in calls), name
    calls.insert(1, make_query_call(spec, queries, str))
    times = [timing.time_call(call, 0.6) / len(queries) for call in calls]
    ratios = (f"{seconds / times[0]:.1f}x" for seconds in times[2:])
    timing.print_row(name, len(dag), *map(timing.format_duration, times), *ratios)
    return times[2] / times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    args, peers = parser.parse_args(), ("pyAgrum", "networkx")
    timing.print_header(
        "network", "nodes", "pgmc", "explained", *peers, *("vs " + p for p in peers)
    )
    ratios = [compare_peers(args.corpus, name) for name in args.networks]
    print(f"\nAgainst pyAgrum: {timing.format_ratios(ratios)}")
    timing.print_header("nodes", "analyse", "times the 1,000-node cost")
    times = [timing.time_call(make_analyse_call(count)) for count in NODE_COUNTS]
    for count, seconds in zip(NODE_COUNTS, times):
        timing.print_row(f"{count:,}", timing.format_duration(seconds), f"{seconds / times[0]:.1f}")


if __name__ == "__main__":
    main()
