"""Stage 2: Gaussian process posteriors in the learned metric."""

from scalerfm._posteriors.base import (
    ByRow,
    ExactGP,
    Moments,
    Posterior,
    Searched,
    novelty_threshold_of,
    remoteness,
    trust,
)
from scalerfm._posteriors.centroids.classes import CentroidClasses
from scalerfm._posteriors.centroids.gp import CentroidGP
from scalerfm._posteriors.centroids.numbers import CentroidPosterior, OutOfFold
from scalerfm._posteriors.choice import fit_class_posterior, fit_posterior, fit_shared_gp
from scalerfm._posteriors.cholesky import Cholesky
from scalerfm._posteriors.classes import ClassPosterior
from scalerfm._posteriors.draws import DrawOptions, ErrorDraws
from scalerfm._posteriors.exact import ExactPosterior, exact_solver
from scalerfm._posteriors.handover import HandoverPosterior
from scalerfm._posteriors.iterative import BLOCK_ENTRIES, Iterative, VarianceSolver
from scalerfm._posteriors.joint import Conditioning
from scalerfm._posteriors.mean import GlobalFit, PriorMean
from scalerfm._posteriors.nearest import check_nearest, nearest_rows
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.options import CentroidOptions, PosteriorOptions
from scalerfm._posteriors.queries import (
    QUERY_ROWS,
    map_queries,
    over_queries,
    over_shared_queries,
)
from scalerfm._posteriors.shared import EachOutput, SharedGP
from scalerfm._posteriors.stacking import Stack
from scalerfm._posteriors.tree_blend import TreeBlend
from scalerfm._posteriors.tuning import tuned
from scalerfm._posteriors.vecchia import VecchiaPosterior

__all__ = [
    "BLOCK_ENTRIES",
    "QUERY_ROWS",
    "ByRow",
    "CentroidClasses",
    "CentroidGP",
    "CentroidOptions",
    "CentroidPosterior",
    "Cholesky",
    "ClassPosterior",
    "Conditioning",
    "DrawOptions",
    "EachOutput",
    "ErrorDraws",
    "ExactGP",
    "ExactPosterior",
    "GlobalFit",
    "HandoverPosterior",
    "Iterative",
    "Moments",
    "NystromPosterior",
    "OutOfFold",
    "Posterior",
    "PosteriorOptions",
    "PriorMean",
    "Searched",
    "SharedGP",
    "Stack",
    "TreeBlend",
    "VarianceSolver",
    "VecchiaPosterior",
    "check_nearest",
    "exact_solver",
    "fit_class_posterior",
    "fit_posterior",
    "fit_shared_gp",
    "map_queries",
    "nearest_rows",
    "novelty_threshold_of",
    "over_queries",
    "over_shared_queries",
    "remoteness",
    "trust",
    "tuned",
]
