"""What a regressor says of many rows together: draws, totals and the covariance."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import check_random_state

from scalerfm._estimators.labelled import check_coverage
from scalerfm._estimators.levels import LevelsMixin
from scalerfm._heads import Joint, Predicted, RegressionHead, check_joint
from scalerfm._models import Doubts, Model, Query, Sampler, draw_options
from scalerfm._outputs import (
    by_output,
    check_output,
    draw_columns,
    draw_table,
    write_tables,
)
from scalerfm._tables import Batch, Roles, attach_lazy_values
from scalerfm._totals import totals_table
from scalerfm_solvers._machine import Array

_Draw = Callable[[Batch], tuple[Predicted, Array]]


class JointMixin(LevelsMixin):
    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: int | np.random.RandomState | None = 0,
        *,
        include_noise: bool = True,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Array:
        """(n, n_samples) joint draws of any number of rows, or (n, t, n_samples) of several outputs.

        They have the correlations of ``return_cov``, and each row's follow its calibrated quantiles.
        Without the noise, they have the mean and the std of `predict`, and each is one function: a row
        and a seed give the same value in any call.
        """
        sampler = self._sampler(n_samples, random_state, include_noise)
        stated = self._noise(noise_variance, include_noise)
        X, given = attach_lazy_values(X, noise_variance=stated, exposure=exposure)

        def blocks(model: Model[RegressionHead], query: Query) -> Iterator[Array]:
            draw = sampler(model, query, query.source.n_rows)
            roles = Roles.resolve(query.source, **given)
            return query.predict(model, lambda _, draws: draws, roles, predict=draw)

        return self._collect(X, blocks, (*self._output_shape, int(n_samples)))

    def sample_parquet(
        self,
        data: Any,
        out: str | os.PathLike[str],
        n_samples: int = 1,
        random_state: int | np.random.RandomState | None = 0,
        keep: Sequence[str] = (),
        overwrite: bool = False,
        *,
        include_noise: bool = True,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> None:
        """Stream the draws of `sample_y` to a file or a folder, as `predict_parquet` does.

        The columns are those in ``keep``, then "draw 0", "draw 1" and so on, or such as "draw 0 of co".
        """
        check_output(out, overwrite, data)
        sampler = self._sampler(n_samples, random_state, include_noise)
        kept = [keep] if isinstance(keep, str) else list(keep)
        names = draw_columns(kept, n_samples, self._output_names)

        def table(batch: Batch, draws: Array) -> pa.Table:
            return draw_table(batch.columns.select(kept), draws, names)

        model = self._fitted()
        stated = self._noise(noise_variance, include_noise)
        data, given = attach_lazy_values(data, noise_variance=stated, exposure=exposure)
        with self._querying(data) as query:
            query.source.require(kept, "keep")
            roles = Roles.resolve(query.source, **given)
            tables = query.predict(model, table, roles, kept, sampler(model, query, 0))
            write_tables(tables, out, overwrite, query.source.files, query.workspace)

    def predict_total(
        self,
        X: Any,
        by: Any = None,
        weights: Any = None,
        coverage: float = 0.95,
        *,
        exposure: Any = None,
    ) -> pa.Table:
        """The sum of the rows' targets, with an interval that allows for the errors that they share.

        The columns are the key, rows, total, lower and upper. Coverage is measured, not guaranteed.

        Args:
            X: Any number of rows: they are streamed.
            by: A column's name, a list of names, or one value a row. By default, there is one total.
            weights: What multiplies each row's target: a column's name, or one value a row.
            coverage: Of each total's interval.
            exposure: As in `predict`.
        """
        self._require_rows("predict_total", "the held-out rows, to learn which errors they share")
        check_coverage(coverage)
        if names := self._output_names:
            return by_output(
                [
                    self.output(name).predict_total(X, by, weights, coverage, exposure=exposure)
                    for name in names
                ],
                names,
            )
        X, given = attach_lazy_values(X, by=by, weights=weights, exposure=exposure)
        with self._querying(X) as query:
            return totals_table(self._head, query, coverage=coverage, **given)

    def _sampler(
        self, n_samples: int, random_state: Any, include_noise: bool
    ) -> Callable[[Model[RegressionHead], Query, int], _Draw]:
        """Takes a query and the rows whose draws are kept, and gives what draws each block."""
        if not isinstance(n_samples, int | np.integer) or n_samples < 1:
            raise ValueError(
                f"n_samples={n_samples!r} is not valid. It must be a whole number, 1 or more."
            )
        seed = int(check_random_state(random_state).randint(2**62, dtype=np.int64))

        def sampler(model: Model[RegressionHead], query: Query, held_rows: int) -> _Draw:
            count = int(n_samples) * len(model.heads)
            options = draw_options(count, seed, query.source.n_rows, held_rows, query.workspace)
            return partial(Sampler(model, options, include_noise), model, query.products)

        return sampler

    def _noise(self, given: Any, needed: bool) -> Any:
        """The function's own mean and variance need no row to state its noise."""
        known = self._fitted().encoder.known_noise
        return known.mean if given is None and not needed and known is not None else given

    def _joint(self, data: Any, include_noise: bool, noise_variance: Any, exposure: Any) -> Joint:
        model = self._one_output("return_cov")
        products = self._products
        with self._querying(data) as query:
            check_joint(model, query.source.n_rows, query.workspace)
            roles = Roles.resolve(
                query.source,
                noise_variance=self._noise(noise_variance, include_noise),
                exposure=exposure,
            )
            work = partial(Joint.of, model, products=products, with_noise=include_noise)
            (joint,) = query.map(
                "Predicting", model.columns, query.with_noise(self._fitted(), roles), work
            )
        Doubts.of(joint.prediction).warn()
        return joint
