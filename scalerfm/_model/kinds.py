"""The kinds of fitted model."""

from scalerfm._model.classes import ClassModel
from scalerfm._model.model import Model, PointModel
from scalerfm._model.several import SeveralOutputs, SeveralPoints

Sketched = Model | SeveralOutputs | ClassModel  # those that hold rows, and can be calibrated
AnyModel = Sketched | PointModel | SeveralPoints
