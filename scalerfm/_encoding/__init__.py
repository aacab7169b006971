"""From blocks of named columns to numeric rows that train, tune or calibrate."""

from scalerfm._encoding.columns import Category, Number, Scaling, Timestamp
from scalerfm._encoding.encoder import Encoder, with_identities
from scalerfm._encoding.splits import Split, check_labelled
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.target import Target
from scalerfm._encoding.target_means import TargetMeans
from scalerfm._encoding.training import Horizon, Training

__all__ = [
    "Category",
    "Encoder",
    "Horizon",
    "Number",
    "Scaling",
    "Split",
    "Target",
    "TargetMeans",
    "Timestamp",
    "Training",
    "TrainingTable",
    "check_labelled",
    "with_identities",
]
