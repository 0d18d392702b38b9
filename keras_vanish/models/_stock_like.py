"""The two ends of a builder's model. Each is saved as the stock layer that it extends.

Both add something to training only, so a file loads without this package and predicts the same.
Keras writes a class's module and name into the file, which is why they carry their parents'.
"""

from typing import Any

import keras
from keras import ops

from keras_vanish.models import _logits

# After this many rows the statistics are good to about 1%, and stay as they are.
_ROWS_TO_ADAPT = 2**14
# Both are shares of a variance. A lower floor cost half a point on MNIST.
_NOTICEABLE, _FLOOR = 0.01, 0.5


class Normalization(keras.layers.Normalization):
    """Adapts itself to the first rows that it is trained on, however they are batched."""

    __module__ = "keras.layers"

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        x = ops.convert_to_tensor(inputs, self.compute_dtype)
        variables = (self.adapt_mean, self.adapt_variance, self.count)
        state = tuple(variable.value + 0 for variable in variables)
        if training and self.trainable:
            rows, old = ops.reshape(ops.stop_gradient(x), (-1, x.shape[-1])), state
            state = ops.cond(old[2] < _ROWS_TO_ADAPT, lambda: _merged(rows, *old), lambda: old)
            for variable, value in zip(variables, state):
                variable.assign(value)
        return (x - state[0]) / ops.maximum(ops.sqrt(state[1]), keras.config.epsilon())


def _merged(rows: Any, mean: Any, variance: Any, count: Any) -> tuple:
    """Return the mean, variance and count of the earlier rows together with these."""
    size = ops.cast(ops.shape(rows)[0], count.dtype)
    share = ops.cast(size, rows.dtype) / ops.cast(count + size, rows.dtype)
    new_mean = mean + share * (ops.mean(rows, 0) - mean)
    squares = ops.square(rows - new_mean)
    spread = share * ops.mean(squares, 0) + (1 - share) * (variance + ops.square(new_mean - mean))
    # A pixel that is rarely lit has next to no variance, and would be huge when it is. So a
    # quiet feature also gets a part of the typical deviation of the values that do deviate.
    deviates = squares > _NOTICEABLE * spread
    logs = ops.sum(ops.log(ops.where(deviates, squares, 1)))
    many = ops.sum(ops.cast(deviates, rows.dtype))
    typical = ops.where(many > 0, ops.exp(logs / ops.maximum(many, 1)), 0)
    floor = ops.where(spread < typical, _FLOOR * typical, 0)
    new = (new_mean, spread + share * floor, count + size)
    is_finite = ops.all(ops.isfinite(spread))
    return tuple(ops.where(is_finite, a, b) for a, b in zip(new, (mean, variance, count)))


class Dense(keras.layers.Dense):
    """An output layer that refuses to be trained by a loss that takes its logits for probabilities.

    The check is here, and not in `compile`, so that it holds in any graph that ends in this layer.
    """

    __module__ = "keras.layers"

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if self.activation is keras.activations.linear:
            _logits.check_loss(self, bool(training))
        return super().call(inputs)
