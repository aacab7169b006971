"""Trees for a log rate, under the Poisson or the Tweedie deviance.

Counts are noisy, so a few tuning rows cannot tell when to stop. There is a booster for each fold.
They grow in step, and stop when the deviance of all the rows, each out of its fold, stops falling.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scalerfm._trees.bins import Bins
from scalerfm._trees.boosting import Examples
from scalerfm._trees.forest import Forest
from scalerfm._trees.library import import_lightgbm
from scalerfm_solvers._machine import Array, available_threads


@dataclass(frozen=True)
class RateTreeOptions:
    learning_rate: float = 0.16  # as LightGBM's Poisson objective counts it
    most_rounds: int = 600
    patience: int = 30  # rounds without a gain
    # The boosters' average has seen more rows than each, so it bears more rounds: by that ratio, to this power.
    overrun: float = 1.5
    check_every: int = 5  # rounds, since a deviance costs a third of one
    # A leaf is shrunk as if it also had this many events at its present rate.
    prior_events: float = 50.0
    # A tree's leaves, over the root of the table's events or of its rows if they are fewer. With
    # little data, a large tree spends most of its splits on noise.
    leaves: float = 0.2
    bins: int = 1_023  # large counts place a step more finely than the usual 255 can
    least_rows: int = 1  # this and the next are as in `TreeOptions`
    most_nodes: int | None = None


class Boosted(NamedTuple):
    forests: list[Forest]  # none, if no round lowered the deviance
    log_rate: Array  # of each row, out of its fold
    loss: float  # the least that it reached


def boost_rates(
    examples: Examples,
    folds: Array,
    power: float,
    options: RateTreeOptions,
    seed: int,
    starts: Sequence[Array],
) -> Boosted:
    """A forest for each fold, which has not seen that fold.

    Args:
        examples: y is a rate, and a row's weight is the events that it would have at a rate of 1.
        folds: (n,) from 0.
        power: Of the deviance. Poisson's is 1.
        options: Of the boosters.
        seed: Of their samples.
        starts: For each fold, the (n,) log rates to which its forest adds.
    """
    lightgbm = import_lightgbm()
    events = min(float(examples.weight @ examples.y), len(folds))
    parameters = _parameters(events, power, options, seed)
    most_rounds = options.most_rounds
    if options.most_nodes is not None:
        most_rounds = min(
            most_rounds, options.most_nodes // (2 * parameters["num_leaves"] * len(starts))
        )
    bins = Bins.of(examples.x, options.least_rows) if options.least_rows > 1 else None
    x = examples.x if bins is None else bins(examples.x)
    whole = lightgbm.Dataset(x, examples.y, weight=examples.weight, params=parameters)

    def booster_without(fold: int) -> Any:
        inside, outside = (
            whole.subset(np.flatnonzero(rows)).construct().set_init_score(starts[fold][rows])
            for rows in (folds != fold, folds == fold)
        )
        return lightgbm.Booster(parameters, inside).add_valid(outside, "fold")

    boosters = [booster_without(fold) for fold in range(len(starts))]
    out_of_fold = np.choose(folds, starts)

    def loss() -> float:
        return float(examples.weight @ rate_loss(examples.y, out_of_fold, power))

    overrun = (len(starts) / (len(starts) - 1)) ** options.overrun
    least, best_round = loss(), 0
    kept_round, kept = 0, out_of_fold.copy()
    for done in range(options.check_every, most_rounds + 1, options.check_every):
        for fold, booster in enumerate(boosters):
            for _ in range(options.check_every):
                booster.update()
            out_of_fold[folds == fold] = np.log(_held_out_rates(booster))
        if (latest := loss()) < least:
            least, best_round = latest, done
        if done <= overrun * best_round:
            kept_round, kept = done, out_of_fold.copy()
        elif done - best_round >= options.patience:
            break
    for booster in boosters:
        booster.best_iteration = kept_round
    forests = [Forest.of(each, options.least_rows) for each in boosters] if kept_round else []
    return Boosted(forests if bins is None else list(map(bins.restored, forests)), kept, least)


def _parameters(events: float, power: float, options: RateTreeOptions, seed: int) -> dict[str, Any]:
    """LightGBM doubles Poisson's curvature, which halves its steps."""
    objective: dict[str, Any] = {"objective": "poisson"}
    learning_rate = options.learning_rate
    if power > 1:
        objective = {"objective": "tweedie", "tweedie_variance_power": power}
        learning_rate /= 2
    return objective | {
        "learning_rate": learning_rate,
        "num_leaves": int(np.clip(options.leaves * events**0.5, 4, 96)),
        "lambda_l2": options.prior_events,
        "max_bin": options.bins,
        "max_delta_step": 3,  # one large amount among zeros asks for a huge Newton step
        "max_depth": 10,  # which bounds the steps of a prediction
        "metric": "none",
        "deterministic": True,  # with the next, whatever the number of threads
        "force_col_wise": True,
        "feature_pre_filter": False,
        "seed": seed % 2**31,
        "num_threads": available_threads(),
        "verbose": -1,
    }


def _held_out_rates(booster: Any) -> Array:
    """LightGBM keeps them up to date, and shows them only to a metric."""
    seen: list[Array] = []

    def keep(rates: Array, _: Any) -> tuple[str, float, bool]:
        seen.append(rates)
        return "unused", 0.0, False

    booster.eval_valid(keep)
    return seen[0]


def rate_loss(rate: Array, log_mean: Array, power: float) -> Array:
    """Half the deviance, less what does not depend on the mean."""
    if power == 1:
        return np.asarray(np.exp(log_mean) - rate * log_mean)
    falling = rate * np.exp((1 - power) * log_mean) / (power - 1)
    return np.asarray(np.exp((2 - power) * log_mean) / (2 - power) + falling)
