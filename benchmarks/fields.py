"""Speed and memory of the approximate methods on large Markov random fields.

    python benchmarks/fields.py [--pgmax PYTHON] [--target numba]

PYTHON is an interpreter with pgmax 0.6.1, jax 0.4.30 and numpy<2; it is run on the same model
during this run, jitted, in its default single precision, with the same damping of 0.5.

Everything goes through the public calls, on one core, in CPU time. The cost of a sweep is the
difference between a long and a short run, so it excludes the set-up, which is listed too. Gibbs
is counted per site and chain, with its diagnostics. Results are checked first: belief propagation
against PGMax, both samplers against Onsager's energy, and `best` against a minimum cut.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import Job, format_duration, print_header, print_row, time_call, time_once

# isort: split
import numpy as np

SPECS = Path(__file__).parent.parent / "specs"
SIDE, STATE_COUNT, COUPLING, CHAIN_COUNT = 256, 4, 0.6, 4

LATTICE = """
const N = 8;
node s[N, N] : {-1, 1};
param J = 0.3;
for i in 0..N-1, j in 0..N-1 {
  clique <s[i,j], s[(i+1)%N,j]> energy = -J * s[i,j] * s[(i+1)%N,j];
  clique <s[i,j], s[i,(j+1)%N]> energy = -J * s[i,j] * s[i,(j+1)%N];
}
"""
POTTS = f"""
const N = {SIDE**2}, K = 2;
node s[N] : 0..K-1;
param weight[N, K] = load("unary.npy");
for i in 0..N-1 {{ clique <s[i]> energy = -weight[i, s[i]]; }}
for u, v in load("edges.npy") {{ clique <s[u], s[v]> energy = -{COUPLING} * (s[u] == s[v]); }}
"""


def make_grid_edges():
    site = np.arange(SIDE**2).reshape(SIDE, SIDE)
    pairs = [(site[:, :-1], site[:, 1:]), (site[:-1], site[1:])]
    return np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in pairs])


def make_random_edges():
    """Return as many edges as the grid has, between random sites."""
    endpoints = np.random.default_rng(1).integers(0, SIDE**2, (2 * len(make_grid_edges()), 2))
    edges = np.unique(np.sort(endpoints[endpoints[:, 0] != endpoints[:, 1]]), axis=0)
    return np.random.default_rng(2).permutation(edges)[: len(make_grid_edges())]


def make_unary_weights(states):
    return np.random.default_rng(0).normal(size=(SIDE**2, states))


def time_sweep(run, short, long):
    """Return seconds per sweep, and the fixed cost of a call."""
    times = [time_call(lambda n=n: run(n), budget=0) for n in (short, long)]
    sweep = (times[1] - times[0]) / (long - short)
    return sweep, times[0] - short * sweep


def run_pgmax(output):
    """Save PGMax's marginals and time per sweep. Runs in its interpreter."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import jax
    from pgmax import fgraph, fgroup, infer, vgroup

    sites = vgroup.NDVarArray(num_states=STATE_COUNT, shape=(SIDE**2,))
    graph = fgraph.FactorGraph(variable_groups=sites)
    names = sites[:]
    pairs = [[names[u], names[v]] for u, v in make_grid_edges()]
    graph.add_factors(
        fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=COUPLING * np.eye(STATE_COUNT))
    )
    bp = infer.build_inferer(graph.bp_state, backend="bp")
    start = bp.init(evidence_updates={sites: make_unary_weights(STATE_COUNT)})
    jitted = jax.jit(lambda arrays, n: bp.run(arrays, n, 0.5, 1.0), static_argnums=1)
    probs = infer.get_marginals(bp.get_beliefs(jitted(start, 60)))[sites]
    sweep, _ = time_sweep(lambda n: jitted(start, n).ftov_msgs.block_until_ready(), 5, 25)
    np.savez(output, probs=probs, sweep=sweep)


def sample_checkerboard(side, coupling, sweeps):
    """Sample an Ising torus with plain numpy: the reference for Gibbs sampling."""
    rng, half = np.random.Generator(np.random.SFC64(0)), side // 2
    sublattices = np.ones((2, 2, half, half), np.uint8)  # by the parity of the row and the column
    up = (1 / (1 + np.exp(-2 * coupling * np.arange(-4, 5, 2)))).astype(np.float32)
    for _ in range(sweeps):
        for row, column in ((0, 0), (1, 1), (0, 1), (1, 0)):
            above, beside = sublattices[1 - row, column], sublattices[row, 1 - column]
            up_counts = above + np.roll(above, 1 - 2 * row, 0) + beside
            up_counts += np.roll(beside, 1 - 2 * column, 1)
            sublattices[row, column] = rng.random((half, half), np.float32) < up.take(up_counts)
    return 2 * sublattices.transpose(2, 0, 3, 1).reshape(side, side).astype(int) - 1


def compute_energy(spins):
    return -np.mean(spins * (np.roll(spins, 1, -1) + np.roll(spins, 1, -2)))


def compute_onsager_energy(coupling):
    """Return the energy per site of the infinite lattice, in units of the coupling."""
    modulus = 2 * np.sinh(2 * coupling) / np.cosh(2 * coupling) ** 2
    angles = (np.arange(2000) + 0.5) * np.pi / 4000
    elliptic = np.mean(1 / np.sqrt(1 - (modulus * np.sin(angles)) ** 2))
    return -(1 + (2 * np.tanh(2 * coupling) ** 2 - 1) * elliptic) / np.tanh(2 * coupling)


def compile_denoiser(side, target):
    import pgmc

    return pgmc.read(SPECS / "denoise.pgm", const={"H": side, "W": side}).compile(target=target)


def compile_lattice(side, target):
    import pgmc

    return pgmc.parse(LATTICE, const={"N": side}).compile(target=target)


def run_large(target):
    """Print the peak bytes of Gibbs sampling on a large grid. Runs in its own process."""
    model = compile_denoiser(1024, target)
    pixels = np.random.default_rng(0).normal(size=(1024, 1024))
    model.given(pixel=pixels).marginals(method="gibbs", iterations=20, seed=0)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def print_times(job, seconds, reference, reference_seconds, goal=""):
    times = format_duration(seconds), f"{reference}: {format_duration(reference_seconds)}"
    print_row(job, *times, f"{seconds / reference_seconds:.3g}x the time", goal)


def measure_building(target):
    small, large = (time_call(partial(compile_denoiser, side, target)) for side in (8, 1024))
    print_times("build 1024 x 1024", large, "8 x 8", small, "under 2x")
    command = [sys.executable, __file__, "--large", "--target", target]
    peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
    print_row("Gibbs on 1024 x 1024, peak memory", f"{peak / 1e6:,.0f} MB", "", "", "under 1 GB")


def measure_lattice(target):
    side = 512
    model = compile_lattice(side, target)
    for coupling in (0.3, 0.6):
        coupled, exact = model.with_params({"J": coupling}), compute_onsager_energy(coupling)
        samples = coupled.sample(4, method="gibbs", iterations=100, seed=0)
        actual = compute_energy(np.asarray(samples["s"], int))
        assert abs(actual - exact) < 0.008
        assert abs(compute_energy(sample_checkerboard(side, coupling, 100)) - exact) < 0.016
        row = (f"Ising energy per site, J = {coupling}", f"{actual:.4f}", f"Onsager: {exact:.4f}")
        print_row(*row, f"off by {abs(actual - exact):.4f}", "sampling error")
    ours = time_sweep(partial(run_gibbs, model), 20, 120)[0] / CHAIN_COUNT / side**2
    direct = time_sweep(partial(sample_checkerboard, side, 0.3), 20, 120)[0] / side**2
    print_times(f"Gibbs per site, Ising {side} x {side}", ours, "direct", direct, "within 3x")


def run_gibbs(model, sweeps):
    return model.marginals(method="gibbs", iterations=sweeps, seed=0, chains=CHAIN_COUNT)


def run_bp(model, sweeps):
    return model.marginals(method="bp", iterations=sweeps, tol=0)


def compile_potts(edges, states, target, directory):
    import pgmc

    np.save(directory / "edges.npy", edges)
    np.save(directory / "unary.npy", make_unary_weights(states))
    return pgmc.parse(POTTS, const={"K": states}, base=directory).compile(target=target)


def measure_graphs(target, pgmax, directory):
    edges = len(make_grid_edges())
    for name, run, states, unit, count in (
        ("bp", run_bp, STATE_COUNT, "edge", edges),
        ("Gibbs", run_gibbs, 2, "site", CHAIN_COUNT * SIDE**2),
        ("Gibbs", run_gibbs, STATE_COUNT, "site", CHAIN_COUNT * SIDE**2),
    ):
        grid = partial(run, compile_potts(make_grid_edges(), states, target, directory))
        irregular = partial(run, compile_potts(make_random_edges(), states, target, directory))
        (grid_sweep, grid_setup), (sweep, setup) = (
            time_sweep(f, 10, 60) for f in (grid, irregular)
        )
        if run is run_bp and pgmax:
            subprocess.run([pgmax, __file__, "--peer", directory / "peer.npz"], check=True)
            peer = np.load(directory / "peer.npz")
            assert np.abs(grid(60)["s"].probs - peer["probs"]).max() < 2e-3
            title = f"bp per edge, {SIDE} x {SIDE}, {states} states"
            print_times(title, grid_sweep / edges, "PGMax", peer["sweep"] / edges, "under 0.125x")
        title = f"irregular graph, {states} states"
        times = sweep / count, "grid", grid_sweep / count
        print_times(f"{name} per {unit}, {title}", *times, "within 4x")
        print_times(f"{name} set-up, {title}", setup, "grid", grid_setup)


def make_denoising_cases(target):
    """Yield (the kind of noise, the case, each site's unary weight)."""
    from scipy import ndimage

    model, rng = compile_denoiser(SIDE, target), np.random.default_rng(0)
    clean = np.sign(ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), 8))
    flipped = clean * rng.choice([1, -1], clean.shape, p=[0.85, 0.15])
    blurred = np.round(clean + 1.5 * rng.normal(size=clean.shape), 2)
    for name, pixels, h in (("flipped", flipped, 1.1), ("Gaussian", blurred, 0.5)):
        yield name, model.with_params({"J": 1.0, "h": h}).given(pixel=pixels), h * pixels.ravel()


def make_jobs(options):
    job, target, sweeps = partial(Job, "fields"), options.target, 4 + int(26 * options.scale)
    # Versions may use their random numbers differently, so only mean marginals are compared.
    gibbs_job = partial(job, summarize=lambda r: r["s"].probs[..., 0].mean(), tolerance=0.02)
    yield job("build 1024 x 1024", partial(compile_denoiser, 1024, target), lambda m: list(m.nodes))
    yield gibbs_job("Gibbs, Ising", partial(run_gibbs, compile_lattice(512, target), sweeps))
    for name, edges in (("grid", make_grid_edges()), ("irregular", make_random_edges())):
        for states in (2, STATE_COUNT):
            model = compile_potts(edges, states, target, Path.cwd())
            yield gibbs_job(f"Gibbs, {name}, {states} states", partial(run_gibbs, model, sweeps))
        yield job(f"bp, {name}", partial(run_bp, model, sweeps), tolerance=1e-4)
    for name, case, _ in make_denoising_cases(target):
        yield job(f"best, {name} noise", partial(case.best, method="approx"), tolerance=1e-3)


def measure_denoising(target):
    from scipy import sparse
    from scipy.sparse.csgraph import maximum_flow

    for name, case, weights in make_denoising_cases(target):
        seconds, best = time_once(partial(case.best, method="approx"))
        # In thousandths, so that the flow is in integers. Source and sink come last.
        unary, count = np.rint(1000 * weights).astype(np.int32), SIDE**2
        (u, v), site = make_grid_edges().T, np.arange(count)
        tails = np.concatenate([u, v, np.where(unary > 0, count, site)])
        heads = np.concatenate([v, u, np.where(unary > 0, site, count + 1)])
        capacity = np.concatenate([np.full(2 * len(u), 2000), 2 * np.abs(unary)]).astype(np.int32)
        network = sparse.csr_array((capacity, (tails, heads)), shape=(count + 2, count + 2))
        cut = maximum_flow(network, count, count + 1).flow_value
        optimum = len(u) + (np.abs(unary).sum() - cut) / 1000
        assert best.log_weight - 1e-6 <= optimum <= best.info.upper_bound + 1e-6
        row = (f"best, {SIDE} x {SIDE} denoising, {name} noise", format_duration(seconds))
        short = f"{max(1 - best.log_weight / optimum, 0):.4%} short, gap {best.info.gap:.3g}"
        print_row(*row, f"minimum cut: {optimum:,.1f}", short, "within 0.1%")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pgmax", metavar="PYTHON", help="an interpreter that has PGMax")
    parser.add_argument("--target", default="numpy", choices=["numpy", "numba"])
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--large", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        run_pgmax(args.peer)
    elif args.large:
        run_large(args.target)
    else:
        print_header("job", f"pgmc ({args.target})", "compared with", "result", "target")
        measure_building(args.target)
        measure_lattice(args.target)
        with tempfile.TemporaryDirectory() as directory:
            measure_graphs(args.target, args.pgmax, Path(directory))
        measure_denoising(args.target)


if __name__ == "__main__":
    main()
