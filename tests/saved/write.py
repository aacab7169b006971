"""Write the small models that guard the current format: as saved folders, and as pickles.

Run it once for each new format, with `PYTHONPATH=tests python tests/saved/write.py`. It never rewrites a folder.
"""

import json
import pickle
import tempfile
from pathlib import Path
from unittest.mock import patch

from scalerfm import RFMGPRegressor, RFMRegressor
from synthetic import trips

SMALL = {"n_centres": 20, "random_state": 0}


@patch("scalerfm._trees.boosting._MOST_ROUNDS", 20)  # which keeps the files small
def fitted_models():
    """Between them, they hold every kind of record."""
    train = trips(300, seed=0)
    exact = RFMGPRegressor(**SMALL, posterior="exact", calibration="sharp-gp")
    iterative = RFMGPRegressor(**SMALL, posterior="exact", solver="cg", calibration_fraction=0.3)
    nystrom = RFMGPRegressor(
        **SMALL, posterior="nystrom", calibration="scaled", target_transform="log1p"
    )
    vecchia = RFMGPRegressor(**SMALL, posterior="vecchia", calibration_fraction=0.2)
    vecchia.fit(train, "minutes").update(trips(20, seed=3))
    blend = RFMGPRegressor(**SMALL, trees=True, effort="fast")
    return {
        "exact": exact.fit(train[:150], "minutes"),
        "iterative": iterative.fit(train[:150], "minutes"),
        "nystrom": nystrom.fit(train, "minutes"),
        "vecchia": vecchia.calibrate(trips(400, seed=1), by="vehicle"),
        "blend": blend.fit(train[:150], "minutes"),
        "forecast": forecaster(),
        "point": RFMRegressor(**SMALL, solver="nystrom").fit(train, "minutes"),
    }


def forecaster():
    """With a trend, trees in the mean and in the quantiles, and rows that it has observed."""
    table = trips(500, seed=0).sort_values("start")
    table["minutes"] += (table.start - table.start.mean()).dt.days / 4
    model = RFMGPRegressor(**SMALL, posterior="vecchia", trees=True, order_by="start")
    with patch("scalerfm._fit.spread._LEAST_ROWS_FOR_TAILS", 0):
        return model.fit(table[:-50], "minutes").observe(table[-50:])


def with_predictions(models):
    table = trips(15, seed=2)
    table.loc[0, ["km", "zone"]] = 30.0, "unseen"
    for name, model in models.items():
        table[f"{name} mean"] = model.predict(table)
        if name != "point":
            table[f"{name} std"] = model.predict(table, return_std=True)[1]
            table[[f"{name} lower", f"{name} upper"]] = model.predict_interval(table, 0.8)
    return table


def results(models, table):
    """All else that the estimators return and that a user may have pickled."""
    model = models["exact"]
    gp = model.to_gpytorch()
    return {
        "unfitted": RFMGPRegressor(kernel="rbf"),
        "report": model.evaluate(table, by="vehicle", coverage=0.8),
        "plan": model.plan(trips(300, seed=0), "minutes"),
        "solves": model.solves_,
        "gp": gp,
        "gp inputs": gp.inputs(table),
    }


def current_format(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        return json.loads(Path(folder, "model.json").read_text())["scalerfm_format"]


def main():
    models = fitted_models()
    expected = with_predictions(models)
    folder = Path(__file__).parent / f"format-{current_format(models['point'])}"
    if not folder.exists():
        folder.mkdir()
        expected.to_parquet(folder / "expected.parquet")
        for name, model in models.items():
            model.save(folder / name)

    pickles = folder.with_name(f"{folder.name}-pickles")
    pickles.mkdir()
    expected.to_parquet(pickles / "expected.parquet")
    for name, value in (models | {"results": results(models, expected)}).items():
        (pickles / f"{name}.pickle").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main()
