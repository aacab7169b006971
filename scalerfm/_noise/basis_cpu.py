"""`KernelBasis.gradient` for one chunk of a batch, compiled so that threads can share a step. The rows go last."""

import numpy as np

from scalerfm_solvers._machine import BYTES, Array, compiled, decay, load, store, total, where_positive, zeros

_LANES = BYTES // 4
_FAR = 27.7  # |u - c|² / 2 at which a bump is 2⁻⁴⁰, and is held


@compiled
def forward(
    inputs: Array, rows: Array, metric: Array, centres: Array, weights: Array, linear: Array, bias: Array
) -> tuple[Array, Array, Array, Array]:
    """The outputs, h, u = h P and the bumps. Rows of zeros pad them to whole vectors."""
    n = -(-len(rows) // _LANES) * _LANES
    h = np.zeros((n, inputs.shape[1]), np.float32)
    for i, row in enumerate(rows):
        for c in range(inputs.shape[1]):
            h[i, c] = inputs[row, c]
    u = np.dot(metric.T, h.T)
    bumps = np.dot(centres, u)
    half_norms = np.zeros(len(centres), np.float32)
    for j in range(len(centres)):
        for c in range(len(u)):
            half_norms[j] += centres[j, c] * centres[j, c] / 2
    for i in range(0, n, _LANES):
        own = zeros(u)
        for c in range(len(u)):
            own += 0.5 * load(u, (c, i)) * load(u, (c, i))
        for j in range(len(centres)):
            half_squared = own + half_norms[j] - load(bumps, (j, i))
            store(bumps, (j, i), decay(where_positive(half_squared - _FAR, _FAR, half_squared)))
    out, straight = np.dot(weights.T, bumps), np.dot(linear.T, h.T)
    for output in range(len(out)):
        for i in range(n):
            out[output, i] += straight[output, i] + bias[output]
    return out, h, u, bumps


@compiled
def backward(upstream: Array, h: Array, u: Array, bumps: Array, centres: Array, weights: Array) -> Array:
    """The gradient in all the parameters, end to end. ``upstream`` is zero on the padding."""
    pull = np.dot(weights, upstream)
    by_row, by_centre = np.zeros(len(h), np.float32), np.empty(len(centres), np.float32)
    for j in range(len(centres)):
        sums = zeros(pull)
        for i in range(0, len(h), _LANES):
            own = load(pull, (j, i)) * load(bumps, (j, i))
            store(pull, (j, i), own)
            store(by_row, (i,), load(by_row, (i,)) + own)
            sums += own
        by_centre[j] = total(sums)
    at_u, at_centres, at_bias = np.dot(centres.T, pull), np.dot(pull, u.T), np.zeros(len(upstream), np.float32)
    for c in range(len(u)):
        for i in range(len(h)):
            at_u[c, i] -= by_row[i] * u[c, i]
        for j in range(len(centres)):
            at_centres[j, c] -= by_centre[j] * centres[j, c]
    for output in range(len(upstream)):
        for i in range(len(h)):
            at_bias[output] += upstream[output, i]
    at_metric, at_weights, at_linear = np.dot(h.T, at_u.T), np.dot(bumps, upstream.T), np.dot(h.T, upstream.T)
    return np.concatenate((at_metric.ravel(), at_centres.ravel(), at_weights.ravel(), at_linear.ravel(), at_bias))
