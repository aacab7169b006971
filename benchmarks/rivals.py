"""The peers, on scalerfm's own internal splits: they stop early on its tuning rows, and calibrate on its
calibration rows. Where it cross-fits, or refits on the latest rows, so do they.

A fit returns a function from rows to columns (mean, sd), or for CQR (mean, lower, upper), and its tree counts. A peer
without uncertainty gets intervals of one width.
"""

import time

import numpy as np
import pandas as pd
import torch

from datasets import LARGE_ROWS
from scalerfm._conformal import Scores
from scalerfm._encoding.columns import ONE_HOT_LEVELS
from scalerfm._heads.regression.prediction import gaussian_nll
from scalerfm._reports.scoring import CRPS_LEVELS, interval_score, pinball
from scalerfm._setup import Plan

# CatBoost's default combinations of categories double its time on a large table.
QUICK_CATEGORIES = {"one_hot_max_size": 16, "max_ctr_complexity": 2}
TAILS = (0.025, 0.975)
TRIALS = 30  # of each of Optuna's searches


def frames(train, test, codes):
    """Native categories, and timestamps as a trend with hour, weekday and day of the year."""
    frame = pd.concat([train.to_pandas(), test.to_pandas()], ignore_index=True).drop(
        columns="target"
    )
    for name, column in list(frame.items()):
        if pd.api.types.is_datetime64_any_dtype(column):
            frame[f"{name}_hour"] = column.dt.hour + column.dt.minute / 60
            frame[f"{name}_weekday"], frame[f"{name}_day"] = (
                column.dt.day_of_week,
                column.dt.day_of_year,
            )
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
    shared = {
        "learning_rate": 0.1 if large else 0.05,
        "num_leaves": 127 if large else 31,
        "seed": seed,
        "verbose": -1,
    }
    objectives = [
        {"objective": "l2"},
        *({"objective": "quantile", "alpha": level} for level in TAILS),
    ]
    data = lightgbm.Dataset(x, y)
    stop = tuning and {
        "valid_sets": [lightgbm.Dataset(*tuning, reference=data)],
        "callbacks": [lightgbm.early_stopping(50, verbose=False)],
    }
    models = [
        lightgbm.train(shared | objective, data, count, **stop or {})
        for objective, count in zip(
            objectives, trees or [1_000 if large else 2_000] * 3, strict=True
        )
    ]
    return lambda rows: np.stack([model.predict(rows) for model in models], 1), [
        model.num_trees() for model in models
    ]


def tuned_lightgbm(x, y, tuning, seed):
    """One search for the mean's model, and one for the pair of quantile models, by their losses on the tuning rows."""
    import lightgbm
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    data = lightgbm.Dataset(x, y, params={"feature_pre_filter": False})
    held = lightgbm.Dataset(*tuning, reference=data)

    def train(parameters):
        stop = lightgbm.early_stopping(50, verbose=False)
        fixed = {"bagging_freq": 1, "seed": seed, "verbose": -1}
        return lightgbm.train(parameters | fixed, data, 2_000, [held], callbacks=[stop])

    def search(objectives):
        def loss(trial):
            parameters = {
                "learning_rate": trial.suggest_float("learning_rate", 0.02, 0.2, log=True),
                "num_leaves": trial.suggest_int("num_leaves", 4, 256, log=True),
                "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 2, 300, log=True),
                "feature_fraction": trial.suggest_float("feature_fraction", 0.4, 1),
                "bagging_fraction": trial.suggest_float("bagging_fraction", 0.5, 1),
                "lambda_l2": trial.suggest_float("lambda_l2", 1e-3, 100, log=True),
            }
            models = [train(parameters | objective) for objective in objectives]
            return sum(sum(model.best_score["valid_0"].values()) for model in models)

        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        study.optimize(loss, TRIALS)
        return [train(study.best_params | objective) for objective in objectives]

    models = search([{"objective": "l2"}])
    models += search([{"objective": "quantile", "alpha": level} for level in TAILS])
    return lambda rows: np.stack([model.predict(rows) for model in models], 1), None


def realmlp(x, y, tuning, seed):
    """Its tuned defaults, with one network for the mean and one for both quantiles. It takes no nulls."""
    from pytabkit import RealMLP_TD_Regressor

    medians = x.select_dtypes("number").median().fillna(0)
    pinball_loss = f"multi_pinball({TAILS[0]},{TAILS[1]})"
    shared = {"device": "cpu", "n_threads": torch.get_num_threads(), "random_state": seed}
    networks = [
        RealMLP_TD_Regressor(**shared),
        RealMLP_TD_Regressor(
            train_metric_name=pinball_loss, val_metric_name=pinball_loss, **shared
        ),
    ]
    for network in networks:
        network.fit(x.fillna(medians), y, tuning[0].fillna(medians), tuning[1])

    def predict(rows):
        return np.column_stack([network.predict(rows.fillna(medians)) for network in networks])

    return predict, None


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
            lengths, scales = (
                gpytorch.constraints.Interval(0.2, 1_000),
                gpytorch.constraints.Interval(0.01, 50),
            )
            laplace = gpytorch.kernels.MaternKernel(
                0.5, ard_num_dims=inputs.shape[1], lengthscale_constraint=lengths
            )
            self.kernel = gpytorch.kernels.ScaleKernel(laplace, outputscale_constraint=scales)
            self.kernel.base_kernel.lengthscale, self.kernel.outputscale, self.likelihood.noise = (
                5.0,
                1.0,
                0.05,
            )

        def forward(self, rows):
            return gpytorch.distributions.MultivariateNormal(self.mean(rows), self.kernel(rows))

    model = Model().double()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.LBFGS(
        model.parameters(), max_iter=20, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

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


def svgp(x, y, tuning, seed):
    """Matérn 3/2 with ARD and 512 learned inducing points. One epoch of Adam, in batches of 1,024."""
    import gpytorch

    dense, centre, spread = _densifier(x, ONE_HOT_LEVELS), y.mean(), y.std()
    inputs, targets = torch.tensor(dense(x)).float(), torch.tensor((y - centre) / spread).float()
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            law = gpytorch.variational.CholeskyVariationalDistribution(512)
            super().__init__(
                gpytorch.variational.VariationalStrategy(self, inputs[order[:512]], law)
            )
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(
                gpytorch.kernels.MaternKernel(1.5, ard_num_dims=inputs.shape[1])
            )
            self.kernel.base_kernel.lengthscale = inputs.shape[1] ** 0.5

        def forward(self, rows):
            return gpytorch.distributions.MultivariateNormal(self.mean(rows), self.kernel(rows))

    model, likelihood = Model(), gpytorch.likelihoods.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
    optimiser = torch.optim.Adam(bound.parameters(), 0.02)
    for batch in order.split(1_024):
        optimiser.zero_grad()
        (-bound(model(inputs[batch]), targets[batch])).backward()
        optimiser.step()
    model.eval()

    @torch.no_grad()
    def predict(rows):
        laws = (
            likelihood(model(block)) for block in torch.tensor(dense(rows)).float().split(2_048)
        )
        return torch.cat(
            [torch.stack([centre + spread * law.mean, spread * law.stddev], 1) for law in laws]
        ).numpy()

    return predict, None


def xrfm(x, y, tuning, seed):
    """Its defaults."""
    from xrfm import xRFM

    dense, centre, spread = _densifier(x, ONE_HOT_LEVELS), y.mean(), y.std()

    def tensors(rows, targets):
        return torch.tensor(dense(rows)).float(), torch.tensor((targets - centre) / spread).float()[
            :, None
        ]

    model = xRFM(device=torch.device("cpu"), random_state=seed, verbose=False)
    model.fit(*tensors(x, y), *tensors(*tuning))
    return lambda rows: np.c_[
        centre + spread * model.predict(dense(rows).astype("f4")), np.ones(len(rows))
    ], None


def gpboost(x, y, tuning, seed):
    """A Vecchia GP with an ARD exponential kernel and 20 neighbours. It trains on the tuning rows too."""
    import gpboost

    x, y = pd.concat([x, tuning[0]]), np.concatenate([y, tuning[1]])
    dense, centre = _densifier(x, ONE_HOT_LEVELS), y.mean()
    model = gpboost.GPModel(
        gp_coords=dense(x),
        cov_function="matern_ard",
        cov_fct_shape=0.5,
        gp_approx="vecchia",
        num_neighbors=20,
        seed=seed,
    )
    model.fit(y - centre)

    def predict(rows):
        law = model.predict(gp_coords_pred=dense(rows), predict_var=True)
        return np.c_[centre + law["mu"], np.sqrt(law["var"])]

    return predict, None


RIVALS = {
    "CatBoost": catboost,
    "LightGBM": lightgbm,
    "tuned LightGBM": tuned_lightgbm,
    "RealMLP": realmlp,
    "NGBoost": ngboost,
    "GPyTorch": gpytorch_ard,
    "Linear": linear,
    "SVGP": svgp,
    "xRFM": xrfm,
    "GPBoost": gpboost,
}


def run(method, estimator, train, test, codes):
    """The rival's scores on the test rows, and the seconds that it took to fit and to calibrate."""
    with estimator._training(train, y="target") as (table, options, *_):
        plan = Plan.of(table, options)
    fit = RIVALS[method]
    start = time.perf_counter()
    x, x_test = frames(train, test, codes)
    y = train["target"].to_numpy()

    def fit_on(split):
        tunes, calibrates = (
            np.concatenate(list(table.batches.map(part)))
            for part in (split.tunes, split.calibrates)
        )
        trains = ~tunes & ~calibrates
        return *fit(x[trains], y[trains], (x[tunes], y[tunes]), estimator.random_state), calibrates

    fitted = fit_on(plan.split)
    folds = [fit_on(fold) for fold in plan.folds] or [fitted]
    predict, trees, _ = fitted
    if estimator.order_by:
        predict, _ = fit(x, y, None, estimator.random_state, trees)
    held = np.concatenate([fold_predict(x[rows]) for fold_predict, _, rows in folds])
    y_held, seconds = np.concatenate([y[rows] for _, _, rows in folds]), time.perf_counter() - start
    return _scores(held, y_held, predict(x_test), test["target"].to_numpy()) | {"seconds": seconds}


def _scores(held, y_held, columns, y):
    mean, tails = columns[:, 0], np.array(TAILS)
    scores = {"rmse": float(np.sqrt(np.mean((y - mean) ** 2)))}
    if columns.shape[1] == 3:  # CQR, each tail by itself
        lower, upper = (
            columns[:, j] + conformal(y_held - held[:, j], tails)[j - 1] for j in (1, 2)
        )
    else:
        z, sd = (y_held - held[:, 0]) / held[:, 1], columns[:, 1]
        lower, upper = mean + sd * conformal(z, tails)[:, None]
        scores["nll"] = float(gaussian_nll(y, mean, sd * np.sqrt(np.mean(z**2))).mean())
        quantiles = mean[:, None] + sd[:, None] * conformal(z, CRPS_LEVELS)
        scores["crps"] = float(2 * pinball(y, quantiles, CRPS_LEVELS).mean())
    return scores | {
        "coverage": float(np.mean((lower <= y) & (y <= upper))),
        "width": float(np.mean(upper - lower)),
        "interval_score": float(interval_score(y, lower, upper, 0.95).mean()),
    }


def conformal(scores, levels):
    return Scores(len(scores), np.arange(1, len(scores) + 1), np.sort(scores), 1.0).at(levels)


def _densifier(x, most_levels=None):
    """One-hot codes of the commonest levels, medians for nulls, and standard scores."""
    levels = {
        name: x[name].value_counts().index[:most_levels].tolist()
        for name in x.select_dtypes("category")
    }

    def one_hot(rows):
        return pd.get_dummies(
            rows.assign(**{k: rows[k].cat.set_categories(v) for k, v in levels.items()}),
            dtype=float,
        )

    numbers = one_hot(x)
    median, mean, spread = numbers.median(), numbers.mean(), numbers.std().replace(0, 1)
    return lambda rows: np.nan_to_num(((one_hot(rows).fillna(median) - mean) / spread).to_numpy())
