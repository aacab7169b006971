"""The peers, on scalerfm's own internal splits: they stop early on its tuning rows, and calibrate on its
calibration rows. Where it cross-fits, or refits on the latest rows, so do they.

A fit returns a function from rows to columns (mean, sd), or for CQR (mean, lower, upper), and its tree counts.
"""

import numpy as np
import pandas as pd
import torch

from datasets import LARGE_ROWS
from scalerfm._job import Job
from scalerfm._plan import Plan
from scalerfm._workspace import Workspace

# CatBoost's default combinations of categories double its time on a large table.
QUICK_CATEGORIES = {"one_hot_max_size": 16, "max_ctr_complexity": 2}


def frames(train, test, codes):
    """Native categories, and timestamps as a trend with hour, weekday and day of the year."""
    frame = pd.concat([train.to_pandas(), test.to_pandas()], ignore_index=True).drop(columns="target")
    for name, column in list(frame.items()):
        if pd.api.types.is_datetime64_any_dtype(column):
            frame[f"{name}_hour"] = column.dt.hour + column.dt.minute / 60
            frame[f"{name}_weekday"], frame[f"{name}_day"] = column.dt.day_of_week, column.dt.day_of_year
            frame[name] = (column - column.min()).dt.total_seconds()
        elif name in codes or not pd.api.types.is_numeric_dtype(column):
            frame[name] = pd.Categorical(pd.factorize(column, use_na_sentinel=False)[0])
    return frame[: len(train)], frame[len(train) :]


def catboost(x, y, tuning, seed, trees=None):
    from catboost import CatBoostRegressor

    large = len(x) > LARGE_ROWS
    model = CatBoostRegressor(
        loss_function="RMSEWithUncertainty",
        iterations=trees or (500 if large else 2_000),
        learning_rate=0.25 if large else 0.05,
        cat_features=list(x.select_dtypes("category")),
        random_seed=seed,
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
        **(QUICK_CATEGORIES if large else {}),
    )
    model.fit(x, y, eval_set=tuning, early_stopping_rounds=tuning and 50)
    return lambda rows: model.predict(rows) ** [1, 0.5], model.tree_count_


def lightgbm(x, y, tuning, seed, trees=None):
    import lightgbm

    large = len(x) > LARGE_ROWS
    shared = {"learning_rate": 0.1 if large else 0.05, "num_leaves": 127 if large else 31, "seed": seed, "verbose": -1}
    objectives = [{"objective": "l2"}, *({"objective": "quantile", "alpha": level} for level in (0.025, 0.975))]
    data = lightgbm.Dataset(x, y)
    stop = tuning and {
        "valid_sets": [lightgbm.Dataset(*tuning, reference=data)],
        "callbacks": [lightgbm.early_stopping(50, verbose=False)],
    }
    models = [
        lightgbm.train(shared | objective, data, count, **stop or {})
        for objective, count in zip(objectives, trees or [1_000 if large else 2_000] * 3, strict=True)
    ]
    return lambda rows: np.stack([model.predict(rows) for model in models], 1), [model.num_trees() for model in models]


def linear(x, y, tuning, seed):
    """Ridge regression, with intervals of one width."""
    from sklearn.linear_model import Ridge

    dense = _densifier(x, most_levels=100)
    model = Ridge().fit(dense(x), y)
    return lambda rows: np.c_[model.predict(dense(rows)), np.ones(len(rows))], None


def ngboost(x, y, tuning, seed):
    from ngboost import NGBRegressor

    dense = _densifier(x)
    model = NGBRegressor(n_estimators=1_000, learning_rate=0.04, random_state=seed, verbose=False)
    model.fit(dense(x), y, dense(tuning[0]), tuning[1], early_stopping_rounds=20)

    def predict(rows):
        law = model.pred_dist(dense(rows), max_iter=model.best_val_loss_itr + 1)
        return np.stack([law.params["loc"], law.params["scale"]], 1)

    return predict, None


def gpytorch_ard(x, y, tuning, seed):
    """An exact GP with an ARD Laplace kernel. It needs no early stopping, so it trains on the tuning rows too."""
    import gpytorch

    x, y = pd.concat([x, tuning[0]]), np.concatenate([y, tuning[1]])
    dense, centre, spread = _densifier(x), y.mean(), y.std()
    inputs, targets = torch.tensor(dense(x)), torch.tensor((y - centre) / spread)

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            # The bounds keep a line search from trying a singular matrix.
            lengths, scales = (gpytorch.constraints.Interval(0.2, 1_000), gpytorch.constraints.Interval(0.01, 50))
            laplace = gpytorch.kernels.MaternKernel(0.5, ard_num_dims=inputs.shape[1], lengthscale_constraint=lengths)
            self.kernel = gpytorch.kernels.ScaleKernel(laplace, outputscale_constraint=scales)
            self.kernel.base_kernel.lengthscale, self.kernel.outputscale, self.likelihood.noise = (5.0, 1.0, 0.05)

        def forward(self, rows):
            return gpytorch.distributions.MultivariateNormal(self.mean(rows), self.kernel(rows))

    model = Model().double()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=20, tolerance_change=1e-4, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = -likelihood(model(inputs), targets)
        value.backward()
        return value

    def predict(rows):
        with torch.no_grad(), gpytorch.settings.max_cholesky_size(len(x)):
            law = model.likelihood(model(torch.tensor(dense(rows))))
            return np.stack([centre + spread * law.mean.numpy(), spread * law.stddev.numpy()], 1)

    with gpytorch.settings.max_cholesky_size(len(x)):
        optimiser.step(loss)
    model.eval()
    return predict, None


RIVALS = {"CatBoost": catboost, "LightGBM": lightgbm, "NGBoost": ngboost, "GPyTorch": gpytorch_ard, "Linear": linear}


def run(fit, estimator, train, test, codes):
    """The rival's columns on the calibration rows, those rows' targets, and its columns on the test rows."""
    job = Job.open(train, "target", None, None, estimator._settings(), Workspace())
    plan, (x, x_test), y = Plan.of(job), frames(train, test, codes), train["target"].to_numpy()

    def fit_on(split):
        tunes, calibrates = (np.concatenate(list(job.batches.map(part))) for part in (split.tunes, split.calibrates))
        trains = ~tunes & ~calibrates
        return *fit(x[trains], y[trains], (x[tunes], y[tunes]), estimator.random_state), calibrates

    fitted = fit_on(plan.split)
    folds = [fit_on(fold) for fold in plan.folds] or [fitted]
    predict, trees, _ = fitted
    if estimator.order_by:
        predict, _ = fit(x, y, None, estimator.random_state, trees)
    held = np.concatenate([fold_predict(x[rows]) for fold_predict, _, rows in folds])
    return held, np.concatenate([y[rows] for _, _, rows in folds]), predict(x_test)


def _densifier(x, most_levels=None):
    """One-hot codes of the commonest levels, medians for nulls, and standard scores."""
    levels = {name: x[name].value_counts().index[:most_levels].tolist() for name in x.select_dtypes("category")}

    def one_hot(rows):
        return pd.get_dummies(rows.assign(**{k: rows[k].cat.set_categories(v) for k, v in levels.items()}), dtype=float)

    numbers = one_hot(x)
    median, mean, spread = numbers.median(), numbers.mean(), numbers.std().replace(0, 1)
    return lambda rows: np.nan_to_num(((one_hot(rows).fillna(median) - mean) / spread).to_numpy())
