"""Activations in every form that Keras users write them: names, functions and layers."""

from typing import Any

import keras

from keras_vanish import _checks


def check(activation: Any, name: str = "activation") -> Any:
    """Return `activation` as a name, function or layer, or refuse it."""
    if activation is None:
        return "linear"
    if isinstance(activation, str) and activation.lower() == "prelu":
        return "prelu"
    if isinstance(activation, type):
        raise _checks.refusal(name, "a name, function or layer", activation, "Call the class.")
    found = _checks.keras_object(name, activation, keras.activations, "relu")
    return activation if isinstance(activation, str) else found


def name_of(activation: Any) -> str:
    """Return Keras's name for the function, whichever form it comes in."""
    if isinstance(activation, keras.layers.Activation):
        activation = activation.activation
    if isinstance(activation, keras.Layer):
        return type(activation).__name__.lower().replace("leakyrelu", "leaky_relu")
    if isinstance(activation, str) and activation != "prelu":
        activation = keras.activations.get(activation)
    return activation if isinstance(activation, str) else getattr(activation, "__name__", "custom")


def serialize(activation: Any) -> Any:
    return activation if isinstance(activation, str) else keras.activations.serialize(activation)


def make_layer(activation: Any, shared_axes: list[int] | None = None, **kwargs: Any) -> keras.Layer:
    """Return a new layer each time, so that trainable slopes are not shared."""
    if isinstance(activation, keras.Layer):
        return type(activation).from_config({**activation.get_config(), "name": None, **kwargs})
    if activation == "prelu":
        return keras.layers.PReLU(shared_axes=shared_axes, **kwargs)
    return keras.layers.Activation(activation, **kwargs)
