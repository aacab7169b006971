"""The columns of each kind of output. `destination` knows files by them, so must learn of any change."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from scalerfm._explain import Explanation
from scalerfm._heads import ClassPrediction, Prediction, SetRule
from scalerfm._models import SeveralPredictions
from scalerfm._tables import Classes, listed
from scalerfm_solvers._machine import Array


def prediction_columns(
    keep: Sequence[str], quantiles: Array, outputs: Sequence[str] = ()
) -> list[str]:
    own = ["mean", "std", "lower", "upper", *(f"q{level}" for level in quantiles.tolist())]
    if outputs:
        own = [f"{name} of {output}" for output in outputs for name in own]
    return _distinct([*keep, *own, "extrapolating"], "`keep` or `quantiles`")


def prediction_table(
    kept: pa.Table,
    prediction: Prediction | SeveralPredictions,
    levels: Array,
    joint: bool,
    names: list[str],
) -> pa.Table:
    """One block's output. ``levels`` are those of the interval's ends, and then the quantiles'."""
    quantiles = prediction.quantiles(levels)
    if joint:
        quantiles[..., :2] = prediction.joint_intervals(levels[:2])
    values = np.concatenate([prediction.mean[..., None], prediction.std[..., None], quantiles], -1)
    columns = values.reshape(len(values), len(names) - kept.num_columns - 1).T.copy()
    return pa.table([*_copies(kept), *columns, prediction.extrapolating], names=names)


def draw_columns(keep: Sequence[str], count: int, outputs: Sequence[str] = ()) -> list[str]:
    own = [f"draw {number}" for number in range(count)]
    if outputs:
        own = [f"{name} of {output}" for output in outputs for name in own]
    return _distinct([*keep, *own], "`keep`")


def draw_table(kept: pa.Table, draws: Array, names: list[str]) -> pa.Table:
    columns = draws.reshape(len(draws), len(names) - kept.num_columns).T.copy()
    return pa.table([*_copies(kept), *columns], names=names)


def class_columns(keep: Sequence[str], classes: Classes, with_sets: bool) -> list[str]:
    kinds = ["probability of", "set has"] if with_sets else ["probability of"]
    own = [f"{kind} {label}" for kind in kinds for label in classes.labels]
    return _distinct([*keep, "prediction", *own, "extrapolating"], "`keep`")


def class_table(
    kept: pa.Table,
    prediction: ClassPrediction,
    classes: Classes,
    rule: SetRule | None,
    names: list[str],
) -> pa.Table:
    likeliest = pa.array(classes.values).take(prediction.log_probabilities.argmax(1))
    sets = [] if rule is None else list(rule(prediction).T.copy())
    columns = [likeliest, *prediction.mean.T.copy(), *sets, prediction.extrapolating]
    return pa.table([*_copies(kept), *columns], names=names)


def by_output(tables: Sequence[pa.Table], names: Sequence[str]) -> pa.Table:
    """Each output's table in turn, with a first column that names it."""
    pairs = zip(tables, names, strict=True)
    return pa.concat_tables(
        table.add_column(0, "output", pa.repeat(name, len(table))) for table, name in pairs
    )


def effects_table(explanation: Explanation) -> pa.Table:
    """A row sums to its prediction."""
    if (outputs := explanation.output_names) is not None:
        return by_output([effects_table(explanation.output(name)) for name in outputs], outputs)
    names = [f"effect of {name}" for name in explanation.feature_names]
    effects = np.ascontiguousarray(explanation.values.T)
    return pa.table([explanation.base_values, *effects], names=["base value", *names])


def named_slopes(slopes: pa.Table) -> pa.Table:
    """Under the inputs' own names, a file of slopes could not be told from the data."""
    return slopes.rename_columns(
        [
            f"slope in {field.name}" if pa.types.is_floating(field.type) else field.name
            for field in slopes.schema
        ]
    )


def _distinct(names: list[str], culprits: str) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"The output would have two columns called {listed(repeated)}. Change {culprits}."
        )
    return names


def _copies(kept: pa.Table) -> list[pa.ChunkedArray]:
    """A slice would pickle the whole column that it came from."""
    return [column.take(np.arange(len(column))) for column in kept.columns]
