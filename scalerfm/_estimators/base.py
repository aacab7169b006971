"""What the estimators share: scikit-learn's conventions, the learned metric, and saving."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from scalerfm._encoding import TrainingTable
from scalerfm._estimators.credentials import masked, withholding_credentials
from scalerfm._estimators.parameters import fit_options
from scalerfm._estimators.validation import worker_seconds
from scalerfm._fit import (
    Estimate,
    TotalsOf,
    begin,
    compiling_aside,
    estimate,
    fit_model,
    saved_seed,
)
from scalerfm._heads import Head
from scalerfm._metric import Solve
from scalerfm._models import Model, Query
from scalerfm._runtime import Context, Progress, Workspace
from scalerfm._setup import FitOptions, Setup
from scalerfm._store import LATER_PARAMETERS, Lineage, from_pickle, to_pickle, write_model
from scalerfm._tables import Roles, is_dask, is_dask_frame, is_mapped
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear import import_falkon
from scalerfm_solvers._machine import (
    HOST,
    Array,
    device_names,
    each_warning_once,
    moved,
    naming_card_errors,
    own_threads,
    plain_torch,
)
from scalerfm_solvers._shards import BLOCK_ROWS, Runner

H = TypeVar("H", bound=Head)


class Estimator(BaseEstimator, Generic[H]):  # type: ignore[misc]
    _kind: type[H]  # of its heads
    _totals_of: TotalsOf | None = None  # which scores their predictions, if they are calibrated
    _model: Model[H]
    _lineage = Lineage()  # of the model, by `save` and `load`

    @property
    def feature_matrix_(self) -> Array:
        """The AGOP metric M, over the coordinates in `encoded_feature_names_`."""
        return self._fitted().schema.feature_matrix.copy()

    @property
    def encoded_feature_names_(self) -> Array:
        """The names of the coordinates into which the columns are encoded."""
        return np.array([name for name, _ in self._fitted().schema.encoder.outputs], object)

    @property
    def feature_importances_(self) -> Array:
        """Each input column's share of the fitted function's squared gradient, in standardised units."""
        return self._fitted().schema.importances.copy()

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        return len(self._fitted().schema.encoder.inputs)

    @property
    def feature_names_in_(self) -> Array:
        """The input columns' names, unless the model was fitted to an array."""
        schema = self._fitted().schema
        if not schema.named:
            raise AttributeError("The model was fitted on an array, which has no column names.")
        return np.array(schema.encoder.inputs, object)

    @property
    def kernel_(self) -> str:
        """The kernel in use, with "auto" resolved."""
        return self._fitted().kernel

    @property
    def solves_(self) -> list[Solve]:
        """Each linear solve of the fit, with its stage, solver, status, steps, residual and history."""
        return list(self._fitted().solves)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to an array, a frame, an Arrow table or dataset, or files.

        Args:
            X: The table.
            y: The target. This and the next two are each a column's name, or one value a row.
            sample_weight: A weight of w stands for w observations of the row, and divides its noise.
            groups: Rows of one group stay on one side of every split, and never vouch for each other.
        """
        return self._fit_table(X, y=y, sample_weight=sample_weight, groups=groups)

    def plan(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Estimate:
        """What `fit` would do, and its memory, disk and time. This reads and checks the table, but fits nothing."""
        with self._training(X, y=y, sample_weight=sample_weight, groups=groups) as training:
            return estimate(*training)

    def encode(self, X: Any) -> Array:
        """The rows' coordinates, which `encoded_feature_names_` names and `feature_matrix_` measures."""

        def coordinates(model: Model[H], query: Query) -> Iterator[Array]:
            encoder = model.schema.encoder
            return query.map(
                "Encoding", encoder.inputs, Roles(), lambda batch: encoder.encode(batch).x.numpy()
            )

        return self._collect(X, coordinates, (len(self.encoded_feature_names_),))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a folder, at a path or a URL.

        A model that is already there is replaced, but only on success. One that was updated since
        this model was loaded from there is not, if this model has changed too: its rows would be lost.
        """
        model = self._fitted()
        running = getattr(self.client, "status", None) == "running"
        with self._workspace(self.client if running else None) as workspace:
            parameters = self.get_params(deep=False)
            self._lineage = write_model(path, parameters, model, self._lineage, workspace)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """As in scikit-learn. Values that hold credentials do not print them."""
        return masked(super().get_params(deep))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """A client is a connection, so clones share it."""
        unconnected = copy.copy(self)
        unconnected.client = None
        clone: Self = super(Estimator, unconnected).__sklearn_clone__()
        clone.client = self.client
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """The fitted model goes as a document, so that the pickle names none of its classes."""
        state = dict(super().__getstate__()) | {"client": None}
        state.pop("_lineage", None)
        if "_model" in state:
            state["_model"] = to_pickle(state["_model"])
        return withholding_credentials(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = self._get_param_names()
        state = {name: value for name, value in LATER_PARAMETERS.items() if name in names} | state
        if "_model" in state:
            state["_model"] = from_pickle(state["_model"])
        super().__setstate__(state)

    def __copy__(self) -> Self:
        """A fitted model never changes, so copies share it."""
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _fit_table(self, data: Any, **given: Any) -> Self:
        with self._training(data, **given) as (table, options, context, workspace):

            def fit(context: Context) -> Model[H]:
                model = self._fit(*begin(table, options, context, workspace), workspace)
                return moved(model, HOST)  # at rest, a model is the same wherever it was fitted

            with compiling_aside(context, workspace):
                model = workspace.bring_home(context.with_fallback(fit))
            workspace.kept = model.index_files
            self._model = model
            self._lineage = Lineage()
        return self

    def _fit(self, setup: Setup, context: Context, workspace: Workspace) -> Model[H]:
        return fit_model(self._kind_to_fit, setup, context, workspace, self._totals_of)

    @property
    def _kind_to_fit(self) -> type[H]:
        return self._kind

    def _fitted(self) -> Model[H]:
        if not hasattr(self, "_model"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    def _require_rows(self, method: str, needs: str, instead: str = "") -> None:
        if not self._fitted().holds_rows:
            raise ValueError(
                f"{method} needs {needs}, and a model that was fitted with keep_rows=False holds no "
                f"rows. Fit with keep_rows=True{instead}."
            )

    @property
    def _output_names(self) -> tuple[str, ...]:
        """Empty, unless there are several."""
        return self._fitted().names

    @property
    def _head(self) -> H:
        """That of the first output, or of the only one."""
        return self._fitted().heads[0]

    @property
    def _output_shape(self) -> tuple[int, ...]:
        return (len(names),) if (names := self._output_names) else ()

    def _configuration(self) -> tuple[FitOptions, Context]:
        """The parameters, checked and frozen for the length of one call."""
        seed = self._seed()
        parameters = self.get_params(deep=False) | {"random_state": seed}
        options = fit_options(parameters, type(self).__name__)
        first_kernel = options.metric.kernel or "laplace"
        products = Products(first_kernel, self.backend, device_names(self.device))
        return options, Context(products, seed, Progress(self.verbose))

    def _seed(self) -> int:
        resumes = self.random_state is None and isinstance(self.checkpoint_dir, str | os.PathLike)
        if resumes and (seed := saved_seed(self.checkpoint_dir, self.storage_options)) is not None:
            return seed
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    @property
    def _products(self) -> Products:
        return Products(self._fitted().kernel, self.backend, device_names(self.device))

    @contextmanager
    def _running(self, client: Any) -> Iterator[Workspace]:
        jobs = self.n_jobs
        if jobs is not None and (not isinstance(jobs, int | np.integer) or jobs == 0):
            raise ValueError(
                f"n_jobs={jobs!r} is not valid. It must be None, a number of threads, or -1 for all."
            )
        if client is not None and not hasattr(client, "nthreads"):
            raise TypeError(
                f"client={client!r} is not valid. It must be None or a distributed.Client."
            )
        with (
            own_threads(None if jobs is None else int(jobs)),
            plain_torch(),
            naming_card_errors(),
            each_warning_once(),
            self._workspace(client) as workspace,
        ):
            yield workspace

    def _workspace(self, client: Any) -> Workspace:
        return Workspace(
            client,
            self.scratch_dir,
            self.memory_limit,
            self.encoding,
            self.storage_options,
            worker_seconds(self.worker_timeout),
            Progress(self.verbose),
        )

    @contextmanager
    def _training(
        self, data: Any, **given: Any
    ) -> Iterator[tuple[TrainingTable, FitOptions, Context, Workspace]]:
        """All that can fail before any work is done fails here."""
        with self._running(self.client) as workspace:
            options, context = self._configuration()
            if options.metric.solver.name == "falkon":
                import_falkon()
            opening = context.for_a_fit(workspace.runner, n_rows=0)  # which needs no card
            table = TrainingTable.open(
                data, given, options.encoding, options.split, opening, workspace
            )
            yield table, options, context.for_a_fit(workspace.runner, table.n_rows), workspace

    @contextmanager
    def _querying(self, data: Any, predictions_a_row: int = 1) -> Iterator[Query]:
        """The workers are used while they last, unless the data is one block that is already in this process."""
        model = self._fitted()
        small = not is_dask(data) and getattr(data, "shape", (math.inf,))[:1] <= (BLOCK_ROWS,)
        small = small or is_mapped(data)
        usable = getattr(self.client, "status", None) == "running" and not small
        with self._running(self.client if usable else None) as workspace:
            source = model.schema.open(data, type(self).__name__, workspace)
            source = source.with_labels(set(model.columns) - set(model.schema.encoder.inputs))
            query = Query(source, self._products, workspace, Progress(self.verbose))
            with query.on_cores_if_small(model, predictions_a_row):
                yield query

    def _collect(
        self,
        data: Any,
        blocks: Callable[[Model[H], Query], Iterator[Array]],
        shape: tuple[int, ...],
    ) -> Array:
        """An array with ``shape`` for each row, which for a Dask DataFrame is lazy."""
        model = self._fitted()
        if not is_dask_frame(data):
            with self._querying(data) as query:
                return _stacked(blocks(model, query), query.source.n_rows)

        from scalerfm_dask._frames import map_model

        name = type(self).__name__
        products = self._products

        def partition(model: Model[H], frame: Any) -> Array:
            query = Query(
                model.schema.open(frame, name, Workspace()), products, Workspace(), Progress(0)
            )
            return np.concatenate(list(blocks(model, query)))

        model.schema.open(
            data._meta_nonempty, name, Workspace()
        )  # a missing column need not wait for compute()

        def runner_of(client: Any) -> Runner:
            workspace = self._workspace(client)  # whose folder lasts as long as what is put there
            return Runner(workspace.scratch) if client is None else workspace.runner

        result: Array = map_model(data, model, partition, shape, self.client, runner_of)
        return result


def _stacked(blocks: Iterator[Array], n_rows: int) -> Array:
    """`np.concatenate`, without holding every block beside the result."""
    first = next(blocks)
    stacked = np.empty((n_rows, *first.shape[1:]), first.dtype)
    start = 0
    for block in itertools.chain([first], blocks):
        stacked[start : start + len(block)] = block
        start += len(block)
    return stacked[:start]
