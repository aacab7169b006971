"""What the regressors share: several outputs, and each of them alone."""

import copy
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import RegressorMixin

from scalerfm._estimators.explaining import ExplainMixin
from scalerfm._heads import Head
from scalerfm._tables import listed
from scalerfm_solvers._machine import Array

H = TypeVar("H", bound=Head)


class Regressor(RegressorMixin, ExplainMixin[H]):  # type: ignore[misc]
    @property
    def output_names_(self) -> Array:
        """The outputs' names, or "y0", "y1" and so on. Only a model of several has them."""
        if not self._output_names:
            raise AttributeError("The model has one output.")
        return np.array(self._output_names, object)

    def output(self, name: str | int) -> Self:
        """One of several outputs as a model of its own, by its name or its place. Nothing is copied."""
        model = self._fitted()
        if not model.names:
            raise ValueError("The model has only one output. Use it as it is.")
        places: dict[object, int] = {
            key: place for place, own in enumerate(model.names) for key in (own, place)
        }
        if name not in places:
            raise ValueError(f"The model has no output {name!r}. It has {listed(model.names)}.")
        alone = copy.copy(self)
        alone._model = model.output(places[name])
        return alone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
