"""Choosing a posterior, and fitting it."""

from scalerfm._embedding import Embedding
from scalerfm._posteriors.base import Posterior
from scalerfm._posteriors.exact import ExactPosterior
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm._refinement import refine
from scalerfm._settings import Settings
from scalerfm._training import Training
from scalerfm_solvers._likelihood import fit_likelihood
from scalerfm_solvers._shards import capped, sample

_LIKELIHOOD_ROWS = {"exact": 2_000, "nystrom": 1_500, "vecchia": 1_000}
_GRAM_ROWS_PER_CENTRE = 5


def fit_posterior(training: Training, embedding: Embedding, settings: Settings) -> Posterior:
    kind = settings.posterior
    if kind == "exact" and settings.refine and training.can_tune and settings.form != "fixed":
        embedding = refine(training, embedding, settings).embedding
    probe = sample(training.everything, _LIKELIHOOD_ROWS[kind], settings.seed("likelihood"))
    with settings.progress.stage("Fitting the likelihood", 1):
        fitted = fit_likelihood(settings.products, embedding(probe))
    if kind == "exact":
        return ExactPosterior.fit(training.everything, embedding, fitted, settings.kernel)
    if kind == "nystrom":
        return NystromPosterior.fit(training.everything, embedding, fitted, settings)
    rows = capped(training.shards, settings.max_global_rows, settings.seed("global"))
    fallback = NystromPosterior.fit(rows, embedding, fitted, settings, _GRAM_ROWS_PER_CENTRE * settings.n_centres)
    return VecchiaPosterior.fit(training, refine(training, embedding, settings), fallback, settings)
