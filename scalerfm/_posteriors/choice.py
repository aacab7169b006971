"""Fitting the posterior that the options name."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from scalerfm._encoding import Training
from scalerfm._metric import (
    EFFORTS,
    Embedding,
    Prior,
    Refined,
    fit_indicators,
    fit_prior,
    or_by_column,
    refine,
    with_known_noise,
)
from scalerfm._posteriors.base import Posterior
from scalerfm._posteriors.centroids.classes import CentroidClasses
from scalerfm._posteriors.centroids.numbers import CentroidPosterior
from scalerfm._posteriors.classes import ClassPosterior
from scalerfm._posteriors.exact import ExactPosterior, exact_solver
from scalerfm._posteriors.mean import GlobalFit
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.queries import over_shared_queries
from scalerfm._posteriors.shared import SharedGP
from scalerfm._posteriors.tree_blend import TreeBlend
from scalerfm._posteriors.tuning import tuned
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm._runtime import Context
from scalerfm._trees import TreesIfPromising, training_trees
from scalerfm_solvers._machine import Meanwhile, available_threads
from scalerfm_solvers._shards import sample

# Arbitrary. Each step costs their cube, so a posterior that leans less on the result gets fewer.
_LIKELIHOOD_ROWS = {"exact": 2_000, "nystrom": 1_500, "vecchia": 1_000}
# Arbitrary: beyond these, a lengthscale for each column is dear, and the learned metric has rows enough.
_BY_COLUMN_ROWS = 400
_BY_COLUMN_WIDTH = 32
# Under these, near rows hardly screen farther ones. On kin40k, 128 neighbours in place of 64 lower
# the RMSE from 0.049 to 0.042 of the target's sd.
_FAR_REACHING = ("matern52", "rbf")
_OVERLAPPING_ROWS = 100_000  # up to which the global fit is too short for Ctrl-C to mind the wait


def fit_posterior(
    training: Training,
    embedding: Embedding,
    options: PosteriorOptions,
    context: Context,
    first_rmse: float = 0.0,
) -> tuple[str, Posterior]:
    """The kernel's name, and the posterior. Refinement chooses the kernel wherever it runs.

    ``first_rmse`` is the rounds' error, by which trees may start early.
    """
    if options.centroids is not None:
        _, refined = _refined(training, embedding, options, context)
        return CentroidPosterior.fit(training, refined.embedding, options, context)
    with training_trees(training, options.trees, context, first_rmse) as trees:
        if options.name == "vecchia":
            return _vecchia(training, embedding, trees, options, context)
        if options.name == "exact":
            return _exact(training, embedding, trees, options, context)
    kernel, embedding, hyperparameters = _prior(training, embedding, True, options, context)
    context = context.with_kernel(kernel)
    return kernel, NystromPosterior.fit(
        training.everything, embedding, hyperparameters, options, context
    )


def fit_class_posterior(
    training: Training, embedding: Embedding, options: PosteriorOptions, context: Context
) -> tuple[str, ClassPosterior | CentroidClasses]:
    kernel, refined = _refined(training, embedding, options, context)
    if options.centroids is not None:
        return CentroidClasses.fit(training, refined.embedding, options, context)
    context = context.with_kernel(kernel)
    fit_global_model = partial(
        fit_indicators, training, embedding, options.max_global_rows, options.solver, context
    )
    global_model = context.resume("global model", fit_global_model)
    return kernel, ClassPosterior.fit(training, refined, global_model, options, context)


def _exact(
    training: Training,
    embedding: Embedding,
    trees: TreesIfPromising,
    options: PosteriorOptions,
    context: Context,
) -> tuple[str, Posterior]:
    refines = options.refinement.form != "fixed" and training.can_tune
    if refines:
        leaning = options.refining(leans_smooth=True)
        kernel, refined = _refined(training, embedding, leaning, context)
        context = context.with_kernel(kernel)
        embedding = refined.embedding
    kernel, embedding, hyperparameters = _prior(training, embedding, not refines, options, context)
    context = context.with_kernel(kernel)
    gp = ExactPosterior.fit(training.everything, embedding, hyperparameters, options, context)
    if options.trees is None or not options.trees.can_be_weighed(training):
        return kernel, gp
    left_out = over_shared_queries(gp, training.tuning, None, gp.leave_one_out, context)
    return kernel, replace(gp, trees=TreeBlend.fit(training, left_out, trees, options.trees.always))


def _vecchia(
    training: Training,
    embedding: Embedding,
    trees: TreesIfPromising,
    options: PosteriorOptions,
    context: Context,
) -> tuple[str, Posterior]:
    kernel, gp = _untuned(training, training, embedding, options, context)
    context = context.with_kernel(kernel)
    is_open = "n_neighbours" in options.left_open
    return kernel, tuned(gp, training, trees, options.scales, context, chooses_neighbours=is_open)


def fit_shared_gp(
    training: Training, embedding: Embedding, options: PosteriorOptions, context: Context
) -> tuple[str, SharedGP]:
    """Only rows with every output choose the hyperparameters. All the rows are conditioned on."""
    kernel, gp = _untuned(training, training.complete(), embedding, options, context)
    return kernel, SharedGP(gp)


def _n_neighbours(options: PosteriorOptions, kernel: str) -> int:
    reaches_far = "n_neighbours" in options.left_open and kernel in _FAR_REACHING
    return options.n_neighbours * (2 if reaches_far else 1)


def _refined(
    training: Training,
    embedding: Embedding,
    options: PosteriorOptions,
    context: Context,
    on_kernel: Callable[[str], None] = lambda _: None,
) -> tuple[str, Refined]:
    chooses_kernel = options.kernel is None
    stage = partial(
        refine, training, embedding, options.refinement, context, chooses_kernel, on_kernel
    )
    return context.resume("refinement", stage)


def _prior(
    training: Training,
    embedding: Embedding,
    may_choose_kernel: bool,
    options: PosteriorOptions,
    context: Context,
) -> Prior:
    # A row that is left out lies among the others, which says little of the future.
    chooses_kernel = may_choose_kernel and options.kernel is None and training.horizon is None
    share = EFFORTS[options.refinement.effort].likelihood_share
    n_rows = round(share * _LIKELIHOOD_ROWS[options.name])
    rows = sample(training.everything, n_rows, context.seed("likelihood"))
    by_column = rows.x.shape[1] <= _BY_COLUMN_WIDTH and _is_small_and_free(
        training, options, context
    )

    noise_unit = training.noise_unit
    known = None if chooses_kernel else options.settled_likelihood

    def fit(own: Context) -> Prior:
        prior = fit_prior(own.products, rows, embedding, chooses_kernel, known)
        if by_column:
            prior = or_by_column(own.products, rows, prior, options.kernel)
        if noise_unit is not None and options.name == "exact":
            prior = with_known_noise(own.products, rows, prior, noise_unit)
        return prior

    with context.progress.stage("Fitting the likelihood", 1):
        return context.on_a_worker(fit)


def _is_small_and_free(training: Training, options: PosteriorOptions, context: Context) -> bool:
    """Whether another metric may replace the learned one. Its ridge may be too small for iteration."""
    if (
        options.name != "exact"
        or options.refinement.form == "fixed"
        or training.horizon is not None
    ):
        return False
    return (
        training.n_rows <= _BY_COLUMN_ROWS
        and exact_solver(options, training.n_rows, context.rates) == "direct"
    )


def _untuned(
    training: Training,
    choosing: Training,
    embedding: Embedding,
    options: PosteriorOptions,
    context: Context,
) -> tuple[str, VecchiaPosterior]:
    """A local GP on the training rows. Those of ``choosing`` give it its hyperparameters."""
    begun: list[Future[GlobalFit]] = []

    def fit_globally(own: Context) -> GlobalFit:
        hyperparameters = _prior(choosing, embedding, False, options, own).hyperparameters
        several = training.tuning.several
        return GlobalFit.fit(training.shards, embedding, hyperparameters, several, options, own)

    def begin_global_fit(kernel: str) -> None:
        """It needs only the kernel from refinement, whose small steps leave threads idle."""
        if not begun and context.can_overlap_stages and training.n_rows <= _OVERLAPPING_ROWS:
            job = partial(fit_globally, context.with_kernel(kernel).silent())
            begun.append(meanwhile.submit(job, available_threads() // 2))

    with Meanwhile() as meanwhile:
        with_entities = options.refining(finds_entities=True)
        kernel, refined = _refined(choosing, embedding, with_entities, context, begin_global_fit)
        context = context.with_kernel(kernel)
        global_fit = begun[0].result if begun else partial(fit_globally, context)
        smooth = context.resume("global model", global_fit)
    k = _n_neighbours(options, kernel)
    return kernel, VecchiaPosterior.untuned(
        training.everything, refined, smooth, k, options, context
    )
