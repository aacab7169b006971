"""The learned metric as one term of a GPyTorch kernel. A periodic term extrapolates a season."""

import gpytorch
import numpy as np
import torch
from gpytorch.kernels import PeriodicKernel, ScaleKernel

from scalerfm import RFMRegressor
from scalerfm.gpytorch import RFMKernel


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def predict(kernel, x, y, queries):
    gp = GP(x, y, kernel).double()
    log_likelihood = gpytorch.ExactMarginalLogLikelihood(gp.likelihood, gp)
    optimiser = torch.optim.Adam(gp.parameters(), lr=0.2)
    for _ in range(40):
        optimiser.zero_grad()
        loss = -log_likelihood(gp(x), y)
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        return gp.eval()(queries).mean.numpy()


def main():
    rng = np.random.default_rng(0)
    years = np.linspace(0, 6, 600)
    x = rng.normal(size=(600, 5))
    truth = np.tanh(x[:, 0] + x[:, 1]) + 0.5 * np.sin(2 * np.pi * years)
    y = truth + 0.05 * rng.normal(size=600)
    past = years < 4

    rfm = RFMRegressor(random_state=0).fit(x[past], y[past])
    inputs = torch.tensor(np.c_[rfm.encode(x), years])

    def learned():
        return ScaleKernel(RFMKernel(rfm.feature_matrix_, active_dims=range(5)))

    season = PeriodicKernel(active_dims=[5]).initialize(period_length=1.0)
    season.raw_period_length.requires_grad_(False)
    kernels = {
        "learned metric": learned(),
        "learned metric + periodic": learned() + ScaleKernel(season),
    }
    print(f"{'kernel':<28}RMSE over the next two years")
    for name, kernel in kernels.items():
        mean = predict(kernel, inputs[past], torch.tensor(y[past]), inputs[~past])
        rmse = np.sqrt(np.mean((mean - truth[~past]) ** 2))
        print(f"{name:<28}{rmse:.3f}")


if __name__ == "__main__":
    main()
