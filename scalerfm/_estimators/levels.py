"""The quantile levels that a regressor can promise."""

from collections.abc import Sequence

import numpy as np

from scalerfm._estimators.labelled import LabelledMixin, check_coverage
from scalerfm._heads import RegressionHead
from scalerfm._models import bonferroni, has_joint_scores
from scalerfm_solvers._machine import Array, warn


class LevelsMixin(LabelledMixin[RegressionHead]):
    def _one_output(self, what: str) -> RegressionHead:
        model = self._fitted()
        if not model.names:
            return self._head
        raise ValueError(
            f"{what} is for one output, and this model has {len(model.names)}, whose errors may be "
            f"correlated in ways that it does not know. Use model.output({model.names[0]!r})."
        )

    def _tails(self, coverage: float, joint: bool = False) -> Array:
        check_coverage(coverage)
        tails = self._supported(np.array([1 - coverage, 1 + coverage]) / 2, f"coverage={coverage}")
        model = self._fitted()
        if joint and model.names and not has_joint_scores(model.joint, tails):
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
        for head in self._fitted().heads:
            if head.calibration is not None:
                head.calibration.require(levels, asked)
        first = self._head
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
