"""From several opinions of each class to one calibrated probability (Wolpert, 1992).

    logit_c = Σ_f β_f · opinion_cf + b_c

The same β serve every class, so hundreds of classes cost no more of them than two. They minimise
the log loss of held-out rows, which is convex, under a normal prior. An evaluation costs n · classes · f.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor

from scalerfm_solvers._machine import Array

# Of the prior, in log loss summed over the rows. Arbitrary.
_SLOPE_PRECISION = 4.0
_BIAS_PRECISION = 4.0


@dataclass(frozen=True)
class Stack:
    slopes: Tensor  # (f,) β
    biases: Tensor  # (classes,) b

    @classmethod
    def fit(cls, opinions: Array, classes: Array, weight: Array, expected: Array) -> Self:
        """``opinions`` is (n, classes, f). With few rows, β stays near what is ``expected``."""
        n, n_classes, f = opinions.shape
        opinions = opinions - opinions.mean(1, keepdims=True)
        flat = opinions.reshape(-1, f)
        centre = np.r_[expected, np.zeros(n_classes)]
        precision = np.r_[np.full(f, _SLOPE_PRECISION), np.full(n_classes, _BIAS_PRECISION)]

        def objective(values: Array) -> tuple[float, Array]:
            log_p = log_softmax((flat @ values[:f]).reshape(n, n_classes) + values[f:], 1)
            at_logits = np.exp(log_p)
            at_logits[np.arange(n), classes] -= 1
            at_logits *= weight[:, None]
            pull = precision * (values - centre)
            loss = pull @ (values - centre) / 2 - weight @ log_p[np.arange(n), classes]
            return loss, pull + np.r_[at_logits.ravel() @ flat, at_logits.sum(0)]

        found = minimize(objective, centre, jac=True, method="L-BFGS-B", options={"maxiter": 200}).x
        return cls(torch.tensor(found[:f]), torch.tensor(found[f:]))

    def __call__(self, opinions: Tensor) -> Tensor:
        """(n, classes) log probabilities."""
        logits = (opinions * self.slopes.to(opinions)).sum(2) + self.biases.to(opinions)
        return logits.log_softmax(1)
