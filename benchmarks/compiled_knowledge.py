"""Times compiled-knowledge for networks.py, which runs this under an interpreter that has it.

It reads a network and its cases as JSON from standard input, and writes a line of JSON: the first
case's posteriors and the seconds for each job. Its default compiler gives Z = 0 on some networks,
so it uses factor elimination by minimum fill.
"""

import itertools
import json
import sys

import timing  # isort: skip

from ck.pgm import PGM
from ck.pgm_circuit.marginals_program import MarginalsProgram
from ck.pgm_compiler import NamedPGMCompiler


def main():
    request, network = json.load(sys.stdin), PGM()
    nodes = {name: network.new_rv(name, states) for name, states in request["nodes"].items()}
    for scope, values in request["tables"]:  # the child comes first
        network.new_factor(*map(nodes.get, scope)).set_dense().set_flat(*values)
    program = MarginalsProgram(NamedPGMCompiler.FE_MIN_FILL(network))
    results = {}
    for job, (names, cases) in request["jobs"].items():
        targets, cycle = [nodes[name] for name in names], itertools.cycle(cases)

        def query_marginals(targets=targets, cycle=cycle):
            condition = [nodes[name](state) for name, state in next(cycle).items()]
            return program.marginal_for_rvs(targets, condition)

        posteriors = [probs.tolist() for probs in query_marginals()]
        results[job] = posteriors, timing.time_call(query_marginals, request["budget"])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
