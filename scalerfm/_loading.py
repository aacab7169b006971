"""From a saved folder back to an estimator."""

import os

from scalerfm._model import PointModel
from scalerfm._model_file import read_model
from scalerfm._rfm import RFMRegressor
from scalerfm._rfmgp import RFMGPRegressor


def load(path: str | os.PathLike[str]) -> RFMGPRegressor | RFMRegressor:
    """Open a model that `save` wrote. Its arrays are memory-mapped, and no code is run."""
    parameters, model = read_model(path)
    if isinstance(model, PointModel):
        point = RFMRegressor(**parameters)
        point._model = model
        return point
    estimator = RFMGPRegressor(**parameters)
    estimator._model = model
    return estimator
