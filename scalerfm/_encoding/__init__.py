"""From blocks of named columns to numeric rows that train, tune or calibrate."""

from scalerfm._encoding.columns import TAME_FROM, Category, Number, Scaling, Timestamp
from scalerfm._encoding.copies import without_copies
from scalerfm._encoding.encoder import Encoder, with_identities
from scalerfm._encoding.missing import hidden, lacking
from scalerfm._encoding.options import EncodingOptions
from scalerfm._encoding.outliers import admit_real_rows
from scalerfm._encoding.preparation import Encoding, prepare
from scalerfm._encoding.sketch import Sketch, row_keys
from scalerfm._encoding.splits import Horizon, Split, SplitOptions, check_labelled
from scalerfm._encoding.survey import Survey, fit_target
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.target import TRANSFORMS, Target
from scalerfm._encoding.target_means import TargetMeans
from scalerfm._encoding.training import LEAST_TUNING_ROWS, Training
from scalerfm._encoding.trend import Trend

__all__ = [
    "LEAST_TUNING_ROWS",
    "TAME_FROM",
    "TRANSFORMS",
    "Category",
    "Encoder",
    "Encoding",
    "EncodingOptions",
    "Horizon",
    "Number",
    "Scaling",
    "Sketch",
    "Split",
    "SplitOptions",
    "Survey",
    "Target",
    "TargetMeans",
    "Timestamp",
    "Training",
    "TrainingTable",
    "Trend",
    "admit_real_rows",
    "check_labelled",
    "fit_target",
    "hidden",
    "lacking",
    "prepare",
    "row_keys",
    "with_identities",
    "without_copies",
]
