"""From blocks of named columns to numeric rows that train, tune or calibrate."""

from scalerfm._encoding.aggregation import LEAST_ROWS, microaggregated
from scalerfm._encoding.columns import (
    ONE_HOT_LEVELS,
    TAME_FROM,
    Category,
    Number,
    Scaling,
    Timestamp,
)
from scalerfm._encoding.copies import without_copies
from scalerfm._encoding.counts import LIKELIHOODS, CountTarget
from scalerfm._encoding.encoder import Encoder, with_identities
from scalerfm._encoding.known_noise import LEAST_UNEXPLAINED, KnownNoise
from scalerfm._encoding.layout import AnyColumn
from scalerfm._encoding.missing import hidden, lacking
from scalerfm._encoding.options import Detail, EncodingOptions
from scalerfm._encoding.outliers import admit_real_rows
from scalerfm._encoding.preparation import Encoding, prepare
from scalerfm._encoding.sketch import Sketch, row_keys
from scalerfm._encoding.splits import Horizon, Split, SplitOptions, check_labelled
from scalerfm._encoding.strata import Strata, class_of
from scalerfm._encoding.survey import Survey, fit_target
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.tallies import source_rows, without_tallies
from scalerfm._encoding.target import MASS_TOLERANCE, TRANSFORMS, Target
from scalerfm._encoding.target_means import TargetMeans
from scalerfm._encoding.target_placeholders import with_placeholders, without_placeholders
from scalerfm._encoding.targets import AnyTarget, ClassTarget, SeveralTargets
from scalerfm._encoding.training import LEAST_TUNING_ROWS, Training
from scalerfm._encoding.trend import Trend
from scalerfm._encoding.vector import Vector

__all__ = [
    "LEAST_ROWS",
    "LEAST_TUNING_ROWS",
    "LEAST_UNEXPLAINED",
    "LIKELIHOODS",
    "MASS_TOLERANCE",
    "ONE_HOT_LEVELS",
    "TAME_FROM",
    "TRANSFORMS",
    "AnyColumn",
    "AnyTarget",
    "Category",
    "ClassTarget",
    "CountTarget",
    "Detail",
    "Encoder",
    "Encoding",
    "EncodingOptions",
    "Horizon",
    "KnownNoise",
    "Number",
    "Scaling",
    "SeveralTargets",
    "Sketch",
    "Split",
    "SplitOptions",
    "Strata",
    "Survey",
    "Target",
    "TargetMeans",
    "Timestamp",
    "Training",
    "TrainingTable",
    "Trend",
    "Vector",
    "admit_real_rows",
    "check_labelled",
    "class_of",
    "fit_target",
    "hidden",
    "lacking",
    "microaggregated",
    "prepare",
    "row_keys",
    "source_rows",
    "with_identities",
    "with_placeholders",
    "without_copies",
    "without_placeholders",
    "without_tallies",
]
