"""Write the small models that guard the current format: as saved folders, and as pickles.

Run it once for each new format, with `PYTHONPATH=tests python tests/saved/write.py`. It never rewrites a folder.
"""

import json
import pickle
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.base import clone

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from scalerfm._setup import FitOptions, SharingOptions
from scalerfm._trees import TreeOptions
from synthetic import (
    ENGINE_OUTPUTS,
    assays,
    birds,
    claims,
    engines,
    policies,
    reviews,
    shops,
    trips,
)

SMALL = {"n_centres": 20, "random_state": 0}


@patch.dict(TreeOptions.__init__.__kwdefaults__, most_rounds=20)  # which keeps the files small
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
        "blend": blend.fit(train[:150], "minutes").update(trips(30, seed=3).assign(vehicle="tram")),
        "forecast": forecaster(),
        "point": RFMRegressor(**SMALL, solver="nystrom").fit(train, "minutes"),
    }


def forecaster():
    """With a trend, trees in the mean and in the quantiles, and rows that it has observed."""
    table = trips(500, seed=0).sort_values("start")
    table["minutes"] += (table.start - table.start.mean()).dt.days / 4
    model = RFMGPRegressor(**SMALL, posterior="vecchia", trees=True, order_by="start")
    with patch("scalerfm._heads.regression.spread._LEAST_ROWS_FOR_TAILS", 0):
        return model.fit(table[:-50], "minutes").observe(table[-50:])


# The tables of the models that `other_targets` fits, from their rows and a seed.
TABLES = {
    "classes": lambda *size: birds(*size)[0],
    "outputs": lambda *size: engines(*size)[0],
    "one of the outputs": lambda *size: engines(*size)[0],
    "several points": lambda *size: engines(*size)[0],
    "embedding": lambda *size: reviews(*size, size=20),
    "known noise": lambda *size: assays(*size)[0],
    "counts": lambda *size: policies(*size, rate=3)[0],
    "masses": lambda *size: claims(*size, base=0.5)[0],
    "entities": lambda n, seed: shops(n // 5, np.random.default_rng(seed), rows=5)[0],
    "without rows": trips,
    "classes without rows": lambda *size: birds(*size)[0],
}


@patch.dict(TreeOptions.__init__.__kwdefaults__, most_rounds=10)
def other_targets():
    train = {name: table(300, 1) for name, table in TABLES.items()}
    options = SMALL | {"effort": "fast", "calibration_fraction": 0.2}
    classifier = RFMGPClassifier(**options, trees=True, class_weight={"tern": 2})
    local = RFMGPRegressor(**options, posterior="vecchia")
    logged = RFMGPRegressor(**SMALL, effort="fast", target_transform="log1p")
    rowless = options | {"trees": True, "keep_rows": False}
    always = SharingOptions(own_error=0)
    with patch("scalerfm._estimators.parameters.FitOptions", partial(FitOptions, sharing=always)):
        outputs = clone(local).fit(train["outputs"], ENGINE_OUTPUTS)
    return {
        "classes": classifier.fit(train["classes"], "bird").update(birds(20, seed=3)[0]),
        "outputs": outputs,
        "one of the outputs": outputs.output("heat"),
        "several points": RFMRegressor(**SMALL, solver="nystrom").fit(
            train["outputs"], ENGINE_OUTPUTS
        ),
        "embedding": clone(local).fit(train["embedding"], "stars"),
        "known noise": clone(local).fit(train["known noise"], "y", noise_variance="variance"),
        "counts": RFMGPRegressor(**options, likelihood="poisson")
        .fit(train["counts"], "claims", exposure="years")
        .update(policies(20, seed=3, rate=3)[0]),
        "masses": logged.fit(train["masses"], "cost"),
        "entities": clone(local).fit(TABLES["entities"](1_000, 1), "y"),
        "without rows": RFMGPRegressor(**rowless).fit(train["without rows"], "minutes"),
        "classes without rows": RFMGPClassifier(**rowless).fit(train["classes"], "bird"),
    }


def answers(model, table):
    """All that the model says of the rows, in columns that start with "expected"."""
    if isinstance(model, RFMRegressor):
        return pd.DataFrame(model.predict(table)).add_prefix("expected ")
    joint = {"joint": True} if hasattr(model, "output_names_") else {}
    return model.predict_table(table, 0.8, **joint).to_pandas().add_prefix("expected ")


def write_other_targets(folder, pickles):
    for name, model in other_targets().items():
        table = TABLES[name](15, 2)
        table.join(answers(model, table)).to_parquet(folder / f"{name}.parquet")
        model.save(folder / name)
        (pickles / f"{name}.pickle").write_bytes(pickle.dumps(model))
        if name in ("classes", "outputs"):
            (pickles / f"report on {name}.pickle").write_bytes(pickle.dumps(model.evaluate(table)))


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
    write_other_targets(folder, pickles)


if __name__ == "__main__":
    main()
