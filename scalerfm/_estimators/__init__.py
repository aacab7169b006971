"""The scikit-learn classes, and the way from their parameters to each stage's options."""

from scalerfm._estimators.backtesting import backtest
from scalerfm._estimators.classifier import RFMGPClassifier
from scalerfm._estimators.loading import load
from scalerfm._estimators.rfm import RFMRegressor
from scalerfm._estimators.rfmgp import RFMGPRegressor

__all__ = ["RFMGPClassifier", "RFMGPRegressor", "RFMRegressor", "backtest", "load"]
