"""The regret of the loop in examples/optimise.py, with scalerfm's GP and with BoTorch's default."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.test_functions import Ackley, Rosenbrock
from gpytorch.mlls import ExactMarginalLogLikelihood

import results

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/optimise.py"))
EVALUATIONS = 60
SEEDS = range(10)
OBJECTIVES = {
    "Hartmann 6": EXAMPLE["OBJECTIVE"],
    "Ackley 5": Ackley(5, negate=True, bounds=[(-10, 20)] * 5),  # whose optimum is then off centre
    "Rosenbrock 4": Rosenbrock(4, negate=True, bounds=[(-2, 2)] * 4),
}


def default_gp(bounds, x, y):
    """It is told the bounds, which scalerfm is not."""
    gp = SingleTaskGP(x, y[:, None], input_transform=Normalize(x.shape[1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    return gp


def regrets(fit, objective):
    """The median over the seeds, and the range."""
    by_seed = [EXAMPLE["regret"](fit, objective, EVALUATIONS, seed) for seed in SEEDS]
    return f"{np.median(by_seed):#.3g} ({min(by_seed):.2f} to {max(by_seed):.2f})"


def main():
    with results.table("optimising", "", "scalerfm", "`SingleTaskGP`") as add:
        for name, objective in OBJECTIVES.items():
            fits = EXAMPLE["surrogate"], partial(default_gp, objective.bounds)
            add(name, *(regrets(fit, objective) for fit in fits))


if __name__ == "__main__":
    main()
