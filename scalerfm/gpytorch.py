"""scalerfm inside GPyTorch: the learned metric as a kernel, and a fitted exact model as an `ExactGP`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalerfm._heads import RegressionHead
from scalerfm._metric import check_matrix
from scalerfm._posteriors import ExactGP
from scalerfm._runtime import Workspace
from scalerfm._setup import Schema
from scalerfm._store import from_pickle, to_pickle
from scalerfm._tables import Roles, read_batches
from scalerfm_solvers._kernels import KERNELS, distances, own_cache, value
from scalerfm_solvers._machine import warn

try:
    with own_cache():  # GPyTorch imports KeOps
        import gpytorch
except ImportError as error:
    raise ImportError("This needs GPyTorch. Install it with `pip install gpytorch`.") from error

__all__ = ["RFMKernel"]

_RECORDS = ("_schema", "_embedding")  # the attributes of `_FittedGP` that are pickled as documents


class RFMKernel(gpytorch.kernels.Kernel):  # type: ignore[misc]
    """k(|x - z|_M / lengthscale), for a fixed M. It adds to and multiplies with any other GPyTorch kernel.

    Args:
        feature_matrix: M, such as a fitted `feature_matrix_`. The inputs are then those that `encode` gives.
        kernel: "laplace", "matern32", "matern52" or "rbf".
        **options: Those of any GPyTorch kernel, such as ``active_dims`` and ``lengthscale_prior``.
    """

    has_lengthscale = True

    def __init__(self, feature_matrix: Any, kernel: str = "laplace", **options: Any) -> None:
        if kernel not in KERNELS:
            raise ValueError(f"kernel={kernel!r} is not known. Use one of {KERNELS}.")
        check_matrix(feature_matrix)
        super().__init__(**options)
        values, vectors = np.linalg.eigh(np.asarray(feature_matrix, np.float64))
        self.kernel = kernel
        self.register_buffer("factor", torch.from_numpy(vectors * np.sqrt(values.clip(min=0))))

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any
    ) -> Tensor:
        if last_dim_is_batch or x1.shape[-1] != len(self.factor):
            raise ValueError(
                f"RFMKernel takes all {len(self.factor)} encoded coordinates together. Got {x1.shape[-1]}."
            )
        z1, z2 = (x / self.lengthscale @ self.factor.to(x) for x in (x1, x2))
        return value(self.kernel, (z1 - z2).norm(dim=-1) if diag else distances(z1, z2))


def _export(model: RegressionHead) -> "_FittedGP":
    gp = model.posterior.as_exact_gp()
    if gp is None:
        raise ValueError(
            f"to_gpytorch needs posterior='exact', and this model's is {model.posterior_name!r}. "
            "Fit with that, or use its feature_matrix_ in scalerfm.gpytorch.RFMKernel."
        )
    if model.posterior.has_trees:
        warn(
            "This model's mean also uses boosted trees, which the exported GP leaves out. "
            "Fit with posterior='exact' for a GP that predicts what the model does."
        )
    if model.schema.encoder.trend is not None:
        warn("This model has a trend in time. The exported GP is of the target less that trend.")
    if any(len(each.keys) for each in model.new_levels):
        warn("The exported GP leaves out the rows of levels that were added after the fit.")
    return _FittedGP(model.schema, model.kernel, gp.raised(model.offset_value))


class _FittedGP(gpytorch.models.ExactGP):  # type: ignore[misc]
    """What `to_gpytorch` returns."""

    def __init__(self, schema: Schema, kernel: str, gp: ExactGP) -> None:
        target = schema.target
        z = gp.rows.x.double()
        y = target.centre + target.spread * gp.rows.y
        scale = target.spread**2 * gp.hyperparameters.scale
        super().__init__(z, y, self._likelihood(scale * gp.hyperparameters.ridge, gp.rows.weight))
        self._schema = schema
        self._embedding = gp.embedding

        self.mean_module = gpytorch.means.ConstantMean().double()
        self.mean_module.constant = y.new_tensor(
            target.centre + target.spread * gp.hyperparameters.mean
        )
        isotropic = RFMKernel(np.eye(z.shape[1]), kernel)
        self.covar_module = gpytorch.kernels.ScaleKernel(isotropic).double()
        self.covar_module.outputscale = y.new_tensor(scale)
        isotropic.lengthscale = y.new_tensor(1.0)
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__()) | {
            name: to_pickle(getattr(self, name)) for name in _RECORDS
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {name: from_pickle(state[name]) for name in _RECORDS})

    def inputs(self, X: Any) -> Tensor:
        """A table's rows as the points that this GP takes: encoded, and mapped by the learned metric."""
        encoder = self._schema.encoder
        with Workspace() as workspace:
            source = self._schema.open(X, "the GP", workspace)
            batches = read_batches(source, encoder.inputs, Roles(), workspace.runner)
            points = [self._embedding(encoder.encode(batch)).x for batch in batches]
        return torch.cat(points).to(self.train_inputs[0])

    def forward(self, z: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(z), self.covar_module(z))

    def _likelihood(self, noise: float, weight: Tensor) -> Any:
        """Without GPyTorch's floor on the noise, which would change the GP."""
        if not weight.eq(1).all():
            return _fixed_noise(noise / weight)
        positive = gpytorch.constraints.Positive(torch.exp, torch.log)
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive).double()
        likelihood.raw_noise.data.fill_(math.log(noise))
        return likelihood


def _fixed_noise(variances: Tensor) -> Any:
    with _without_noise_floor():
        return gpytorch.likelihoods.FixedNoiseGaussianLikelihood(variances)


def _without_noise_floor() -> Any:
    return gpytorch.settings.min_fixed_noise(double_value=0.0)
