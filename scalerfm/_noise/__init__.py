"""Held-out forecasts, and the model of varying noise that is fitted to their errors."""

from scalerfm._noise.basis import KernelBasis
from scalerfm._noise.forecast import Forecast, LeaveOneOut
from scalerfm._noise.gaps import GapNoise
from scalerfm._noise.masses import Masses
from scalerfm._noise.model import NoiseModel
from scalerfm._noise.smearing import Smearing
from scalerfm._noise.unseen import Trial, UnseenValues

__all__ = [
    "Forecast",
    "GapNoise",
    "KernelBasis",
    "LeaveOneOut",
    "Masses",
    "NoiseModel",
    "Smearing",
    "Trial",
    "UnseenValues",
]
