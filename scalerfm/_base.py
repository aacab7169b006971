"""What the two estimators share: scikit-learn's conventions, the learned metric, and saving."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from scalerfm._data.batches import Batch
from scalerfm._data.source import Source
from scalerfm._model import Model, PointModel
from scalerfm._model_file import write_model
from scalerfm._progress import Progress
from scalerfm._settings import Settings
from scalerfm_solvers._products import Products, products_for
from scalerfm_solvers._shards import Shards
from scalerfm_solvers._simd import Array
from scalerfm_solvers._threads import thread_count

M = TypeVar("M", Model, PointModel)


class Estimator(RegressorMixin, BaseEstimator, Generic[M]):  # type: ignore[misc]
    _model: M

    @property
    def feature_matrix_(self) -> Array:
        """The AGOP metric M, over the coordinates in `encoded_feature_names_`."""
        return self._fitted().schema.feature_matrix.copy()

    @property
    def encoded_feature_names_(self) -> Array:
        return np.array([name for name, _ in self._fitted().schema.encoder.outputs], object)

    @property
    def feature_importances_(self) -> Array:
        """Each input column's share of the fitted function's squared gradient, in standardised units."""
        return self._fitted().schema.importances.copy()

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted().schema.encoder.inputs)

    @property
    def feature_names_in_(self) -> Array:
        schema = self._fitted().schema
        if not schema.named:
            raise AttributeError("The model was fitted on an array, which has no column names.")
        return np.array(schema.encoder.inputs, object)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a folder. A model that is already there is replaced, but only on success."""
        parameters = self.get_params()
        if isinstance(parameters["random_state"], np.random.RandomState):
            parameters["random_state"] = None
        write_model(path, parameters, self._fitted())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fitted(self) -> M:
        if not hasattr(self, "_model"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    def _settings(self) -> Settings:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        return Settings(**self.get_params() | {"random_state": seed})

    def _open(self, data: Any) -> Source:
        return self._fitted().schema.open(data, type(self).__name__)

    @property
    def _products(self) -> Products:
        return products_for(self._fitted().kernel, self.backend)

    @contextmanager
    def _running(self) -> Iterator[None]:
        jobs = self.n_jobs
        if jobs is not None and (not isinstance(jobs, int | np.integer) or jobs == 0):
            raise ValueError(f"n_jobs={jobs!r} is not valid. It must be None, a number of threads, or -1 for all.")
        threads = None if jobs is None else int(jobs) if jobs > 0 else max(1, (os.cpu_count() or 1) + 1 + int(jobs))
        with thread_count(threads), _plain_torch():
            yield

    def _tracked(self, batches: Shards[Batch], n_rows: int, stage: str) -> Iterator[Batch]:
        with Progress(self.verbose).stage(stage, n_rows, delay=1.0) as advance:
            for batch in batches:
                yield batch
                advance(len(batch))


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Set aside whatever a notebook has left on: inference mode, autocast, and another default dtype or device."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        yield
