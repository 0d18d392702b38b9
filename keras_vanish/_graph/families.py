"""One adapter for each family of layers: its weights' roles, its rows and its starting values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_vanish import _activations
from keras_vanish._backend import keras_internals
from keras_vanish.layers import DeepStack, Dense, Normalization

_NOT_KERNELS = ("alpha", "beta", "bias", "embeddings", "gamma")
# How the weights start that no suggestion is made for.
_FRESH = {
    "beta": "zeros",
    "bias": "zeros",
    "embeddings": "uniform",
    "gamma": "ones",
    "moving_mean": "zeros",
    "moving_variance": "ones",
    "recurrent_kernel": "orthogonal",
}


@dataclass(frozen=True)
class Family:
    """`positional` names the arguments that Keras users write without a keyword."""

    name: str
    classes: tuple[type, ...]
    positional: tuple[str, ...] = ()

    def kernels(self, weights: list[keras.Variable]) -> list[keras.Variable]:
        """Return the weights that mix units: not biases, gains or embedding tables."""
        return [
            w for w in weights if len(w.shape) > 1 and not any(o in w.name for o in _NOT_KERNELS)
        ]

    def row_names(self, layer: keras.Layer, name: str) -> list[str]:
        return [name]

    def applied(self, layer: keras.Layer, variable: keras.Variable) -> Any:
        """Return the weight that the layer computes with."""
        return variable.value

    def gradient_scale(self, layer: keras.Layer) -> float:
        """A variable's gradient, over that of the weight which the layer applies."""
        return 1.0

    def start(self, layer: keras.Layer, activation: str) -> dict[str, str]:
        """Return the initializer arguments that suit a layer which feeds `activation`."""
        return {}

    def draw(self, layer: keras.Layer, start: Mapping[str, Any]) -> dict[int, Any]:
        """Return, by `id`, an initializer for each weight whose start is known."""
        kernels, found = self.kernels(layer.weights), {}
        for variable in layer.weights:
            key = variable.name.replace("_kernel", "") + "_initializer"
            is_kernel = any(variable is kernel for kernel in kernels)
            default = _FRESH.get(variable.name, "glorot_normal" if is_kernel else None)
            if (name := start.get(key, default)) is not None:
                found[id(variable)] = keras.initializers.get(name)
        return found


class _Linear(Family):
    def start(self, layer: keras.Layer, activation: str) -> dict[str, str]:
        # Of a separable convolution's two kernels, the last one sets the scale.
        keys = ("pointwise_initializer", "depthwise_initializer")
        key = next((key for key in keys if hasattr(inner(layer), key)), "kernel_initializer")
        return {key: _activations.traits(activation).initializer, "bias_initializer": "zeros"}


class _Attention(Family):
    def start(self, layer: keras.Layer, activation: str) -> dict[str, str]:
        return {"kernel_initializer": "glorot_uniform"} if self.kernels(layer.weights) else {}


class _Recurrent(Family):
    def start(self, layer: keras.Layer, activation: str) -> dict[str, str]:
        return {"kernel_initializer": "glorot_uniform", "recurrent_initializer": "orthogonal"}

    def draw(self, layer: keras.Layer, start: Mapping[str, Any]) -> dict[int, Any]:
        found = super().draw(layer, start)
        for cell in keras_internals.all_layers(layer):
            if vars(cell).get("unit_forget_bias") and getattr(cell, "bias", None) is not None:
                gates = np.repeat([0.0, 1.0, 0.0, 0.0], cell.bias.shape[0] // 4)
                found[id(cell.bias)] = keras.initializers.Constant(gates)
        return found


class _Stack(Family):
    def row_names(self, layer: keras.Layer, name: str) -> list[str]:
        return [f"{name}[{index}]" for index in range(layer.depth)]

    def applied(self, layer: keras.Layer, variable: keras.Variable) -> Any:
        return layer.kernel if variable is layer.kernel_change else layer.bias

    def gradient_scale(self, layer: keras.Layer) -> float:
        return layer.gradient_scale

    def draw(self, layer: keras.Layer, start: Mapping[str, Any]) -> dict[int, Any]:
        return dict(zip(map(id, layer.weights), layer.initializers()))


def _named(*endings: str) -> tuple[type, ...]:
    return tuple(getattr(layers, name) for name in dir(layers) if name.endswith(endings))


_CONVOLUTIONS = _named("Conv1D", "Conv2D", "Conv3D", "DTranspose")
_NORMS = (
    layers.BatchNormalization, layers.GroupNormalization, layers.LayerNormalization,
    layers.RMSNormalization, layers.UnitNormalization,
)  # fmt: skip
_ACTIVATIONS = (layers.Activation, layers.Softmax, *_named("ELU", "ReLU"))

FAMILIES = (
    _Stack("stack", (DeepStack,), ("depth",)),
    _Linear("dense", (layers.Dense, layers.EinsumDense), ("units", "equation")),
    _Linear("conv", _CONVOLUTIONS, ("filters", "kernel_size")),
    _Recurrent("recurrent", (layers.RNN,), ("units", "filters", "kernel_size")),
    _Attention("attention", _named("Attention"), ("num_heads", "key_dim")),
    Family("embedding", (layers.Embedding,), ("input_dim", "output_dim")),
    Family("norm", _NORMS),
    Family("scaling", (layers.Normalization, layers.Rescaling), ("scale",)),
    Family("dropout", (layers.GaussianNoise, *_named("Dropout")), ("rate", "stddev")),
    Family("activation", _ACTIVATIONS, ("activation",)),
    Family("pooling", _named("Pooling1D", "Pooling2D", "Pooling3D")),
    Family("reshape", (layers.Flatten, layers.Identity, layers.Reshape), ("target_shape",)),
)
_OTHER = Family("other", ())


def inner(layer: keras.Layer) -> keras.Layer:
    """Look through TimeDistributed and Bidirectional."""
    if isinstance(layer, layers.Bidirectional):
        return layer.forward_layer
    return layer.layer if isinstance(layer, layers.TimeDistributed) else layer


def of(layer: keras.Layer) -> Family:
    return next((family for family in FAMILIES if isinstance(inner(layer), family.classes)), _OTHER)


def is_known(layer: keras.Layer) -> bool:
    """Say whether a layer is Keras's own, or one of the two that a builder has at its ends."""
    return keras_internals.is_stock(type(layer)) or type(layer) in (Dense, Normalization)


def activation_of(layer: keras.Layer) -> str | None:
    """Name the last function that a layer applies, if it is known."""
    layer, family = inner(layer), of(layer).name
    if isinstance(layer, layers.ReLU):
        return "leaky_relu" if layer.negative_slope else "relu"
    if family == "activation":
        return _activations.name_of(layer)
    if family == "norm":
        return "linear"
    if is_known(layer) and getattr(layer, "activation", None):
        return _activations.name_of(layer.activation)
    return None
