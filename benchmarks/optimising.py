"""The regret of the loop in examples/optimise.py, with scalerfm's GP and with BoTorch's default."""

import argparse
import runpy
import time
from functools import partial
from pathlib import Path

import numpy as np
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.test_functions import Ackley, Rosenbrock
from gpytorch.mlls import ExactMarginalLogLikelihood

from harness import header, row

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/optimise.py"))
EVALUATIONS = 60
OBJECTIVES = {
    "hartmann6": EXAMPLE["OBJECTIVE"],
    "ackley5": Ackley(5, negate=True, bounds=[(-10, 20)] * 5),  # whose optimum is then off centre
    "rosenbrock4": Rosenbrock(4, negate=True, bounds=[(-2, 2)] * 4),
}


def default_gp(bounds, x, y):
    """It is told the bounds, which scalerfm is not."""
    gp = SingleTaskGP(x, y[:, None], input_transform=Normalize(x.shape[1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    return gp


def main():
    models = "scalerfm", "SingleTaskGP"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models, default=models)
    parser.add_argument("--functions", nargs="+", choices=OBJECTIVES, default=OBJECTIVES)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    options = parser.parse_args()
    header("", "", "median regret", "by seed", "CPU seconds a seed")
    for function in options.functions:
        objective = OBJECTIVES[function]
        for name in options.only:
            is_ours = name == "scalerfm"
            fit = EXAMPLE["surrogate"] if is_ours else partial(default_gp, objective.bounds)
            start = time.process_time()
            regrets = [EXAMPLE["regret"](fit, objective, EVALUATIONS, s) for s in options.seeds]
            seconds = (time.process_time() - start) / len(regrets)
            by_seed = " ".join(f"{each:.3f}" for each in regrets)
            row(function, name, f"{np.median(regrets):.3f}", by_seed, f"{seconds:.0f}")


if __name__ == "__main__":
    main()
