"""The neighbours of a row that is itself in the index."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._shards import Rows

_ROUNDING = 1e-9  # a share of a row's weight, below which what is left of it is nothing: arbitrary


class LeavesOut(ABC):
    @abstractmethod
    def query(
        self,
        products: Products,
        z: Tensor,
        k: int,
        outside: Tensor | None = None,
        before: Tensor | None = None,
    ) -> Rows: ...

    def query_others(self, products: Products, rows: Rows, k: int, before: Tensor | None) -> Rows:
        """As `query`, for rows in the index: each without its group, or else its own observation.

        A row's repeats stay among its neighbours, since new rows will have repeats there too.
        """
        if before is not None or rows.grouped:
            return self.query(products, rows.x, k, rows.group, before)
        return self.query_without_own(products, rows, k)

    def query_without_own(self, products: Products, rows: Rows, k: int) -> Rows:
        """As `query`, with each row's weight and target taken out of the record that holds it."""
        near = self.query(products, rows.x, k + 1)
        own = (near.identity == rows.identity[:, None]) * rows.weight[:, None]
        weight = near.weight - own
        weight = torch.where(weight > _ROUNDING * own, weight, 0.0)
        sums = near.by_output(near.weight) * near.y - near.by_output(own) * rows.y[:, None]
        y = torch.where(near.by_output(weight > 0), sums / near.by_output(weight), 0.0)
        # Drop the emptied neighbour, or else the furthest.
        kept = (weight == 0).to(torch.int8).argsort(dim=1, stable=True)[:, :k]
        places = kept + weight.shape[1] * torch.arange(len(rows), device=rows.device)[:, None]
        return replace(near, y=y, weight=weight).flatten()[places]
