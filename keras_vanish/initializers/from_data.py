"""Layer-sequential unit-variance initialisation."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_vanish import _backend, _checks, _data, _seeds
from keras_vanish._backend import keras_internals
from keras_vanish.initializers.by_depth import orthogonal

# Layers that are linear in one kernel, up to a bias and an activation.
LINEAR_LAYERS = (
    layers.Dense,
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.Conv3DTranspose,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    layers.SeparableConv1D,
    layers.SeparableConv2D,
)
_ROWS, _MAX_VALUES = 1024, 2**20


def lsuv(model: keras.Model, x: Any, seed: int | None = None, center: bool = False) -> keras.Model:
    """Initialise a model in place, so that each layer's output has variance 1 on `x`.

    Every trainable Dense and convolutional layer gets an orthogonal kernel and a zero bias, and
    is then rescaled, in the order of the forward pass (Mishkin and Matas, arXiv 1511.06422). The
    variance is that before the layer's own activation.

    Args:
        model: Any Keras model.
        x: Inputs in any form that `fit` takes. At most 1,024 rows are used.
        seed: Makes the kernels repeatable.
        center: Also set each bias so that its unit has mean 0, which sigmoid layers need.

    Returns:
        `model`.
    """
    _checks.model(model, compiled=False)
    seed, center = _checks.seed(seed), _checks.flag("center", center)
    sample = _data.sample(model, x)
    if "x" in sample.non_finite:
        raise _checks.refusal("x", "finite", "NaN or infinity", "Impute or drop those rows.")
    rescale(model, sample, np.random.randint(2**30) if seed is None else seed, center)
    return model


def rescale(model: keras.Model, sample: _data.Sample, seed: int, center: bool) -> None:
    """Run LSUV in one forward pass: each layer is mended as the data reaches it."""
    rows = min(_ROWS, max(16, _MAX_VALUES // sample.width))
    x = _data.to_tensors(sample.take(slice(rows))[0])
    if not all(layer.built for layer in keras_internals.all_layers(model)):
        model(x)
    chosen = [
        layer
        for layer in keras_internals.all_layers(model)
        if isinstance(layer, LINEAR_LAYERS) and layer.trainable_weights
    ]
    if not chosen:
        rule = "a model with a trainable Dense or convolutional layer"
        raise _checks.refusal("model", rule, model, "Unfreeze one, or keep its initialisation.")
    done: set[int] = set()
    outside = _backend.trace_context()

    def mend_once(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
        if id(layer) not in done and _backend.trace_context() == outside:
            with _backend.replaced(layer, "activation", None):
                run = partial(call, *args, **kwargs)
                _mend(layer, run, _seeds.derive(seed, len(done)), center)
            done.add(id(layer))
        return call(*args, **kwargs)

    def adapt(call: Callable, inputs: Any, **_: Any) -> Any:
        return call(inputs, training=True)

    # A builder's model will standardise its inputs when it trains, so the kernels must suit that.
    adapting = [
        layer
        for layer in keras_internals.all_layers(model)
        if isinstance(layer, layers.Normalization) and keras_internals.takes_training(layer)
    ]
    before = [(layer, layer.get_weights()) for layer in (*chosen, *adapting)]
    try:
        with ExitStack() as stack:
            for layer in chosen:
                stack.enter_context(_backend.intercepted(layer, "call", partial(mend_once, layer)))
            for layer in adapting:
                stack.enter_context(_backend.intercepted(layer, "call", adapt))
            model(x)
    except BaseException:
        for layer, weights in before:
            layer.set_weights(weights)
        raise


def _mend(layer: keras.Layer, run: Callable, seed: int, center: bool) -> None:
    kernels = [weight for weight in layer.trainable_weights if len(weight.shape) > 1]
    for index, kernel in enumerate(kernels):
        shape = tuple(kernel.shape)
        value = orthogonal((math.prod(shape[:-1]), shape[-1]), seed + index).reshape(shape)
        kernel.assign(value)
    has_bias = layer.bias is not None and layer.bias.trainable
    if has_bias:
        layer.bias.assign(np.zeros(tuple(layer.bias.shape)))
    output = ops.convert_to_numpy(run()).astype("float64")
    if getattr(layer, "data_format", None) == "channels_first":
        output = np.moveaxis(output, 1, -1)
    output = output.reshape(-1, output.shape[-1])
    means = output.mean(0) if center and has_bias else np.zeros(output.shape[-1])
    deviation = (output - means).std()
    if not 0 < deviation < math.inf:
        rule = f"data that makes the output of layer {layer.name!r} vary"
        raise _checks.refusal("x", rule, f"deviation {deviation}", "Pass real, varied samples.")
    kernels[-1].assign(value / deviation)
    if has_bias:
        layer.bias.assign(-means / deviation)
