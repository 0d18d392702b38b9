"""What a `DeepStack`'s layers compute, and where they start."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_vanish import _activations, _backend
from keras_vanish.initializers import by_depth, mirrored
from keras_vanish.layers.shaped_activation import Shaped

# Before a rectifier a bias only moves a kink, and is safe at this many times a kernel's rate.
_RECTIFIER_BIAS_RATE = 3.0
# How far a whole shaped stack bends. An unbounded function would blow outliers up at the higher.
_BOUNDED_BEND, _UNBOUNDED_BEND = 2.0, 0.5
# The variance that all of a residual stack's orthogonal branches add to the signal.
_BRANCH_VARIANCE = 2.0


@dataclass(frozen=True)
class Step:
    """One layer. Equal ones share compiled code."""

    activation: Callable
    residual: bool

    def __call__(self, x: Any, kernel: Any, bias: Any) -> Any:
        output = self.activation(x) @ kernel + bias
        return x + output if self.residual else output


@dataclass(frozen=True)
class Design:
    """The activation decides the start, because the signal must cross every layer unharmed.

    | `family` | Examples | Why a signal survives |
    | --- | --- | --- |
    | "rectifier" | ReLU, ELU | It leaves positive values as they are |
    | "smooth" | GELU, SiLU | `f(z) - f(-z)` is `z` |
    | "other" | tanh, sigmoid | Orthogonal kernels, and a nearly straight part of it or skips |
    """

    family: str
    step: Step

    @classmethod
    def choose(cls, activation: Any, residual: bool, total_depth: int) -> "Design":
        function = _function(activation)
        z = np.linspace(0.05, 5, 100, dtype="float32")[:, None]
        # A model may make its layers while its `build` is being traced.
        with _backend.outside_graphs():
            up, down = (keras.ops.convert_to_numpy(function(keras.ops.array(v))) for v in (z, -z))
            if np.allclose(up, z) and (down <= 0).all() and (down > -z).all():
                return cls("rectifier", Step(function, residual))
            if np.allclose(up - down, z, atol=1e-5):
                return cls("smooth", Step(function, residual))
            if not residual:
                is_bounded = max(np.abs(up).max(), np.abs(down).max()) <= 1
                bend = _BOUNDED_BEND if is_bounded else _UNBOUNDED_BEND
                function = Shaped(
                    function, smooth=by_depth.smooth_shape(function, total_depth, bend)
                )
        return cls("other", Step(function, residual))

    @property
    def bias_rate(self) -> float:
        return 1.0 if self.family == "other" else _RECTIFIER_BIAS_RATE

    def kernels(self, depth: int, total_depth: int, width: int, seed: int) -> np.ndarray:
        kernels = mirrored.dither((depth, width, width), seed)
        if self.family == "other":
            gain = math.sqrt(_BRANCH_VARIANCE / total_depth) if self.step.residual else 1.0
            # One at a time, because the decomposition takes several times the memory.
            for index, kernel in enumerate(kernels):
                kernel[:] = gain * by_depth.orthogonal((width, width), seed + index)
            return kernels
        pairs = mirrored.paired_identity(width)
        if not self.step.residual:
            kernels += np.eye(width) if self.family == "rectifier" else pairs
        for index in mirrored.turning_layers(depth, total_depth):
            draw = mirrored.turn if self.family == "rectifier" else mirrored.bend
            kernels[index] = draw((width, width), seed + index)
            if self.step.residual:
                # The branch also takes back the pairs that the skip carries past it.
                kernels[index] -= pairs
        return kernels


def _function(activation: Any) -> Callable:
    # PReLU's slopes start at zero, and a stack has none to train.
    if _activations.name_of(activation) == "prelu":
        return keras.activations.relu
    is_layer = isinstance(activation, keras.Layer)
    return activation.call if is_layer else keras.activations.get(activation)
