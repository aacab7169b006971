"""The kinds of fitted model."""

from scalerfm._predict.classes import ClassModel
from scalerfm._predict.model import Model, PointModel
from scalerfm._predict.several import SeveralOutputs, SeveralPoints

Sketched = Model | SeveralOutputs | ClassModel  # those that hold rows, and can be calibrated
AnyModel = Sketched | PointModel | SeveralPoints
