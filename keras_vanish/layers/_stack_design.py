"""What a `DeepStack`'s layers compute, where they start, and how fast they may move."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_vanish import _activations
from keras_vanish.initializers import by_depth, mirrored
from keras_vanish.layers.shaped_activation import Shaped

# In a plain stack a bias only moves a kink, and is safe at this many times a kernel's rate.
_PLAIN_BIAS_RATE = 3.0
# A block's second layer starts at zero, and all of them together move as this many ordinary ones.
_FULL_RATE_BLOCKS = 4.0
# A block's first layer acts only through the second, so it can start wide and move fast.
_INNER_GAIN, _INNER_BIAS_STDDEV, _INNER_RATE = 1.3, 0.35, 2.0
# The share of the signal's variance that a whole shaped stack bends.
_BEND = 2.0
# PReLU's slopes start at zero, and a stack has none to train.
_AS_RELU = ("prelu",)


@dataclass(frozen=True)
class Step:
    """One turn of the loop: a layer, or a residual block of two. Equal ones share compiled code."""

    activation: Callable
    residual: bool

    def __call__(self, x: Any, *weights: Any) -> Any:
        *inner, kernel, bias = weights
        output = self.activation(x @ inner[0] + inner[1] if inner else x) @ kernel + bias
        return x + output if self.residual else output


@dataclass(frozen=True)
class Design:
    """`start` is "identity", "pairs", "orthogonal" or "blocks". `gain` undoes the activation's."""

    start: str
    step: Step
    gain: float = 1.0

    @classmethod
    def choose(cls, activation: Any, residual: bool, total_depth: int) -> "Design":
        """Apply the activation as it is wherever some start lets a signal through unchanged."""
        function = plain_function(activation)
        if residual:
            return cls("blocks", Step(function, True))
        z = np.linspace(0.05, 5, 100, dtype="float32")[:, None]
        up, down = (keras.ops.convert_to_numpy(function(keras.ops.array(v))) for v in (z, -z))
        if np.allclose(up, z) and (np.abs(down) <= 1.001 * z).all():
            return cls("identity", Step(function, False))
        slope = float((up - down)[-1, 0] / z[-1, 0])
        if abs(slope) > 0.1 and np.allclose(up - down, slope * z, atol=1e-5):
            return cls("pairs", Step(function, False), 1 / slope)
        smooth = by_depth.smooth_shape(function, total_depth, _BEND)
        return cls("orthogonal", Step(Shaped(function, smooth=smooth), False))

    @property
    def bias_rate(self) -> float:
        return _PLAIN_BIAS_RATE if self.start in ("identity", "pairs") else 1.0

    def rates(self, depth: int, total_depth: int) -> np.ndarray:
        """Return how far each layer moves in a step, beside an ordinary one."""
        if self.start != "blocks":
            return np.full(depth, min(1, mirrored.FULL_RATE_LAYERS / total_depth))
        rates = np.full(depth, min(1, _FULL_RATE_BLOCKS / max(total_depth // 2, 1)))
        rates[_inner(depth)] = _INNER_RATE
        return rates

    def kernels(self, depth: int, total_depth: int, width: int, seed: int) -> np.ndarray:
        kernels = mirrored.dither((depth, width, width), seed)
        if self.start == "blocks":
            inner = kernels[_inner(depth)]
            inner[:] = np.random.default_rng(seed).standard_normal(inner.shape, "float32")
            inner *= _INNER_GAIN * math.sqrt(2 / width)
        elif self.start == "orthogonal":
            # One at a time, because the decomposition takes several times the memory.
            for index, kernel in enumerate(kernels):
                kernel[:] = by_depth.orthogonal((width, width), seed + index)
        else:
            kernels += (
                np.eye(width) if self.start == "identity" else mirrored.paired_identity(width)
            )
            for index in mirrored.turning_layers(depth, total_depth):
                kernels[index] = mirrored.turn((width, width), seed + index)
            kernels *= self.gain
        return kernels

    def biases(self, depth: int, width: int, seed: int) -> np.ndarray:
        biases = np.zeros((depth, width), "float32")
        if self.start == "blocks":
            inner = biases[_inner(depth)]
            inner[:] = np.random.default_rng(seed + 1).normal(0, _INNER_BIAS_STDDEV, inner.shape)
        return biases


def plain_function(activation: Any) -> Callable:
    if _activations.name_of(activation) in _AS_RELU:
        return keras.activations.relu
    return (
        activation.call
        if isinstance(activation, keras.Layer)
        else keras.activations.get(activation)
    )


def _inner(depth: int) -> slice:
    """The first layer of each block. An odd layer at the end is a block by itself."""
    return slice(0, depth - 1, 2)
