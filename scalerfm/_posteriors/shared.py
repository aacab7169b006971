"""One local GP for several outputs.

They share the metric, the index and the centres of the global fit, so a query costs one search. Each
has a `VecchiaPosterior` of its own, with its kernel and its prior mean, that looks at the shared parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

from torch import Tensor

from scalerfm._posteriors.base import ByRow, Moments, Searched
from scalerfm._posteriors.handover import HandoverPosterior
from scalerfm._posteriors.vecchia import Queries, VecchiaPosterior
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._shards import Rows


@dataclass(frozen=True)
class EachOutput(ByRow):
    moments: tuple[Moments, ...]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(tuple(each[rows] for each in self.moments))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        by_output = zip(*(part.moments for part in parts), strict=True)
        return cls(tuple(Moments.concatenate(list(own)) for own in by_output))


@dataclass(frozen=True)
class SharedGP(Searched):
    gp: VecchiaPosterior  # whose rows have all the outputs. It is never asked to predict
    global_scales: tuple[float, ...] = ()  # of each output's prior, in a model from before format 6

    def output(self, place: int, tuned: VecchiaPosterior | None = None) -> VecchiaPosterior:
        """``tuned`` has the output's own numbers, as `detached` leaves them."""
        own = tuned or self.gp
        if not self.global_scales:
            return own.attached(self.gp, place)
        older = cast(HandoverPosterior, own)
        whole = cast(HandoverPosterior, self.gp)
        return cast(VecchiaPosterior, older.attached(whole, place, self.global_scales[place]))

    @staticmethod
    def detached(output: VecchiaPosterior) -> VecchiaPosterior:
        return output.detached()

    def locality(self, rows: Rows) -> Tensor:
        return self.gp.locality(rows)

    def predict(
        self, outputs: Sequence[VecchiaPosterior], products: Products, rows: Rows
    ) -> EachOutput:
        return self._moments(outputs, products, Queries(rows, self.gp.embedding(rows).x))

    def leave_one_out(
        self,
        outputs: Sequence[VecchiaPosterior],
        products: Products,
        rows: Rows,
        before: Tensor | None,
    ) -> EachOutput:
        queries = Queries.left_out(rows, self.gp.embedding(rows).x, before)
        return self._moments(outputs, products, queries)

    def _moments(
        self, outputs: Sequence[VecchiaPosterior], products: Products, queries: Queries
    ) -> EachOutput:
        near = queries.nearest(products, self.gp.neighbours, self.gp.n_neighbours)
        moments = []
        for place, posterior in enumerate(outputs):
            own = queries._replace(rows=queries.rows.output(place)) if queries.held_out else queries
            moments.append(posterior.given(products, own, near.output(place)))
        return EachOutput(tuple(moments))
