"""What every builder shares: the input, its noise and scale, and the output layer."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_vanish import _activations, _checks, _memory
from keras_vanish.layers import Dense, Normalization
from keras_vanish.layers._recipe import Recipe


class Frame:
    """Checks the arguments around a network's body, and then assembles the model."""

    def __init__(
        self,
        input_shape: int | Sequence[int],
        outputs: int,
        output_activation: Any,
        input_noise: float,
        name: str | None,
    ) -> None:
        sides = input_shape if isinstance(input_shape, Sequence) else (input_shape,)
        try:
            self.input_shape = tuple(_checks.integer("side", side, 1) for side in sides)
        except ValueError:
            self.input_shape = ()
        if not self.input_shape:
            rule = "positive integers, without the batch axis"
            raise _checks.refusal("input_shape", rule, input_shape, "Try input_shape=x.shape[1:].")
        if not isinstance(name, str | None):
            raise _checks.refusal("name", "a string or None", name, "Try name='encoder'.")
        self.outputs = _checks.integer("outputs", outputs, 10)
        self.output_activation = _activations.check(output_activation, "output_activation")
        self.input_noise = _checks.number("input_noise", input_noise, 0.1)
        if self.input_noise > 1:
            rule = "at most 1, the limit of Keras's GaussianNoise"
            raise _checks.refusal("input_noise", rule, input_noise, "Standardise the inputs first.")
        self.name = name

    def check_size(self, depth: int, width: Any, body: int, units: int, ends: tuple) -> None:
        """`body` and `ends` count the weights of the hidden layers, and of the first and last."""
        sizes: dict[str, Any] = {"depth": depth, "width": width}
        culprit = "width" if depth < np.max(width) else "depth"
        if max(ends) > body and np.max(width) < max(math.prod(self.input_shape), self.outputs):
            culprit = "input_shape" if ends[0] > ends[1] else "outputs"
        sizes.update(input_shape=self.input_shape, outputs=self.outputs)
        units += math.prod(self.input_shape) + self.outputs
        _memory.check_size({culprit: sizes.pop(culprit), **sizes}, body + sum(ends), units)

    def assemble(
        self, shaping: list, body: list[keras.Layer], recipe: Recipe, head_gain: float = 1.0
    ) -> keras.Model:
        """`shaping` holds the layers that bring the input into the shape that `body` takes."""
        initializer, noise_seed = recipe.kernel_initializer("linear"), next(recipe.seeds)
        if head_gain != 1:
            initializer = keras.initializers.VarianceScaling(
                head_gain**2, "fan_avg", seed=next(recipe.seeds)
            )
        front = list(shaping)
        if recipe.normalization == "auto":
            front.append(Normalization(name="standardise"))
        if self.input_noise:
            # On raw values, the noise would erase a column whose unit makes it small.
            front.append(layers.GaussianNoise(self.input_noise, noise_seed, name="input_noise"))
        # Under mixed precision the output, and so the loss, stays in float32.
        options = {"dtype": keras.config.dtype_policy().variable_dtype}
        activation = self.output_activation
        is_layer = activation == "prelu" or isinstance(activation, keras.Layer)
        fused = None if is_layer else activation
        head = [
            Dense(self.outputs, fused, kernel_initializer=initializer, name="output", **options)
        ]
        if is_layer:
            head.append(_activations.make_layer(activation, name="output_act", **options))
        chain = [keras.Input(self.input_shape), *front, *body, *head]
        return keras.Sequential(chain, name=self.name)


def check_stock_count(depth: int, layers_per_depth: float, remedy: str) -> None:
    """Refuse a chain that Keras, which walks it recursively, could not build."""
    most = int((sys.getrecursionlimit() - 90) / layers_per_depth)
    if depth > most:
        rule = f"at most {most} with these options, or Keras passes Python's recursion limit"
        raise _checks.refusal("depth", rule, depth, remedy)
