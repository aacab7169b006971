"""Regression and classification with calibrated, tight uncertainty on tables of millions of rows.

Only the names in ``__all__`` are public. They are imported on first use, so that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from scalerfm import _legacy_pickles

_legacy_pickles.install()

__version__ = "0.3.0"
__all__ = [
    "Backtest",
    "ClassBacktest",
    "ClassReport",
    "ConvergenceWarning",
    "Explanation",
    "ExtrapolationWarning",
    "OutputsReport",
    "RFMGPClassifier",
    "RFMGPRegressor",
    "RFMRegressor",
    "Report",
    "backtest",
    "load",
]

if TYPE_CHECKING:
    from scalerfm._estimators import RFMGPClassifier, RFMGPRegressor, RFMRegressor, backtest, load
    from scalerfm._explain import Explanation
    from scalerfm._reports import Backtest, ClassBacktest, ClassReport, OutputsReport, Report
    from scalerfm._runtime import ConvergenceWarning, ExtrapolationWarning
else:
    _HOMES = {
        "Backtest": "_reports",
        "ClassBacktest": "_reports",
        "ClassReport": "_reports",
        "ConvergenceWarning": "_runtime",
        "Explanation": "_explain",
        "ExtrapolationWarning": "_runtime",
        "OutputsReport": "_reports",
        "RFMGPClassifier": "_estimators",
        "RFMGPRegressor": "_estimators",
        "RFMRegressor": "_estimators",
        "Report": "_reports",
        "backtest": "_estimators",
        "load": "_estimators",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'scalerfm' has no attribute {name!r}")
        return getattr(importlib.import_module(f"scalerfm.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
