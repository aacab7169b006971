"""A fitted exact model as a BoTorch model, which `to_botorch` returns."""

from typing import Any

import torch
from torch import Tensor

from scalerfm._encoding import TAME_FROM, Number
from scalerfm._posteriors import ExactGP
from scalerfm._predict import Model, Schema
from scalerfm._tables import listed
from scalerfm_solvers._kernels import own_cache
from scalerfm_solvers._machine import warn

try:
    with own_cache():  # BoTorch imports GPyTorch, which imports KeOps
        from botorch.models.gpytorch import GPyTorchModel
        from botorch.models.model import FantasizeMixin
except ImportError as error:
    raise ImportError("This needs BoTorch. Install it with `pip install botorch`.") from error

from scalerfm.gpytorch import _FittedGP

__all__: list[str] = []


def _export(model: Model) -> "_Surrogate":
    gp = model.posterior.as_exact_gp()
    if gp is None:
        raise ValueError(
            f"to_botorch needs posterior='exact', and this model's is {model.posterior_name!r}. "
            "Fit with that."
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
    return _Surrogate(model.schema, model.kernel, gp)


class _Surrogate(_FittedGP, GPyTorchModel, FantasizeMixin):  # type: ignore[misc]
    """It takes raw values, (..., q, input columns), and is differentiable in them."""

    _num_outputs = 1

    def __init__(self, schema: Schema, kernel: str, gp: ExactGP) -> None:
        super().__init__(schema, kernel, gp)
        self.requires_grad_(False)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **options: Any
    ) -> Any:
        if self.prediction_strategy is None:  # GPyTorch extends the caches of a prediction
            self.posterior(X.detach().reshape(-1, X.shape[-1])[:1])
        return super().condition_on_observations(X, Y, noise, **options)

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


def _encoded(column: Any, values: Tensor) -> list[Tensor]:
    """As `Number.encode`."""
    scaling = column.scaling
    coordinates = []
    if scaling.spread:
        scaled = (values.nan_to_num(scaling.fill) - scaling.centre) / scaling.spread
        coordinates.append(TAME_FROM * (scaled / TAME_FROM).asinh() if column.tame else scaled)
    if column.flag_nulls:
        coordinates.append(values.isnan().to(values.dtype))
    return coordinates
