"""Fitting the posterior that the settings name."""

from typing import Any

from scalerfm._encoding import Training
from scalerfm._metric import Embedding, Refined, refine
from scalerfm._posteriors.base import Posterior
from scalerfm._posteriors.exact import ExactPosterior
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm._runtime import Settings
from scalerfm_solvers._learning import Hyperparameters, fit_likelihood
from scalerfm_solvers._shards import capped, sample

_LIKELIHOOD_ROWS = {"exact": 2_000, "nystrom": 1_500, "vecchia": 1_000}
_GRAM_ROWS_PER_CENTRE = 5


def fit_posterior(training: Training, embedding: Embedding, settings: Settings, fit_noise: Any) -> Posterior:
    if settings.posterior == "vecchia":
        global_model = settings.resume("global model", lambda: _global_model(training, embedding, settings))
        return VecchiaPosterior.fit(
            training, _refined(training, embedding, settings), global_model, settings, fit_noise
        )
    if settings.posterior == "nystrom":
        return NystromPosterior.fit(
            training.everything, embedding, _likelihood(training, embedding, settings), settings
        )
    if settings.refine and training.can_tune and settings.form != "fixed":
        embedding = _refined(training, embedding, settings).embedding
    return ExactPosterior.fit(training.everything, embedding, _likelihood(training, embedding, settings), settings)


def _refined(training: Training, embedding: Embedding, settings: Settings) -> Refined:
    return settings.resume("refinement", lambda: refine(training, embedding, settings))


def _likelihood(training: Training, embedding: Embedding, settings: Settings) -> Hyperparameters:
    probe = embedding(sample(training.everything, _LIKELIHOOD_ROWS[settings.posterior], settings.seed("likelihood")))
    with settings.progress.stage("Fitting the likelihood", 1):
        return settings.on_a_worker(lambda own: fit_likelihood(own.products, probe))


def _global_model(training: Training, embedding: Embedding, settings: Settings) -> NystromPosterior:
    hyperparameters = _likelihood(training, embedding, settings)
    rows = capped(training.shards, settings.max_global_rows, settings.seed("global"))

    def fit(own: Settings) -> NystromPosterior:
        return NystromPosterior.fit(rows, embedding, hyperparameters, own, _GRAM_ROWS_PER_CENTRE * own.n_centres)

    return fit(settings) if settings.max_global_rows is None else settings.on_a_worker(fit)
