"""The numerical core beside its peers: kernel products, the Nyström solve, and the neighbour search."""

import importlib.util
import os
import time
import timeit
from functools import partial

import torch

import datasets
import results
from harness import parser_of
from scalerfm import RFMRegressor
from scalerfm._metric import SolverOptions, factorise, solve_on_centres
from scalerfm._runtime import Context
from scalerfm_solvers import kernel_matmul
from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._learning import rms_distance
from scalerfm_solvers._machine import own_threads
from scalerfm_solvers._neighbours import build_index
from scalerfm_solvers._shards import Rows, in_blocks


def installed(package):
    return importlib.util.find_spec(package) is not None


def best_seconds(call, tries=3):
    return min(timeit.repeat(call, number=1, repeat=tries))


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def falkon_kernel():
    import falkon

    options = falkon.FalkonOptions(use_cpu=True, keops_active="no")
    return falkon.kernels.LaplacianKernel(1.0, options), options


def products(_):
    """Laplace K v in float32, in 10⁹ pairs a second. The share of sgemm counts 2d + 28 operations a pair."""
    square = torch.randn(3_000, 3_000)
    sgemm = 2 * len(square) ** 3 / best_seconds(lambda: square @ square, 5) / 1e9
    print(f"\nsgemm reaches {sgemm:.0f} GFLOP/s.")
    peers = ["torch", *["Falkon"] * installed("falkon"), *["KeOps"] * installed("pykeops")]
    with results.table(
        "kernel-products",
        "columns",
        "scalerfm",
        *peers,
        "2 threads over 1",
        "share of sgemm",
        "relative error",
    ) as add:
        for d in 8, 32, 96:
            rates = _product_rates(d, peers)
            cells = (f"{rates[name]:#.3g}" for name in ("scalerfm", *peers))
            speed_up, share = (
                rates["scalerfm"] / rates["alone"],
                rates["scalerfm"] * (2 * d + 28) / sgemm,
            )
            add(d, *cells, f"{speed_up:.2f}", f"{share:.0%}", f"{rates['error']:.0e}")


def _product_rates(d, peers):
    x, z, v = torch.randn(40_000, d) / d**0.5, torch.randn(4_096, d) / d**0.5, torch.randn(4_096, 1)

    def blocks(rows):
        return torch.cat([torch.exp(-torch.cdist(block, z)) @ v for block in x.split(rows)])

    def alone():
        with own_threads(1):
            kernel_matmul(x, z, v)

    seconds = {
        "scalerfm": best_seconds(lambda: kernel_matmul(x, z, v), 20),
        "alone": best_seconds(alone, 20),
    }
    seconds["torch"] = min(best_seconds(partial(blocks, rows)) for rows in (64, 256, 1_024))
    if "Falkon" in peers:
        seconds["Falkon"] = best_seconds(lambda: falkon_kernel()[0].mmv(x, z, v))
    if "KeOps" in peers:
        from pykeops.torch import LazyTensor

        def lazy(rows):
            return (-LazyTensor(rows[:, None]).sqdist(LazyTensor(z[None])).sqrt()).exp() @ v

        lazy(x[:10])  # compiles
        seconds["KeOps"] = best_seconds(lambda: lazy(x), 1)
    exact = torch.exp(-torch.cdist(x[:2_000].double(), z.double())) @ v.double()
    error = float((kernel_matmul(x[:2_000], z, v) - exact).norm() / exact.norm())
    return {name: len(x) * len(z) / each / 1e9 for name, each in seconds.items()} | {"error": error}


def nystrom(data, n_centres=2_000, ridge=0.005):
    """Both get the encoded taxi rows in float32, and the same lengthscale and ridge. Each picks its own centres."""
    train, test = datasets.load(data, datasets.TAXI, most_test_rows=None)
    encoder = RFMRegressor(
        categorical_features=datasets.CODES[datasets.TAXI], n_rounds=0, n_centres=10, random_state=0
    )
    encoder.fit(train, "target")
    x, x_test = (torch.from_numpy(encoder.encode(part)) for part in (train, test))
    y, y_test = (
        torch.tensor(part["target"].to_numpy()) - train["target"].to_numpy().mean()
        for part in (train, test)
    )
    x, x_test = x / (lengthscale := 3 * rms_distance(x)), x_test / lengthscale

    def scored(centres, alpha, steps, seconds):
        error = kernel_matmul(x_test.double(), centres.double(), alpha.double().flatten()) - y_test
        return steps, f"{seconds:.1f}", f"{error.square().mean().sqrt():.3f}"

    def ours(tolerance):
        options = SolverOptions("nystrom", "auto", n_centres, tolerance, max_steps=200)
        context = Context(Products("laplace"))
        with own_threads():
            shards = in_blocks(Rows.of(x, y))
            factors = factorise(shards, ridge, n_centres, context)
            return factors.centres, solve_on_centres(shards, factors, options, context)

    with results.table(
        "nystrom-solve", f"{x.shape[1]} encoded features", "steps", "seconds", "test RMSE"
    ) as add:
        for tolerance in 0.1, 0.03, 0.003:
            (centres, solution), seconds = timed(partial(ours, tolerance))
            add(
                f"scalerfm, `tolerance={tolerance}`",
                *scored(centres, solution.value, solution.steps, seconds),
            )
        if installed("falkon"):
            import falkon

            kernel, options = falkon_kernel()
            model = falkon.Falkon(
                kernel, ridge / len(x), n_centres, maxiter=10, seed=0, options=options
            )
            _, seconds = timed(lambda: model.fit(x, y.float()[:, None]))
            add("Falkon", *scored(model.ny_points_, model.alpha_, 10, seconds))


def neighbours(_, n=300_000, k=64):
    """Normal rows whose sd falls from column to column, as it does in a learned metric."""
    with results.table(
        "neighbour-search", "columns", "index", "build, s", "queries a second", f"recall of {k}"
    ) as add:
        for d, decay in (3, 1.0), (20, 0.85), (60, 0.9):
            x, queries = (torch.randn(n + 10_000, d) * decay ** torch.arange(d)).split(n)
            truth = torch.cdist(queries[:300], x).topk(k, largest=False).indices
            for label, (package, build, count) in INDEXES.items():
                if installed(package):
                    search, building = timed(partial(build, x, k))
                    found, seconds = timed(partial(search, queries[:count]))
                    recall = (
                        (torch.as_tensor(found)[:300, :, None] == truth[:, None])
                        .any(1)
                        .double()
                        .mean()
                    )
                    add(d, label, f"{building:.1f}", f"{count / seconds:,.0f}", f"{recall:.3f}")


def _own_index(x, k):
    with own_threads():
        index = build_index(ON_HOST, in_blocks(Rows.of(x, x[:, 0])), seed=0)
        index.query(ON_HOST, x[:1], k)

    def search(queries):
        with own_threads():
            return index.query(ON_HOST, queries, k).position

    return search


def _kd_tree(x, k):
    from scipy.spatial import KDTree

    tree = KDTree(x.numpy())
    return lambda queries: tree.query(queries.numpy(), k, workers=-1)[1]


def _faiss_lists(x, k):
    import faiss

    index = faiss.index_factory(x.shape[1], "IVF2048,Flat")
    index.cp.niter, index.nprobe = 6, 24
    index.train(x[::3].contiguous().numpy())
    index.add(x.numpy())
    return lambda queries: index.search(queries.numpy(), k)[1]


def _faiss_graph(x, k):
    import faiss

    index = faiss.index_factory(x.shape[1], "HNSW16")
    index.hnsw.efSearch = 2 * k
    index.add(x.numpy())
    return lambda queries: index.search(queries.numpy(), k)[1]


# package, builder, queries
INDEXES = {
    "scalerfm": ("scalerfm", _own_index, 10_000),
    "SciPy kd-tree": ("scipy", _kd_tree, 1_000),
    "Faiss IVF": ("faiss", _faiss_lists, 10_000),
    "Faiss HNSW": ("faiss", _faiss_graph, 10_000),
}


def main():
    parts = {part.__name__: part for part in (products, nystrom, neighbours)}
    parser = parser_of(__doc__, parts)
    options = parser.parse_args()
    os.environ.update(KEOPS_VERBOSE="0", PYKEOPS_VERBOSE="0")
    torch.manual_seed(0)
    _own_index(torch.randn(1_000, 3), 8)  # loads the compiled loops
    for name in options.only:
        parts[name](options.data)


if __name__ == "__main__":
    main()
