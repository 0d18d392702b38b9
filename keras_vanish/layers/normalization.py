"""The input layer of a builder's model."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import initializers, ops

from keras_vanish import _backend
from keras_vanish._backend import keras_internals
from keras_vanish.layers import _column_summary
from keras_vanish.layers._column_summary import LARGEST, Summary

# After this many shuffled rows, a mean and a deviation are good to about 1%.
_MIN_ROWS_TO_ADAPT = 2**14
# Counting stops here, so that twice the count still fits in 32 bits.
_MAX_COUNT = 2**29
# The value of `adapt_until` for statistics that training must leave alone.
_FIXED = -1
# Keras's layer holds the mean, the variance and a count.
_STOCK_VARIABLES = 3


# Keras files weights under the name of their layer's class. Under any other name, this layer
# could not load weights that were saved from a stock one.
@keras.saving.register_keras_serializable("keras_vanish")
class Normalization(keras.layers.Normalization):
    """Standardises each feature of the last axis, by statistics that it gathers in training.

    It adapts to the first 16,384 rows. A feature that then leaves its range, or only begins to
    vary, adapts until the rows so far have doubled. Ordered rows and features that start late are
    covered that way, and settled statistics cost next to nothing.

    A feature that has been constant gives 0, a sentinel such as -999999 is clipped, and values
    that are not finite are not counted. `adapt` or `trainable = False` fixes the statistics.

    >>> layer = Normalization()
    >>> x = np.array([[60_000, 0.001], [20_000, 0.003]], "float32")
    >>> ops.convert_to_numpy(layer(x, training=True)).round(3).tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """

    def __init__(self, **kwargs: Any) -> None:
        # Raw values need not fit in 16 bits, so the layer keeps out of mixed precision.
        policy = keras.dtype_policies.get(kwargs.pop("dtype", None))
        dtype = "float64" if policy.variable_dtype == "float64" else "float32"
        super().__init__(axis=-1, mean=None, variance=None, invert=False, dtype=dtype, **kwargs)

    def build(self, input_shape: tuple) -> None:
        super().build(input_shape)
        features, add = input_shape[-1], partial(self.add_weight, trainable=False)
        start = initializers.Constant(_MIN_ROWS_TO_ADAPT)
        self.adapt_until = add((features,), start, _backend.COUNTER_DTYPE, name="adapt_until")
        self.was_fitted = add((), "zeros", name="was_fitted")
        self.bounds = add((2, features), _in_each_column(-LARGEST, LARGEST), name="bounds")
        shape = (len(Summary()), features)
        self.column_summary = add(shape, _in_each_column(*Summary()), name="column_summary")

    @property
    def is_fixed(self) -> bool:
        """Whether the statistics came from `adapt` or from a stock layer's file, and so stay."""
        return self.built and bool((self.adapt_until.numpy() == _FIXED).all())

    def adapt(self, data: Any) -> None:
        """Set the mean and the variance as Keras's layer does. Training then leaves them alone."""
        super().adapt(data)
        self._keep_only_moments(is_fixed=True)

    def _keep_only_moments(self, is_fixed: bool) -> None:
        until = _FIXED if is_fixed else _MIN_ROWS_TO_ADAPT
        self.adapt_until.assign(np.full(self.adapt_until.shape, until))
        self.was_fitted.assign(0)
        self.bounds.assign(_in_each_column(-LARGEST, LARGEST)(self.bounds.shape, self.dtype))
        empty = _in_each_column(*Summary())(self.column_summary.shape, self.dtype)
        self.column_summary.assign(empty)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        x = ops.cast(inputs, self.compute_dtype)
        # A model whose `call` has no `training` argument passes None, even in `fit`.
        is_in_fit = training is not False and keras_internals.is_in_a_train_step()
        if (training or is_in_fit) and self.trainable:
            batch = _backend.whole_batch(ops.stop_gradient(x))
            mean, variance, bounds = self._update(batch, is_in_fit)
        else:
            mean, variance, bounds = _read(self.adapt_mean, self.adapt_variance, self.bounds)
        # Where there is no bound, an infinite input must stay infinite, or nobody would see it.
        bounds = ops.where(ops.abs(bounds) < LARGEST, bounds, bounds * np.inf)
        x = ops.minimum(ops.maximum(x, bounds[0]), bounds[1])
        # A constant feature has no scale, and no weight has learned what a change in it means.
        return (x - mean) / ops.where(variance > 0, ops.sqrt(variance), np.inf)

    def _update(self, batch: Any, is_in_fit: bool) -> tuple:
        """Take a batch in, and return the mean, the variance and the bounds."""
        variables = (self.adapt_mean, self.adapt_variance, self.bounds, self.column_summary)
        old, (count, until) = _read(*variables), _read(self.count, self.adapt_until)
        summary = Summary(*ops.unstack(old[-1]))
        rows = ops.reshape(batch, (-1, self.bounds.shape[1]))
        size = ops.cast(ops.shape(batch)[0], count.dtype)
        if is_in_fit:
            self.was_fitted.assign(1)
        else:
            # After `fit`, a direct call is no training but Monte Carlo dropout or the like.
            size = ops.where(self.was_fitted > 0, ops.zeros_like(size), size)
        total = ops.minimum(count + size, _MAX_COUNT)
        is_open = ops.logical_and(until != _FIXED, size > 0)
        is_news = ops.logical_and(is_open, _column_summary.has_moved(summary, rows))
        until = ops.where(is_news, ops.maximum(until, 2 * total), until)
        is_adapting = ops.logical_and(is_open, count < until)

        def adapted() -> tuple:
            share = ops.cast(size, rows.dtype) / ops.cast(total, rows.dtype)
            merged = _column_summary.merged(summary, rows, share)
            new = (*_column_summary.statistics(merged), ops.stack(list(merged)))
            return tuple(ops.where(is_adapting, *pair) for pair in zip(new, old))

        state = _backend.cond(ops.any(is_adapting), adapted, lambda: old)
        self.count.assign(total)
        self.adapt_until.assign(until)
        for variable, value in zip(variables, state):
            variable.assign(value)
        return state[:-1]

    def load_own_variables(self, store: Any) -> None:
        if not self.built or len(store.keys()) != _STOCK_VARIABLES:
            super().load_own_variables(store)
            return
        # From Keras's layer, or from a release before 0.4. The other weights may have been trained
        # with these statistics, so they stand, unless they are those of a new layer.
        mean, variance, count = (np.array(store[str(i)]) for i in range(_STOCK_VARIABLES))
        is_new = not (count or mean.any() or (variance != 1).any())
        self.adapt_mean.assign(mean)
        self.adapt_variance.assign(np.maximum(variance, keras.config.epsilon() ** 2))
        self.count.assign(count)
        self._keep_only_moments(is_fixed=not is_new)
        self.finalize_state()

    def get_config(self) -> dict[str, Any]:
        stock = ("axis", "invert", "mean", "variance")
        return {key: value for key, value in super().get_config().items() if key not in stock}


def _in_each_column(*values: float) -> Any:
    """Return an initializer that gives each row one of the values."""

    def initializer(shape: tuple, dtype: str) -> Any:
        return ops.convert_to_tensor(np.repeat(np.array(values, dtype)[:, None], shape[1], 1))

    return initializer


def _read(*variables: keras.Variable) -> tuple:
    """Return copies, because torch assigns in place."""
    return tuple(ops.convert_to_tensor(variable) + 0 for variable in variables)
