"""Time `compare` and the stopper beside what a Keras user would write, and follow memory."""

import time
from functools import partial

import common
import keras
import numpy as np
import step_cost
from sklearn.datasets import load_digits

import keras_vanish as kv


def with_stopper(model_name, stopper):
    model, _ = step_cost.setup(model_name, "plain")
    return model, [stopper("loss", patience=99, restore_best_weights=True)]


def stopping():
    common.header("PlateauStopping over EarlyStopping", "step")
    stoppers = {"ours": kv.callbacks.PlateauStopping, "stock": keras.callbacks.EarlyStopping}
    for name in ("small", "wide"):
        setups = {key: partial(with_stopper, name, stopper) for key, stopper in stoppers.items()}
        results = common.race(setups, step_cost.data(name), 10)
        common.row(name, f"{np.median(results['ours'][1] / results['stock'][1]):.2f}")


def memory():
    common.header("peak MB", "after 3,000 steps", "after 15,000")
    setups = {name: partial(step_cost.setup, "small", name) for name in ("plain", "monitor")}
    for name, (_, _, megabytes) in common.race(setups, step_cost.data("small"), 24).items():
        common.row(name, f"{megabytes[3]:.0f}", f"{megabytes[-1]:.0f}")


def build(activation):
    model = kv.models.mlp(64, 10, depth=3, activation=activation, normalization=None)
    model.compile("adam", common.LOGITS, metrics=["accuracy"])
    return model


def by_hand(variants, x, y, epochs, **options):
    for seed in range(3):
        for make in variants.values():
            keras.utils.set_random_seed(seed)
            make().fit(x, y, epochs=epochs, **options)


def comparing():
    x, y = load_digits(return_X_y=True)
    variants = {name: partial(build, name) for name in ("relu", "tanh")}
    seconds = {by_hand: 0.0, kv.compare: 0.0}
    build("relu").fit(x, y, verbose=0)
    for run in (by_hand, kv.compare, kv.compare, by_hand):
        started = time.perf_counter()
        run(variants, x / 16, y, epochs=10, validation_split=0.2, verbose=0)
        seconds[run] += (time.perf_counter() - started) / 2
    common.header("2 variants, 3 seeds", "seconds")
    for run, value in seconds.items():
        common.row(run.__name__, f"{value:.1f}")


if __name__ == "__main__":
    stopping()
    memory()
    # Last, because the others fork.
    comparing()
