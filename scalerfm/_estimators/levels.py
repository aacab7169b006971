"""The quantile levels that a regressor can promise."""

from collections.abc import Sequence

import numpy as np

from scalerfm._estimators.labelled import LabelledMixin, check_coverage
from scalerfm._model import Model, SeveralOutputs, bonferroni
from scalerfm_solvers._machine import Array, warn


class LevelsMixin(LabelledMixin[Model | SeveralOutputs]):
    def _outputs(self) -> tuple[Model, ...]:
        model = self._fitted()
        return (model,) if isinstance(model, Model) else model.outputs

    def _one_output(self, what: str) -> Model:
        if isinstance(model := self._fitted(), Model):
            return model
        raise ValueError(
            f"{what} is for one output, and this model has {len(model.names)}, whose errors may be "
            f"correlated in ways that it does not know. Use model.output({model.names[0]!r})."
        )

    def _tails(self, coverage: float, joint: bool = False) -> Array:
        check_coverage(coverage)
        tails = self._supported(np.array([1 - coverage, 1 + coverage]) / 2, f"coverage={coverage}")
        model = self._fitted()
        if joint and isinstance(model, SeveralOutputs) and not model.has_joint_scores(tails):
            self._supported(bonferroni(tails, len(model.names)), f"A joint coverage={coverage}")
        return tails

    def _levels(self, quantiles: Sequence[float]) -> Array:
        levels = np.array(quantiles, np.float64, ndmin=1)
        if levels.ndim != 1 or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(
                f"quantiles={quantiles!r} is not valid. Each must lie strictly between 0 and 1."
            )
        return self._supported(levels, f"quantiles={levels.tolist()}")

    def _supported(self, levels: Array, asked: str) -> Array:
        outputs = self._outputs()
        for model in outputs:
            if model.calibration is not None:
                model.calibration.require(levels, asked)
        first = outputs[0]
        if (
            first.calibration is None
            and self.calibration is not None
            and "uncalibrated" not in first.notices
        ):
            first.notices.add("uncalibrated")
            warn(
                "This model is not calibrated yet, so its intervals and quantiles carry no guarantee. "
                "Call calibrate() on rows that it has not seen."
            )
        return levels
