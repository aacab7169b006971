"""Save the small models that guard the current format. Run once for each new format; never rewrite old ones.

PYTHONPATH=tests python tests/saved/write.py
"""

from pathlib import Path

from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._documents import FORMAT
from tables import trips

folder = Path(__file__).parent / f"format-{FORMAT}"
folder.mkdir()
train, held, expected = trips(600, seed=0), trips(400, seed=1), trips(15, seed=2)
expected.loc[0, ["km", "zone"]] = 30.0, "unseen"
small = {"n_centres": 20, "random_state": 0}
models = {
    "exact": RFMGPRegressor(**small, posterior="exact", calibration="sharp-gp").fit(train[:150], "minutes"),
    "iterative": RFMGPRegressor(**small, posterior="exact", solver="cg", calibration_fraction=0.3).fit(
        train[:200], "minutes"
    ),
    "nystrom": RFMGPRegressor(**small, posterior="nystrom", calibration="scaled", target_transform="log1p").fit(
        train, "minutes"
    ),
    "vecchia": RFMGPRegressor(**small, posterior="vecchia")
    .fit(train, "minutes")
    .update(trips(40, seed=3))
    .calibrate(held, by="vehicle"),
    "point": RFMRegressor(**small, solver="nystrom").fit(train, "minutes"),
}
for name, model in models.items():
    model.save(folder / name)
    expected[f"{name} mean"] = model.predict(expected)
    if name != "point":
        expected[f"{name} std"] = model.predict(expected, return_std=True)[1]
        expected[[f"{name} lower", f"{name} upper"]] = model.predict_interval(expected, 0.8)
expected.to_parquet(folder / "expected.parquet")
