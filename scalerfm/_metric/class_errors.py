"""A local GP on the indicators of classes, and its log loss.

With local weights w and priors π, class c has the mean m = π_c + Σᵢ wᵢ ([yᵢ = c] - π_c). One
factorisation serves any number of classes. A weight may be negative, so m is floored smoothly
before it is taken for a probability.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm._encoding import class_of
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._neighbours import solve_local

_FLOOR = 0.02  # about where the floor bends. Arbitrary


class ClassErrors(NamedTuple):
    """As `Errors`, of n rows."""

    squared: Tensor  # Brier's score
    log_loss: Tensor

    def losses(self) -> Tensor:
        return self.log_loss


def class_sums(weights: Tensor, y: Tensor, n_classes: int) -> Tensor:
    """(q, k) weights and classes -> (q, classes)."""
    return weights.new_zeros(len(y), n_classes).scatter_add(1, class_of(y), weights)


def class_means(weights: Tensor, y: Tensor, priors: Tensor) -> Tensor:
    return class_sums(weights, y, len(priors)) + (1 - weights.sum(1, keepdim=True)) * priors


def log_floored(means: Tensor, floor: float = _FLOOR) -> Tensor:
    """log(m + √(m² + floor²)) less a constant, which stays finite and increasing for any m."""
    return (means / floor).asinh()


def class_errors(
    products: Products, offsets: Tensor, noise: Tensor, y: Tensor, priors: Tensor, weight: Tensor
) -> ClassErrors:
    """y is (q, 1 + k): each row's class, and then its neighbours'. Errors count by (q,) ``weight``.

    `solve_local` differentiates w'y, and not w. But with g as the loss's gradient in w, the chain
    rule is the gradient of w'g. So a second solve takes g for its targets.
    """
    weights = solve_local(products, offsets.detach(), noise.detach(), y[:, 1:]).weights
    weights.requires_grad_(offsets.requires_grad)
    log_p = log_floored(class_means(weights, y[:, 1:], priors)).log_softmax(1)
    log_loss = -log_p.gather(1, class_of(y[:, :1]))[:, 0]
    brier = (1 - 2 * (-log_loss).exp() + (2 * log_p).exp().sum(1)).detach()
    relative_weight = weight / weight.mean()
    log_loss = relative_weight * log_loss
    brier = relative_weight * brier
    if not log_loss.requires_grad:
        return ClassErrors(brier, log_loss)
    (at_weights,) = torch.autograd.grad(log_loss.sum(), weights)
    chained = solve_local(products, offsets, noise, at_weights).mean
    return ClassErrors(brier, log_loss.detach() + (chained - chained.detach()))
