"""The hash that makes every random choice a function of a row's key and a seed.

It is the output function of SplitMix64 (Steele, Lea and Flood, 2014, "Fast splittable pseudorandom
number generators"), applied to key + (seed + 1) γ, modulo 2⁶⁴.
"""

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import Array

_INCREMENT = 0x9E3779B97F4A7C15  # SplitMix64's γ: 2⁶⁴ over the golden ratio
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # its shifts and multipliers
_LAST_SHIFT = 31  # and its last shift
_DRAW_BITS = 53  # all that a float64 holds


def scramble(keys: Array, seed: int = 0) -> Array:
    """The hash of 64-bit keys, as uint64. For one seed it is a bijection."""
    h = keys.view(np.uint64) + np.uint64((seed + 1) * _INCREMENT % 2**64)
    for shift, multiplier in _ROUNDS:
        h = (h ^ (h >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray(h ^ (h >> np.uint64(_LAST_SHIFT)))


def uniform(keys: Array, seed: int) -> Array:
    """A draw from [0, 1) for each key, which depends on nothing but the key and the seed."""
    top_bits = scramble(keys, seed) >> np.uint64(64 - _DRAW_BITS)
    return np.asarray(top_bits * 2.0**-_DRAW_BITS)


def uniform_on_card(keys: Tensor, seed: int) -> Tensor:
    """`uniform` in torch, bit for bit. It has no uint64 arithmetic, but int64 wraps alike."""
    h = keys + _signed((seed + 1) * _INCREMENT)
    for shift, multiplier in _ROUNDS:
        h = (h ^ _shifted(h, shift)) * _signed(multiplier)
    top_bits = _shifted(h ^ _shifted(h, _LAST_SHIFT), 64 - _DRAW_BITS)
    return top_bits.double() * 2.0**-_DRAW_BITS


def normals(keys: Tensor, count: int, seed: int) -> Tensor:
    """(n, count) standard normals, each of which depends on nothing but its key, its column and the seed."""
    columns = torch.arange(count, device=keys.device)
    entries = (
        keys[:, None] * _signed(_ROUNDS[0][1]) + columns
    )  # any large odd factor parts the keys
    if keys.is_cpu:
        levels = torch.from_numpy(uniform(entries.numpy(), seed))
    else:
        levels = uniform_on_card(entries, seed)
    return torch.as_tensor(torch.special.ndtri(levels.clamp_min_(2.0**-_DRAW_BITS)))


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _shifted(words: Tensor, bits: int) -> Tensor:
    """Right, with zeros coming in."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)
