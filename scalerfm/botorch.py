"""A fitted exact model as a BoTorch model, which `to_botorch` returns."""

from typing import Any

import torch
from torch import Tensor

from scalerfm._encoding import TAME_FROM, Number
from scalerfm._heads import RegressionHead
from scalerfm._posteriors import ExactGP
from scalerfm._setup import Schema
from scalerfm._tables import listed
from scalerfm_solvers._kernels import own_cache
from scalerfm_solvers._machine import warn

try:
    with own_cache():  # BoTorch imports GPyTorch, which imports KeOps
        from botorch.models.gpytorch import GPyTorchModel
        from botorch.models.model import FantasizeMixin
except ImportError as error:
    raise ImportError("This needs BoTorch. Install it with `pip install botorch`.") from error

from scalerfm.gpytorch import _FittedGP, _fixed_noise, _without_noise_floor

__all__: list[str] = []


def _export(model: RegressionHead) -> "_Surrogate":
    gp = model.posterior.as_exact_gp()
    if gp is None:
        raise ValueError(
            f"to_botorch needs posterior='exact', and this model's is {model.posterior_name!r}. "
            "Fit with posterior='exact'."
        )
    columns = model.schema.encoder.columns
    if others := [column.name for column in columns if not isinstance(column, Number)]:
        raise ValueError(
            f"to_botorch needs numeric columns, and {listed(others)} hold labels or dates. "
            "Leave them out with `features`, or give them as numbers."
        )
    if model.schema.encoder.trend is not None:
        raise ValueError(
            "This model has a trend in time beside its GP, which to_botorch would leave out. "
            "Fit without order_by."
        )
    if model.posterior.has_trees:
        warn(
            "This model's mean also uses boosted trees, which the BoTorch model leaves out. "
            "Fit with posterior='exact' for a GP that predicts what the model does."
        )
    return _Surrogate(model.schema, model.kernel, gp.raised(model.offset_value))


class _Surrogate(_FittedGP, GPyTorchModel, FantasizeMixin):  # type: ignore[misc]
    """It takes raw values, (..., q, input columns), and is differentiable in them.

    Its likelihood has a noise for each row, since GPyTorch's other kind forgets the noise that comes
    with a later observation. An observation that comes with none has the noise that `update` would
    give it: that of a row of weight 1.
    """

    _num_outputs = 1

    def __init__(self, schema: Schema, kernel: str, gp: ExactGP) -> None:
        super().__init__(schema, kernel, gp)
        self.requires_grad_(False)
        unit_noise = self.covar_module.outputscale.item() * gp.hyperparameters.ridge
        self._new_noise = unit_noise / _weight_of_a_new_row(schema)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_new_noise" not in state:  # as in the pickles of 0.2.0
            self._new_noise = self.likelihood.noise.mean().item()

    def posterior(
        self, X: Tensor, observation_noise: bool | Tensor = False, *others: Any, **options: Any
    ) -> Any:
        if observation_noise is True:
            observation_noise = self._noise_at(X)
        return super().posterior(X, observation_noise, *others, **options)

    def fantasize(
        self, X: Tensor, sampler: Any, observation_noise: Tensor | None = None, **options: Any
    ) -> Any:
        if observation_noise is None:
            observation_noise = self._noise_at(X)
        return super().fantasize(X, sampler, observation_noise, **options)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **options: Any
    ) -> Any:
        """Y and the noise have the shape (..., q, 1), or lack its last dimension."""
        if Y.shape[-1] == 1 and Y.ndim > 1:
            Y = Y.squeeze(-1)
            noise = None if noise is None else noise.squeeze(-1)
        return self.get_fantasy_model(X, Y, noise=noise, **options)

    def get_fantasy_model(
        self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None, **options: Any
    ) -> Any:
        """Condition on raw points, which is how `ModelListGP` passes them. The others are (..., q)."""
        if self.prediction_strategy is None:  # GPyTorch extends the caches of a prediction
            self.posterior(inputs.new_zeros(1, inputs.shape[-1]))
        if noise is None:
            noise = self._noise_at(inputs).squeeze(-1)
        batch = self.likelihood.noise.shape[:-1]  # which GPyTorch does not broadcast
        noise = noise + noise.new_zeros(*batch, inputs.shape[-2])
        points = self.transform_inputs(inputs)
        with _without_noise_floor():
            return super().get_fantasy_model(
                points, targets.to(points), noise=noise.to(points), **options
            )

    def transform_inputs(self, X: Tensor, input_transform: Any = None) -> Tensor:
        """What `inputs` gives, in torch's operations."""
        columns = self._schema.encoder.columns
        if X.shape[-1] != len(columns):
            raise ValueError(
                f"X has {X.shape[-1]} columns, but the model has {len(columns)}. "
                f"Give these, in order: {listed(self._schema.encoder.inputs)}."
            )
        raw = X.reshape(-1, len(columns)).to(self.train_inputs[0])
        parts = [part for pair in zip(columns, raw.T, strict=True) for part in _encoded(*pair)]
        x = torch.stack(parts or [0 * raw[:, 0]], 1)
        no_levels = x.new_empty(len(x), 0, dtype=torch.int32)
        z = self._embedding.coordinates(x, no_levels)
        return z.reshape(*X.shape[:-1], z.shape[1])

    def _likelihood(self, noise: float, weight: Tensor) -> Any:
        return _fixed_noise(noise / weight)

    def _noise_at(self, X: Tensor) -> Tensor:
        """(..., q, 1) variances, of one new observation at each point."""
        return X.new_full((*X.shape[:-1], 1), self._new_noise, dtype=self.train_targets.dtype)


def _weight_of_a_new_row(schema: Schema) -> float:
    """On the GP's scale, of a row that comes with no weight and states no noise."""
    known = schema.encoder.known_noise
    precision = 1.0 if known is None else known.unit / (known.mean + known.unexplained)
    return precision / schema.mean_weight


def _encoded(column: Any, values: Tensor) -> list[Tensor]:
    """As `Numbers.encode`."""
    scaling = column.scaling
    coordinates = []
    if scaling.spread:
        scaled = (values.nan_to_num(scaling.fill) - scaling.centre) / scaling.spread
        coordinates.append(TAME_FROM * (scaled / TAME_FROM).asinh() if column.tame else scaled)
    if column.flag_nulls:
        coordinates.append(values.isnan().to(values.dtype))
    return coordinates
