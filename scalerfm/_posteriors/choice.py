"""Fitting the posterior that the options name."""

from functools import partial

from scalerfm._encoding import Training
from scalerfm._metric import Embedding, Refined, refine
from scalerfm._posteriors.base import Posterior
from scalerfm._posteriors.exact import ExactPosterior
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.vecchia import FitNoise, VecchiaPosterior
from scalerfm._runtime import Context
from scalerfm_solvers._learning import Hyperparameters, fit_likelihood
from scalerfm_solvers._shards import capped, sample

# Arbitrary. Each step costs their cube, so a posterior that leans less on the result gets fewer.
_LIKELIHOOD_ROWS = {"exact": 2_000, "nystrom": 1_500, "vecchia": 1_000}
_GRAM_ROWS_PER_CENTRE = 5  # arbitrary: the global model's variance serves only beyond the data


def fit_posterior(
    training: Training,
    embedding: Embedding,
    options: PosteriorOptions,
    context: Context,
    fit_noise: FitNoise | None,
) -> Posterior:
    """``fit_noise`` gives a global model its own varying noise, where the posterior has one."""
    if options.name == "vecchia":
        fit_global_model = partial(_global_model, training, embedding, options, context)
        global_model = context.resume("global model", fit_global_model)
        refined = _refined(training, embedding, options, context)
        return VecchiaPosterior.fit(training, refined, global_model, options, context, fit_noise)

    if options.name == "exact" and options.refinement.form != "fixed" and training.can_tune:
        embedding = _refined(training, embedding, options, context).embedding
    hyperparameters = _by_likelihood(training, embedding, options, context)
    fit = ExactPosterior.fit if options.name == "exact" else NystromPosterior.fit
    return fit(training.everything, embedding, hyperparameters, options, context)


def _refined(
    training: Training, embedding: Embedding, options: PosteriorOptions, context: Context
) -> Refined:
    return context.resume(
        "refinement", partial(refine, training, embedding, options.refinement, context)
    )


def _by_likelihood(
    training: Training, embedding: Embedding, options: PosteriorOptions, context: Context
) -> Hyperparameters:
    rows = sample(training.everything, _LIKELIHOOD_ROWS[options.name], context.seed("likelihood"))
    probe = embedding(rows)
    with context.progress.stage("Fitting the likelihood", 1):
        return context.on_a_worker(lambda own: fit_likelihood(own.products, probe))


def _global_model(
    training: Training, embedding: Embedding, options: PosteriorOptions, context: Context
) -> NystromPosterior:
    hyperparameters = _by_likelihood(training, embedding, options, context)
    rows = capped(training.shards, options.max_global_rows, context.seed("global"))
    gram_rows = _GRAM_ROWS_PER_CENTRE * options.solver.n_centres
    fit = partial(
        NystromPosterior.fit, rows, embedding, hyperparameters, options, gram_rows=gram_rows
    )
    return fit(context) if options.max_global_rows is None else context.on_a_worker(fit)
