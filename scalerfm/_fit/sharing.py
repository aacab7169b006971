"""Which outputs share a metric: those that most rows have, unless the tuning rows say that it hurts."""

from dataclasses import replace
from typing import NamedTuple, Self

from scalerfm._encoding import Training
from scalerfm._metric import Metric, learn_metric
from scalerfm._runtime import Context
from scalerfm._setup import FitOptions, SharingOptions
from scalerfm_solvers._shards import sample

_PROBE_ROWS = 8_192  # on which a share of the rows errs by under 0.01


class Sharing(NamedTuple):
    places: tuple[int, ...] = ()  # none, or two or more
    metric: Metric | None = None  # with a row of sensitivities for each

    @classmethod
    def of(cls, training: Training, options: FitOptions, context: Context) -> Self:
        places = _mostly_known(training, options.sharing, context)
        if len(places) < 2:
            return cls()
        metric = learn_metric(training.with_outputs(places).complete(), options.metric, context)
        errors = metric.own_errors or (1.0,) * len(places)
        kept = [number for number, error in enumerate(errors) if error >= options.sharing.own_error]
        if len(kept) < 2:
            return cls()
        metric = replace(metric, sensitivity=metric.sensitivity[kept])
        return cls(tuple(places[number] for number in kept), metric)

    def metric_of(self, place: int) -> Metric | None:
        """None for an output that does not share it."""
        if self.metric is None or place not in self.places:
            return None
        return replace(self.metric, sensitivity=self.metric.sensitivity[self.places.index(place)])


def _mostly_known(training: Training, options: SharingOptions, context: Context) -> tuple[int, ...]:
    known = ~sample(training.shards, _PROBE_ROWS, context.seed("probe")).y.isnan().cpu().numpy()
    places: list[int] = []
    for place in (-known.mean(0)).argsort(kind="stable").tolist():
        complete = known[:, [*places, place]].all(1).mean()
        if known[:, place].mean() >= options.least_known and complete >= options.least_complete:
            places.append(place)
    return tuple(sorted(places))
