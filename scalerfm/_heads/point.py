"""The head for a point prediction: kernel ridge regression in the learned metric."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from scalerfm._heads.base import Evidence, Head, Output, Predicted
from scalerfm._metric import KernelRidge, Solve, fit_function
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, moved
from scalerfm_solvers._shards import Rows


@dataclass(frozen=True, kw_only=True)
class PointHead(Head):
    function: KernelRidge

    @classmethod
    def fit(cls, output: Output, context: Context) -> Self:
        options = output.setup.options.metric
        kernel, function = fit_function(output.training, output.metric.embedding, options, context)
        return cls(schema=output.schema(context), kernel=kernel, function=function)

    def predict(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> Predicted:
        """It has no variance, and so flags no row."""
        rows = self.encoder.encode(batch) if evidence is None else evidence.rows
        return Predicted(self.means(rows, products), np.zeros(len(batch), bool), {})

    def means(self, rows: Rows, products: Products) -> Array:
        if not len(rows):
            return np.empty(0)
        rows = moved(rows, products.device)
        return self.schema.target.restore(self.function.predict(products, rows).cpu().numpy())

    @property
    def solves(self) -> tuple[Solve, ...]:
        return *self.schema.solves, self.function.solve
