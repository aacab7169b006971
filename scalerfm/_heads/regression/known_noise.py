"""How much noise the stated variances leave unexplained."""

from dataclasses import replace
from functools import partial

from scalerfm._encoding import LEAST_UNEXPLAINED
from scalerfm._heads.base import Output
from scalerfm._runtime import Context
from scalerfm_solvers._learning import fit_known_noise, fit_likelihood
from scalerfm_solvers._shards import sample

_LIKELIHOOD_ROWS = 1_000  # arbitrary


def with_unexplained_noise(output: Output, context: Context) -> Output:
    """By the marginal likelihood of a sample. Every row's weight then follows from it."""
    setup, encoder, training, metric = output
    if (first := encoder.known_noise) is None:
        return output
    variance = setup.one_target.spread**2

    def unexplained() -> float:
        rows = sample(training.everything, _LIKELIHOOD_ROWS, context.seed("likelihood"))
        rows = metric.embedding(rows)
        stated = first.stated(rows) / variance

        def fit(own: Context) -> float:
            free = fit_likelihood(own.products, rows)
            return fit_known_noise(own.products, rows, stated, (LEAST_UNEXPLAINED, 1.0), free)[1]

        return variance * context.on_a_worker(fit)

    with context.progress.stage("Fitting the noise", 1):
        known = replace(first, unexplained=context.resume("unexplained noise", unexplained))
    training = replace(
        training.map(partial(known.reweighed, before=first)), noise_unit=known.unit / variance
    )
    return output._replace(encoder=replace(encoder, known_noise=known), training=training)
