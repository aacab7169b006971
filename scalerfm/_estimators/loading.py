"""From a saved folder back to an estimator."""

import os
from typing import Any

from scalerfm._estimators.classifier import RFMGPClassifier
from scalerfm._estimators.rfm import RFMRegressor
from scalerfm._estimators.rfmgp import RFMGPRegressor
from scalerfm._heads import CountHead
from scalerfm._store import read_model


def load(
    path: str | os.PathLike[str],
    *,
    memory_limit: str | int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Open a model that `save` wrote, at a path or a URL. No code is run.

    A neighbour index that would crowd ``memory_limit`` (by default, the one that was saved) stays where it is.
    ``storage_options`` are for fsspec, and become the model's own.
    """
    parameters, model, lineage = read_model(path, memory_limit, storage_options)
    by_head: dict[type, Any] = {
        each._kind: each for each in (RFMGPRegressor, RFMGPClassifier, RFMRegressor)
    }
    by_head[CountHead] = RFMGPRegressor
    estimator = by_head[type(model.parts[0])](**parameters)
    estimator._model = model
    estimator._lineage = lineage
    return estimator
