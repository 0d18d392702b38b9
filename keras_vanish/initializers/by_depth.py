"""Initialisation and activation shapes, solved for a given depth."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import keras
import numpy as np

from keras_vanish import _checks

MAX_DEPTH = 100_000


def tailored_slope(depth: int, eta: float = 0.9) -> float:
    """Return the leaky ReLU slope at which `depth` layers correlate unrelated inputs by `eta`.

    This is the tailored ReLU of Zhang et al. 2022 (arXiv 2203.08120), for orthogonal kernels and
    a gain of `sqrt(2 / (1 + slope ** 2))`. Where a plain ReLU stays below `eta`, the slope is 0.

    >>> round(tailored_slope(100), 6)
    0.57044
    """
    depth = _checks.integer("depth", depth, 100, high=MAX_DEPTH)
    return _tailored_slope(depth, _checks.number("eta", eta, 0.9, low=0.01, below=1))


@lru_cache
def _tailored_slope(depth: int, eta: float) -> float:
    from scipy.optimize import brentq

    def excess(slope: float) -> float:
        bend, c = (1 - slope) ** 2 / (math.pi * (1 + slope**2)), 0.0
        for _ in range(depth):
            c = min(c + bend * (math.sqrt(1 - c * c) - c * math.acos(c)), 1.0)
        return c - eta

    return 0.0 if excess(0.0) <= 0 else brentq(excess, 0.0, 1.0, xtol=1e-10)


class CriticalTanh(NamedTuple):
    """For `Orthogonal(gain)` kernels and `RandomNormal(0, bias_stddev)` biases."""

    gain: float
    bias_stddev: float


def critical_tanh(depth: int) -> CriticalTanh:
    """Return the initialisation at which gradients cross `depth` stock tanh layers unchanged.

    Pre-activations settle at variance `1 / depth` (Xiao et al. 2018, arXiv 1806.05393).

    >>> round(critical_tanh(100).gain ** 2, 6)
    1.019711
    """
    variance = 1 / _checks.integer("depth", depth, 100, high=MAX_DEPTH)
    z, weights = _gaussian_grid()
    squares = np.tanh(math.sqrt(variance) * z) ** 2
    gain_squared = 1 / ((1 - squares) ** 2 @ weights)
    bias_variance = max(variance - gain_squared * (squares @ weights), 0.0)
    return CriticalTanh(math.sqrt(gain_squared), math.sqrt(bias_variance))


class SmoothShape(NamedTuple):
    """The activation becomes `gain * (f(scale * x + shift) - mean)`."""

    scale: float
    shift: float
    mean: float
    gain: float


@lru_cache
def smooth_shape(function: Callable, depth: int, bend: float) -> SmoothShape:
    """Zoom in on a part of `function` that is nearly straight, after Martens et al. 2021.

    A standard normal input gives an output of mean 0 and variance 1, of which `bend / depth` is
    not linear. The shift is the one at which other variances pass through least changed.
    """
    z, weights = _gaussian_grid()
    shifts = np.linspace(-2, 2, 161)[:, None]
    low, high = np.full_like(shifts, 1e-4), np.full_like(shifts, 4.0)
    with np.errstate(all="ignore"):
        for _ in range(16):
            scales = np.sqrt(low * high)
            points = keras.ops.convert_to_tensor((scales * z + shifts)[..., None], "float32")
            y = keras.ops.convert_to_numpy(function(points))[..., 0].astype("float64")
            means = y @ weights
            gains = ((y - means[:, None]) ** 2 @ weights) ** -0.5
            y = (y - means[:, None]) * gains[:, None]
            curved = 1 - ((y * z) @ weights) ** 2
            too_curved = (curved > bend / (depth + bend))[:, None]
            low, high = np.where(too_curved, low, scales), np.where(too_curved, scales, high)
        drift = np.abs((y**2 * (z**2 - 1)) @ weights / 2 - 1)
        # Among equals, prefer a steep part near the origin: it loses least to rounding.
        costs = depth * (drift + curved) + 0.02 * np.log(gains) + 0.02 * np.abs(shifts[:, 0])
    if not np.isfinite(costs).any():
        rule = "a function of each unit alone, to be shaped for depth"
        raise _checks.refusal("activation", rule, function, "Try activation='relu'.")
    best = np.argmin(np.where(np.isfinite(costs), costs, np.inf))
    return SmoothShape(*(float(v.flat[best]) for v in (scales, shifts, means, gains)))


def _gaussian_grid() -> tuple[np.ndarray, np.ndarray]:
    """Return trapezoid nodes and weights, which suit kinks better than Gauss-Hermite's."""
    z = np.linspace(-8, 8, 801)
    weights = np.exp(-(z**2) / 2)
    return z, weights / weights.sum()


def orthogonal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Draw matrices with orthonormal rows or columns, uniformly, along the last two axes."""
    *stack, rows, columns = shape
    draw = np.random.default_rng(seed).standard_normal((*stack, *sorted((rows, columns))[::-1]))
    q, r = np.linalg.qr(draw)
    q *= np.sign(np.diagonal(r, axis1=-2, axis2=-1))[..., None, :]
    return q if rows >= columns else np.swapaxes(q, -1, -2)
