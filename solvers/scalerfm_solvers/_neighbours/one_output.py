"""An index of rows with several outputs, as one of them sees it."""

from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._neighbours.index import Neighbours
from scalerfm_solvers._neighbours.others import LeavesOut
from scalerfm_solvers._shards import Rows, Runner, Shards


@dataclass(frozen=True)
class OneOutput(LeavesOut):
    index: Neighbours
    place: int

    @property
    def file(self) -> Path | None:
        return self.index.file

    def query(
        self,
        products: Products,
        z: Tensor,
        k: int,
        outside: Tensor | None = None,
        before: Tensor | None = None,
    ) -> Rows:
        """A neighbour that lacks the output has no weight."""
        return self.index.query(products, z, k, outside, before).output(self.place)

    def nearest_leaves(self, z: Tensor) -> Tensor:
        return self.index.nearest_leaves(z)

    def shards(self, runner: Runner) -> Shards[Rows]:
        """The rows of every tier that have the output."""
        every = reduce(Shards.then, (tier.shards(runner) for tier in self.index.tiers))
        return every.map(partial(Rows.having, place=self.place))
