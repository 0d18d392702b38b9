"""Rewrite a model in Keras's own layers, for a file that loads without this package."""

from functools import partial

import keras
import numpy as np
from keras import layers, ops

from keras_vanish import _activations, _checks
from keras_vanish.layers import DeepStack, Dense, Normalization
from keras_vanish.layers._column_summary import LARGEST
from keras_vanish.layers._recipe import call_all
from keras_vanish.layers.dense_block import DenseBlock
from keras_vanish.layers.residual import _Residual
from keras_vanish.layers.shaped_activation import Shaped, ShapedActivation
from keras_vanish.models._frame import check_stock_count

# The most operations that one layer of a stack becomes, with a shaped activation and without.
_SHAPED_OPERATIONS, _PLAIN_OPERATIONS = 9, 3


def to_stock(model: keras.Model) -> keras.Model:
    """Return an uncompiled copy that predicts the same, and whose file needs only Keras.

    The copy neither adapts to its inputs nor checks its loss. A `DeepStack` becomes single layers,
    of which Keras can build about 300.

    >>> from keras_vanish.models import mlp
    >>> all(type(layer).__module__.startswith("keras.") for layer in to_stock(mlp(4, 2)).layers)
    True

    Args:
        model: A built Sequential or functional model. Layers of your own stay in the copy.
    """
    _checks.model(model, compiled=False)
    if not getattr(model, "outputs", None):
        rule = "a built Sequential or functional model"
        raise _checks.refusal("model", rule, model, "Convert the builder's model inside it.")
    # Weights can only be set once the copies are built.
    weights: list[tuple[keras.Layer, list]] = []
    copy = _convert(model, weights)
    for layer, values in weights:
        layer.set_weights(values)
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
    return copy


def _convert(layer: keras.Layer, weights: list) -> keras.Layer:
    """Return a layer's stock equivalent, and add what it must hold to `weights`."""
    if isinstance(layer, keras.Model) and getattr(layer, "outputs", None):
        return keras.models.clone_model(layer, clone_function=partial(_convert, weights=weights))
    if not isinstance(layer, DeepStack | DenseBlock | Normalization | ShapedActivation | _Residual):
        return _copy(layer, weights)
    (shape,) = layer.get_build_config().values()
    inputs = keras.Input(shape[1:], dtype=layer.compute_dtype)
    model = keras.Model(inputs, _apply(layer, inputs, weights), name=layer.name)
    if isinstance(layer, Normalization) and len(model.operations) == 2:
        return model.layers[-1]
    return model


def _copy(layer: keras.Layer, weights: list) -> keras.Layer:
    # The weights are copied, so our initializers can give way to Keras's defaults.
    config = {
        key: value
        for key, value in layer.get_config().items()
        if not (key.endswith("_initializer") and "keras_vanish" in str(value))
    }
    copy = (layers.Dense if type(layer) is Dense else type(layer)).from_config(config)
    weights.append((copy, layer.get_weights()))
    return copy


def _apply(layer: keras.Layer, x: keras.KerasTensor, weights: list) -> keras.KerasTensor:
    """Compute what one of our layers does, with stock layers and operations."""

    def through(stack: list[keras.Layer], x: keras.KerasTensor) -> keras.KerasTensor:
        return call_all([_copy(inner, weights) for inner in stack], x)

    if isinstance(layer, Normalization):
        return _standardise(layer, x, weights)
    if isinstance(layer, DeepStack):
        return _unroll(layer, x, weights)
    if isinstance(layer, DenseBlock):
        return through(layer.stack, x)
    if isinstance(layer, ShapedActivation):
        return layer.call(x)
    branch = through(layer.branch, x)
    branch = branch * float(layer.gate.numpy()) if layer.rezero else branch
    return through(layer.tail, through(layer.shortcut, x) + branch)


def _standardise(layer: Normalization, x: keras.KerasTensor, weights: list) -> keras.KerasTensor:
    mean, variance, count = layer.get_weights()[:3]
    lower, upper = bounds = layer.bounds.numpy()
    if (np.abs(bounds) < LARGEST).any():
        x = ops.minimum(ops.maximum(x, lower), upper)
    # Keras's layer divides by at least epsilon, so smaller columns are magnified first.
    is_tiny = (variance > 0) & (np.sqrt(variance) < keras.config.epsilon())
    gain = np.where(is_tiny, 1 / keras.config.epsilon() ** 2, 1).astype(mean.dtype)
    x = x * gain if is_tiny.any() else x
    stock = layers.Normalization(name=layer.name, dtype=layer.dtype_policy)
    variance = np.where(variance > 0, variance * gain**2, LARGEST)
    weights.append((stock, [mean * gain, variance, count]))
    return stock(x)


def _unroll(stack: DeepStack, x: keras.KerasTensor, weights: list) -> keras.KerasTensor:
    operations = _SHAPED_OPERATIONS if isinstance(stack.function, Shaped) else _PLAIN_OPERATIONS
    check_stock_count(stack.depth, operations, "Use `model.export`, which takes any depth.")
    function, dtype = stack.function, stack.variable_dtype
    for kernel, bias in zip(*map(ops.convert_to_numpy, (stack.kernel, stack.bias))):
        if isinstance(function, Shaped):
            activated = function(x)
        elif isinstance(stack.activation, keras.Layer):
            activated = _activations.make_layer(stack.activation, dtype=dtype)(x)
        else:
            activated = layers.Activation(function, dtype=dtype)(x)
        dense = layers.Dense(len(bias), dtype=dtype)
        weights.append((dense, [kernel, bias]))
        x = x + dense(activated) if stack.residual else dense(activated)
    return x
