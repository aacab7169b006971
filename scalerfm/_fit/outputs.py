"""A fit's outputs, each with its own rows. One output alone passes through unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Self, TypeVar

from scalerfm._encoding import Encoder, Training
from scalerfm._fit.sharing import Sharing
from scalerfm._heads import Head, HeldOut, Output
from scalerfm._models import Model
from scalerfm._posteriors import SharedGP
from scalerfm._runtime import Context, small_fits
from scalerfm._setup import Setup
from scalerfm._tables import Batch

H = TypeVar("H", bound=Head)
T = TypeVar("T")


@dataclass(frozen=True)
class Outputs(Generic[H]):
    """The encoded rows of one split, and the metric of the outputs that share one."""

    kind: type[H]
    setup: Setup
    encoder: Encoder
    training: Training
    sharing: Sharing

    @classmethod
    def of(
        cls, kind: type[H], setup: Setup, encoder: Encoder, training: Training, context: Context
    ) -> Self:
        sharing = Sharing.of(training, setup.options, context) if setup.names else Sharing()
        return cls(kind, setup, encoder, training, sharing)

    def with_metric(self, place: int, context: Context) -> Output:
        """One output, with the shared metric or else one that it learns now."""
        encoder, training = self._having(place)
        metric = self.sharing.metric_of(place)
        if metric is None:
            metric = self.kind.learn_metric(training, self.setup.options.metric, context)
        return Output(self.setup.having(place), encoder, training, metric)

    def fit_together(self, context: Context) -> tuple[SharedGP | None, dict[int, H]]:
        """The local GP that outputs share, if any do, and their heads by their places."""
        places = self.sharing.places
        if not places or self.setup.plan.posterior_name != "vecchia":
            return None, {}
        outputs = [self.with_metric(place, context) for place in places]
        shared, heads = self.kind.fit_together(outputs, self.training.with_outputs(places), context)
        return shared, dict(zip(places, heads, strict=False))

    def _having(self, place: int) -> tuple[Encoder, Training]:
        if not self.setup.names:
            return self.encoder, self.training
        training = self.training.having(place)
        if not training.shards.reduce(len):
            raise ValueError(
                f"Too few rows have a value for the output {self.setup.names[place]!r}. Leave it out."
            )
        trend = self.encoder.trend and self.encoder.trend.output(place)
        return replace(self.encoder, trend=trend), training


def each_output(
    stage: str,
    work: Callable[[int, Context], T],
    places: Sequence[int],
    setup: Setup,
    context: Context,
) -> list[T]:
    """One output alone shows and saves each of its stages. Several count as one stage together."""
    if not setup.names:
        return [work(place, context) for place in places]
    aside = context.aside()
    return small_fits(stage, lambda place: work(place, aside), places, context, setup.is_short)


def held_out_for(held_out: HeldOut[Model[H]], place: int) -> HeldOut[H]:
    """One head, with those of the rows that have its output."""
    head = held_out.model.heads[place]
    batches = held_out.batches.map(partial(Batch.having, place=place))
    context = held_out.context.with_kernel(head.kernel)
    return HeldOut(
        held_out.table.having(place), held_out.split, head, batches, held_out.n_rows, context
    )
