"""Bayesian optimisation of Hartmann's 6-dimensional function, with scalerfm as BoTorch's model."""

import argparse

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann

from scalerfm import RFMGPRegressor

OBJECTIVE = Hartmann(dim=6, negate=True)
FIRST_POINTS = 10
BATCH = 5


def surrogate(x, y):
    return RFMGPRegressor(random_state=0).fit(x, y).to_botorch()


def regret(fit, objective, evaluations, seed):
    """How far the best of the evaluations falls short of the maximum."""
    torch.manual_seed(seed)
    low, high = objective.bounds
    sobol = torch.quasirandom.SobolEngine(objective.dim, scramble=True, seed=seed)
    x = low + (high - low) * sobol.draw(FIRST_POINTS, dtype=torch.float64)
    y = objective(x)
    while len(x) < evaluations:
        acquisition = qLogExpectedImprovement(fit(x, y), best_f=y.max())
        q = min(BATCH, evaluations - len(x))
        new, _ = optimize_acqf(acquisition, objective.bounds, q, num_restarts=4, raw_samples=256)
        x = torch.cat([x, new])
        y = torch.cat([y, objective(new)])
    return objective.optimal_value - float(y.max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=60)
    evaluations = parser.parse_args().evaluations
    shortfall = regret(surrogate, OBJECTIVE, evaluations, seed=0)
    print(f"Regret after {evaluations} evaluations: {shortfall:.3f}")


if __name__ == "__main__":
    main()
