"""Time `compare` beside the loop of `fit` calls that a Keras user would write."""

import argparse
import time
from functools import partial

import common
import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits, make_classification

import keras_vanish as kv

ACTIVATIONS = ("relu", "tanh", "gelu")


def compiled(*stack):
    model = keras.Sequential([*stack, layers.Dense(10)])
    model.compile("adam", common.LOGITS, metrics=["accuracy"])
    return model


def dense(activation, inputs=64, depth=3, width=64):
    return compiled(
        keras.Input((inputs,)), *(layers.Dense(width, activation) for _ in range(depth))
    )


def convolutional(activation):
    convolutions = [layers.Conv2D(16, 3, padding="same", activation=activation) for _ in range(2)]
    image = [keras.Input((64,)), layers.Reshape((8, 8, 1))]
    return compiled(*image, *convolutions, layers.Flatten(), layers.Dropout(0.2))


def digits():
    x, y = load_digits(return_X_y=True)
    return (x / 16).astype("float32"), y


def table(rows):
    x, y = make_classification(rows, 40, n_informative=20, n_classes=10, random_state=0)
    return x.astype("float32"), y


# Name: the model, the data, the epochs and the seeds.
JOBS = {
    "3 x 64, digits, 20 epochs": (dense, digits, 20, 5),
    "6 x 128, 10,000 rows, 5 epochs": (
        partial(dense, inputs=40, depth=6, width=128),
        partial(table, 10_000),
        5,
        5,
    ),
    "CNN, digits, 10 epochs": (convolutional, digits, 10, 5),
    "3 x 512, 20,000 rows, 5 epochs": (
        partial(dense, inputs=40, width=512),
        partial(table, 20_000),
        5,
        2,
    ),
}


def by_hand(variants, x, y, seeds, **options):
    scores = {name: [] for name in variants}
    for seed in range(seeds):
        for name, make in variants.items():
            keras.utils.set_random_seed(seed)
            scores[name].append(make().fit(x, y, **options).history["val_accuracy"][-1])
    return list(scores.values())


def ours(*arguments, **options):
    runs = kv.compare(*arguments, **options).runs
    return [[run.curve[-1] for run in each] for each in runs.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", type=int, default=range(len(JOBS)))
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    dense("relu").fit(*digits(), verbose=0)
    common.header(keras.backend.backend(), "loop", "compare", "speed-up", "largest score gap")
    for name in (list(JOBS)[index] for index in args.jobs):
        build, data, epochs, seeds = JOBS[name]
        variants = {activation: partial(build, activation) for activation in ACTIVATIONS}
        options = {"seeds": seeds, "epochs": epochs, "validation_split": 0.2, "verbose": 0}
        seconds, scores = {by_hand: [], ours: []}, {}
        for index in range(args.rounds):
            for run in list(seconds)[:: -1 if index % 2 else 1]:
                keras.utils.clear_session()
                started = time.perf_counter()
                scores[run] = run(variants, *data(), **options)
                seconds[run].append(time.perf_counter() - started)
        loop, compared = map(np.mean, seconds.values())
        gap = np.abs(np.subtract(*scores.values())).max()
        common.row(
            name, f"{loop:.1f} s", f"{compared:.1f} s", f"{loop / compared:.2f}", f"{gap:.3f}"
        )


if __name__ == "__main__":
    main()
