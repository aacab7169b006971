"""Short tables of given values, and the cheapest model that shows how they were read."""

import numpy as np
import pandas as pd

from scalerfm import RFMRegressor

N = 120
DAYS = pd.date_range("2024-01-01", periods=60)


def fitted(data, y="y", **parameters):
    """Its coordinates are all that a model sees of a table, so the cheapest fit serves."""
    roles = {
        name: parameters.pop(name) for name in ("sample_weight", "groups") if name in parameters
    }
    cheap = {"n_rounds": 1, "feature_matrix": "identity", "lengthscale": 2.0, "ridge": 0.1}
    return RFMRegressor(**cheap, random_state=0, **parameters).fit(data, y, **roles)


def frame(**columns):
    """Each column's values are repeated to fill the rows."""
    repeated = {
        name: pd.Series(values).iloc[np.arange(N) % len(values)] for name, values in columns.items()
    }
    table = pd.DataFrame({name: values.reset_index(drop=True) for name, values in repeated.items()})
    return table.assign(y=np.sin(np.arange(N)))
