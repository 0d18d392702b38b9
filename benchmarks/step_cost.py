"""Time the monitor, the guard, the noise and pruning beside their baselines, on one backend."""

import argparse
from functools import partial

import common
import keras
import numpy as np
from keras import layers

import keras_vanish as kv


def dense(depth, width):
    hidden = [layers.Dense(width, "relu", kernel_initializer="he_normal") for _ in range(depth)]
    return [keras.Input((784,)), *hidden]


def normalised():
    blocks = [[layers.Dense(128), layers.BatchNormalization(), layers.ReLU()] for _ in range(6)]
    return [keras.Input((784,)), *(layer for block in blocks for layer in block)]


def cnn():
    stack = [keras.Input((28, 28, 1))]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return [*stack, layers.Flatten()]


class Attention(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attend, self.norm = layers.MultiHeadAttention(4, 16), layers.LayerNormalization()
        self.expand, self.shrink = layers.Dense(256, "gelu"), layers.Dense(64)

    def call(self, x):
        x = self.norm(x + self.attend(x, x))
        return keras.ops.mean(x + self.shrink(self.expand(x)), 1)


def text(words, width, reader):
    return [keras.Input((40,), dtype="int32"), layers.Embedding(words, width), reader()]


# Each model's layers, and the steps in one timed epoch.
MODELS = {
    "small": (partial(dense, 2, 64), 600),
    "wide": (partial(dense, 3, 900), 60),
    "wide_odd": (partial(dense, 2, 1001), 60),
    "12x96": (partial(dense, 12, 96), 400),
    "5x768": (partial(dense, 5, 768), 70),
    "60x80": (partial(dense, 60, 80), 130),
    "batchnorm": (normalised, 300),
    "deep": (partial(dense, 100, 64), 60),
    "cnn": (cnn, 40),
    "lstm": (partial(text, 5000, 64, partial(layers.LSTM, 64)), 30),
    "attention": (partial(text, 5000, 64, Attention), 20),
    "embedding": (partial(text, 50_000, 64, layers.GlobalAveragePooling1D), 50),
    "wide_x10": (partial(dense, 3, 3200), 8),
}


class PerTensorNoise(keras.optimizers.Adam):
    """What a Keras user would write: one `keras.random.normal` for each gradient."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)
        self._track_variable(self.seeds.state)

    def apply(self, grads, trainable_variables=None):
        stddev = 0.1 * (1 + keras.ops.cast(self.iterations, "float32")) ** -0.275
        shapes = [v.shape for v in trainable_variables or self._trainable_variables]
        draws = [keras.random.normal(shape, stddev=stddev, seed=self.seeds) for shape in shapes]
        super().apply([draw + grad for draw, grad in zip(draws, grads)], trainable_variables)


class OptaxNoise(keras.optimizers.Adam):
    def apply(self, grads, trainable_variables=None):
        import jax
        import optax

        noise = optax.add_noise(
            0.01, 0.55, key=jax.random.fold_in(jax.random.key(0), self.iterations.value)
        )
        state = noise.init(grads)._replace(count=self.iterations.value)
        super().apply(noise.update(grads, state)[0], trainable_variables)


def setup(model_name, variant):
    model = keras.Sequential([*MODELS[model_name][0](), layers.Dense(10)])
    optimizers = {
        "noise": lambda: kv.optimizers.GradientNoise("adam"),
        "per-tensor": PerTensorNoise,
        "optax": OptaxNoise,
    }
    callbacks = {
        "monitor": [kv.callbacks.GradientMonitor],
        "guard": [kv.callbacks.TrainingGuard],
        "both": [kv.callbacks.GradientMonitor, kv.callbacks.TrainingGuard],
        "pruning": [kv.callbacks.MagnitudePruning],
    }
    model.compile(optimizers.get(variant, keras.optimizers.Adam)(), common.LOGITS)
    return model, [
        make(verbose=0) if variant != "pruning" else make() for make in callbacks.get(variant, [])
    ]


def data(model_name):
    random, rows = np.random.default_rng(0), 64 * MODELS[model_name][1]
    if model_name in ("lstm", "attention", "embedding"):
        x = random.integers(5000, size=(rows, 40), dtype="int32")
    else:
        x = random.standard_normal((rows, 28, 28, 1) if model_name == "cnn" else (rows, 784), "f")
    return {"x": x, "y": random.integers(10, size=rows), "batch_size": 64}


def main():
    variants = ["monitor", "guard", "both", "pruning", "noise", "per-tensor"]
    variants += ["optax"] * (keras.backend.backend() == "jax")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--variants", nargs="+", default=variants, choices=variants)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--verbose", type=int, default=0, help="1 shows Keras's progress bar")
    args = parser.parse_args()
    common.header(keras.backend.backend(), "plain", *args.variants)
    for name in args.models:
        setups = {variant: partial(setup, name, variant) for variant in ["plain", *args.variants]}
        results = common.race(setups, {**data(name), "verbose": args.verbose}, args.rounds)
        firsts = common.first_steps(setups, data(name), args.starts) if args.starts else {}
        first, (steps, memory) = firsts.get("plain", np.nan), results.pop("plain")
        cells = [f"{np.median(steps) * 1e3:.2f} ms, {first:.1f} s, {memory[-1]:.0f} MB"]
        for variant, (own_steps, own_memory) in results.items():
            # Pruning's cost comes in rounds, which a median would hide.
            ratio = (
                own_steps.sum() / steps.sum()
                if variant == "pruning"
                else np.median(own_steps / steps)
            )
            ratios = (ratio, firsts.get(variant, np.nan) / first, own_memory[-1] / memory[-1])
            cells.append(" / ".join(f"{value:.2f}" for value in ratios))

        common.row(name, *cells)


if __name__ == "__main__":
    main()
