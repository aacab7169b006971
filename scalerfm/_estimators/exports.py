"""A regressor's exact GP as a model of GPyTorch or of BoTorch."""

from typing import Any

from scalerfm._estimators.levels import LevelsMixin
from scalerfm._heads import RegressionHead


class ExportMixin(LevelsMixin):
    def to_gpytorch(self) -> Any:
        """The exact posterior as a GPyTorch `ExactGP`: call it on ``gp.inputs(X)``.

        It is the GP itself, in the units of the (transformed) target, without varying noise or calibration.
        """
        from scalerfm.gpytorch import _export

        self._require_rows("to_gpytorch", "the rows of an exact GP")
        return _export(self._gaussian("to_gpytorch"))

    def to_botorch(self) -> Any:
        """The exact posterior as a BoTorch model, whose inputs are the raw numeric columns in order.

        It is the GP itself, in the units of the (transformed) target, without varying noise or calibration.
        """
        from scalerfm.botorch import _export

        self._require_rows("to_botorch", "the rows of an exact GP")
        return _export(self._gaussian("to_botorch"))

    def _gaussian(self, what: str) -> RegressionHead:
        if self._head.takes_exposure:
            raise ValueError(
                f"{what} needs likelihood='gaussian'. A model of counts is not a GP on the target itself."
            )
        return self._one_output(what)
