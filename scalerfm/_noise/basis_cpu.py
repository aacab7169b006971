"""`KernelBasis.gradient` for one chunk of a batch, compiled so that threads can share a step.

The symbols are those of `basis`. Every array but h has the rows last, so that a vector holds
consecutive rows.
"""

import numpy as np

from scalerfm_solvers._machine import (
    BYTES,
    Array,
    compiled,
    decay,
    load,
    store,
    total,
    where_positive,
    zeros,
)

_LANES = BYTES // 4  # float32 numbers in a vector
_FAR = 27.7  # 40 log 2: the |u - c|² / 2 at which an activation is held at 2⁻⁴⁰, as in `basis`


@compiled
def forward(
    inputs: Array,
    rows: Array,
    metric: Array,
    centres: Array,
    weights: Array,
    linear: Array,
    bias: Array,
) -> tuple[Array, Array, Array, Array]:
    """The outputs, h, u = h P and the activations. Rows of zeros pad them to whole vectors."""
    n = (len(rows) + _LANES - 1) // _LANES * _LANES
    h = np.zeros((n, inputs.shape[1]), np.float32)
    for i, row in enumerate(rows):
        for c in range(inputs.shape[1]):
            h[i, c] = inputs[row, c]
    u = np.dot(metric.T, h.T)

    # |u - c|² / 2 = |u|² / 2 + |c|² / 2 - c·u
    activations = np.dot(centres, u)  # c·u, until it is overwritten
    centre_terms = np.zeros(len(centres), np.float32)
    for j in range(len(centres)):
        for c in range(len(u)):
            centre_terms[j] += centres[j, c] * centres[j, c] / 2
    for i in range(0, n, _LANES):
        row_terms = zeros(u)
        for c in range(len(u)):
            row_terms += 0.5 * load(u, (c, i)) * load(u, (c, i))
        for j in range(len(centres)):
            exponent = row_terms + centre_terms[j] - load(activations, (j, i))
            store(activations, (j, i), decay(where_positive(exponent - _FAR, _FAR, exponent)))

    out = np.dot(weights.T, activations)
    linear_part = np.dot(linear.T, h.T)
    for output in range(len(out)):
        for i in range(n):
            out[output, i] += linear_part[output, i] + bias[output]
    return out, h, u, activations


@compiled
def backward(
    d_out: Array, h: Array, u: Array, activations: Array, centres: Array, weights: Array
) -> Array:
    """The gradient in all the parameters, end to end. ``d_out`` is zero on the padding."""
    d_exponent = np.dot(weights, d_out)  # the gradient in the activations, until it is overwritten
    by_row = np.zeros(len(h), np.float32)
    by_centre = np.empty(len(centres), np.float32)
    for j in range(len(centres)):
        sums = zeros(d_exponent)
        for i in range(0, len(h), _LANES):
            term = load(d_exponent, (j, i)) * load(activations, (j, i))
            store(d_exponent, (j, i), term)
            store(by_row, (i,), load(by_row, (i,)) + term)
            sums += term
        by_centre[j] = total(sums)

    d_u = np.dot(centres.T, d_exponent)
    d_centres = np.dot(d_exponent, u.T)
    for c in range(len(u)):
        for i in range(len(h)):
            d_u[c, i] -= by_row[i] * u[c, i]
        for j in range(len(centres)):
            d_centres[j, c] -= by_centre[j] * centres[j, c]

    d_bias = np.zeros(len(d_out), np.float32)
    for output in range(len(d_out)):
        for i in range(len(h)):
            d_bias[output] += d_out[output, i]
    d_metric = np.dot(h.T, d_u.T)
    d_weights = np.dot(activations, d_out.T)
    d_linear = np.dot(h.T, d_out.T)
    parts = d_metric.ravel(), d_centres.ravel(), d_weights.ravel(), d_linear.ravel(), d_bias
    return np.concatenate(parts)
