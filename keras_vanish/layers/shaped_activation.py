"""An activation reshaped so that signals survive a given number of layers."""

import math
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_vanish import _activations, _checks
from keras_vanish.initializers import by_depth

# How far the whole network bends. The paper's 0.9 costs about a point on MNIST.
_ETA, _SMOOTH_BEND = 0.5, 0.5
_TAILORED = ("leaky_relu", "prelu", "relu", "relu6")


@dataclass(frozen=True)
class Shaped:
    """The function itself. Equal ones share compiled code."""

    function: Any
    slope: float = 0.0
    smooth: by_depth.SmoothShape | None = None

    def __call__(self, x: Any) -> Any:
        # A gain rounded to 16 bits would compound over thousands of layers.
        dtype = keras.backend.standardize_dtype(x.dtype)
        x = ops.cast(x, "float64" if dtype == "float64" else "float32")
        if self.smooth:
            scale, shift, mean, gain = self.smooth
            return ops.cast(gain * (self.function(scale * x + shift) - mean), dtype)
        gain = math.sqrt(2 / (1 + self.slope**2))
        return ops.cast(ops.where(x > 0, gain * x, gain * self.slope * x), dtype)

    def get_config(self) -> dict[str, Any]:
        return {"slope": self.slope, "smooth": self.smooth and list(self.smooth)}

    def restored(self, config: dict[str, Any]) -> "Shaped":
        """Saved weights fit the shape that they were trained with, so a file carries its own."""
        smooth = config["smooth"] and by_depth.SmoothShape(*config["smooth"])
        return Shaped(self.function, config["slope"], smooth)


def shaped(activation: Any, depth: int) -> Shaped:
    if _activations.name_of(activation) in _TAILORED:
        return Shaped(None, slope=by_depth.tailored_slope(depth, _ETA))
    function = keras.activations.get(activation)
    return Shaped(function, smooth=by_depth.smooth_shape(function, depth, _SMOOTH_BEND))


@keras.saving.register_keras_serializable("keras_vanish")
class ShapedActivation(keras.Layer):
    """An activation made just straight enough for `depth` layers with orthogonal kernels.

    ReLU, leaky ReLU and PReLU become a leaky ReLU of slope `tailored_slope(depth, eta=0.5)`.
    Any other function is scaled and shifted. Either way, inputs of variance 1 give outputs of
    mean square 1.

    Args:
        activation: A name or function.
        depth: The number of such layers in the whole network.
    """

    def __init__(self, activation: Any = "relu", depth: int = 100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = _activations.check(activation)
        self.depth = _checks.integer("depth", depth, 100, high=by_depth.MAX_DEPTH)
        self.supports_masking = True
        self._shaped = shaped(self.activation, self.depth)

    def call(self, inputs: Any) -> Any:
        return self._shaped(inputs)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"activation": _activations.serialize(self.activation), "depth": self.depth}
        return {**super().get_config(), **own, "shape": self._shaped.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ShapedActivation":
        layer = cls(**{key: value for key, value in config.items() if key != "shape"})
        layer._shaped = layer._shaped.restored(config["shape"])
        return layer
