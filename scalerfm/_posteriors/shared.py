"""One local GP for several outputs.

They share the metric, the index and the global model's factors. A query costs one search and one
factorisation, and each output is a right-hand side. Each then has a `VecchiaPosterior` of its own,
with its blend, scale and trees, that looks at the shared parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from torch import Tensor

from scalerfm._posteriors.base import ByRow, Moments, Searched
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._neighbours import Neighbours, OneOutput, neighbour_noise, solve_local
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
    global_scales: tuple[float, ...]  # of each output's prior

    def output(self, place: int, tuned: VecchiaPosterior | None = None) -> VecchiaPosterior:
        """``tuned`` has the output's own numbers, as `detached` leaves them."""
        gp = self.gp
        assert isinstance(gp.neighbours, Neighbours)
        whole = gp.global_model
        global_model = replace(
            whole,
            function=replace(whole.function, alpha=whole.function.alpha[:, place].contiguous()),
            hyperparameters=replace(whole.hyperparameters, scale=self.global_scales[place]),
        )
        return replace(
            tuned or gp,
            embedding=gp.embedding,
            neighbours=OneOutput(gp.neighbours, place),
            global_model=global_model,
            first_added=gp.first_added,
        )

    @staticmethod
    def detached(output: VecchiaPosterior) -> VecchiaPosterior:
        """Without the shared parts, so that those are stored and moved once."""
        absent = cast(Any, None)
        return replace(output, embedding=absent, neighbours=absent, global_model=absent)

    def locality(self, rows: Rows) -> Tensor:
        return self.gp.locality(rows)

    def predict(
        self, outputs: Sequence[VecchiaPosterior], products: Products, rows: Rows
    ) -> EachOutput:
        z = self.gp.embedding(rows).x
        near = self.gp.neighbours.query(products, z, self.gp.n_neighbours)
        return self._moments(outputs, products, rows, z, near, held_out=False)

    def leave_one_out(
        self,
        outputs: Sequence[VecchiaPosterior],
        products: Products,
        rows: Rows,
        before: Tensor | None,
    ) -> EachOutput:
        z = self.gp.embedding(rows).x
        near = self.gp.neighbours.query_others(products, rows.at(z), self.gp.n_neighbours, before)
        return self._moments(outputs, products, rows.output(0), z, near, held_out=True)

    def _moments(
        self,
        outputs: Sequence[VecchiaPosterior],
        products: Products,
        rows: Rows,
        z: Tensor,
        near: Rows,
        held_out: bool,
    ) -> EachOutput:
        """An output that some neighbour lacks has other noise, and so its own factorisation."""
        offsets = near.x - z[:, None]
        noise = neighbour_noise(self.gp.ridge, near.weight)
        together = solve_local(products, offsets, noise, near.y.nan_to_num())
        global_means = self.gp.global_model.function.predict(products, rows)
        gaps = near.y.isnan().flatten(0, 1).any(0).tolist()
        moments = []
        for place, posterior in enumerate(outputs):
            own = near.output(place)
            local = (
                posterior.solve(products, offsets, own) if gaps[place] else together.output(place)
            )
            evidence = posterior.evidence(
                rows, offsets, own, local, global_means[:, place], held_out
            )
            moments.append(posterior.moments(products, rows, evidence))
        return EachOutput(tuple(moments))
