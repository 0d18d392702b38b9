"""Small models and independent calculations that the tests share."""

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.datasets import load_digits

BACKEND = keras.backend.backend()
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SPARSE = "sparse_categorical_crossentropy"
numpy = keras.ops.convert_to_numpy


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"concerns {backends} only")


def digits(rows=600):
    x, y = load_digits(return_X_y=True)
    return (x[:rows] / 16).astype("float32"), y[:rows]


def regression(rows=32):
    random = np.random.default_rng(0)
    return random.normal(size=(rows, 4)).astype("f"), random.normal(size=(rows, 2)).astype("f")


def two_layers(optimizer="sgd", dtype=None, width=5, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(width, "tanh", name="a", dtype=dtype),
            layers.Dense(2, name="b", dtype=dtype),
        ]
    )
    model.compile(optimizer, "mse", **options)
    return model


def backprop(weights, x, y):
    """Gradients of `two_layers` under mean squared error, worked out by hand in float64."""
    w1, b1, w2, b2 = (w.astype("float64") for w in weights)
    hidden = np.tanh(x @ w1 + b1)
    outer = 2 * (hidden @ w2 + b2 - y) / y.size
    inner = outer @ w2.T * (1 - hidden**2)
    return [x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]


def layer_norms(grads):
    return np.array([np.hypot(*map(np.linalg.norm, grads[i : i + 2])) for i in (0, 2)])


def stack(depth, activation="relu", optimizer="adam", head="softmax", width=24, **options):
    """A stock classifier for `digits`."""
    hidden = [layers.Dense(width, activation, **options) for _ in range(depth)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, head)])
    model.compile(optimizer, LOGITS if head == "linear" else SPARSE)
    return model


def fit(model, data, *callbacks, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, **options}
    return model.fit(*data, callbacks=list(callbacks), **options)


def same_arrays(first, second):
    return len(first) == len(second) and all(
        np.array_equal(numpy(a), numpy(b), equal_nan=True) for a, b in zip(first, second)
    )


def accuracy(model, x, y):
    return np.mean(model.predict(x, batch_size=len(y), verbose=0).argmax(-1) == y)


class Crash(keras.callbacks.Callback):
    """Raises in the middle of an epoch, as the given batch begins."""

    def __init__(self, epoch, batch=2, error=KeyboardInterrupt):
        super().__init__()
        self.at, self.error = (epoch, batch), error

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.at:
            raise self.error
