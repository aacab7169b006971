"""From blocks of named columns to numeric rows that train, tune or calibrate."""

from scalerfm._encoding.columns import Category, Number, Scaling, Timestamp
from scalerfm._encoding.encoder import Encoder, with_identities
from scalerfm._encoding.options import EncodingOptions
from scalerfm._encoding.preparation import Encoding, prepare
from scalerfm._encoding.splits import Horizon, Split, SplitOptions, check_labelled
from scalerfm._encoding.survey import Survey
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.target import TRANSFORMS, Target
from scalerfm._encoding.target_means import TargetMeans
from scalerfm._encoding.training import Training

__all__ = [
    "TRANSFORMS",
    "Category",
    "Encoder",
    "Encoding",
    "EncodingOptions",
    "Horizon",
    "Number",
    "Scaling",
    "Split",
    "SplitOptions",
    "Survey",
    "Target",
    "TargetMeans",
    "Timestamp",
    "Training",
    "TrainingTable",
    "check_labelled",
    "prepare",
    "with_identities",
]
