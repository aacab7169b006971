"""The regret of the loop in examples/optimise.py, with scalerfm's GP and with BoTorch's default."""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood

from harness import header, row

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/optimise.py"))
EVALUATIONS = 60


def default_gp(x, y):
    """The inputs lie in the unit cube already."""
    gp = SingleTaskGP(x, y[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    return gp


def main():
    models = {"scalerfm": EXAMPLE["surrogate"], "SingleTaskGP": default_gp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models, default=models)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    options = parser.parse_args()
    header("", "median regret", "by seed", "seconds a seed")
    for name in options.only:
        start = time.perf_counter()
        regrets = [EXAMPLE["regret"](models[name], EVALUATIONS, seed) for seed in options.seeds]
        seconds = (time.perf_counter() - start) / len(regrets)
        by_seed = " ".join(f"{each:.3f}" for each in regrets)
        row(name, f"{np.median(regrets):.3f}", by_seed, f"{seconds:.0f}")


if __name__ == "__main__":
    main()
