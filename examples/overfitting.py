"""Early stopping, noisy samples and pruning against overfitting, on digits with wrong labels.

Pass --quick for a small run.
"""

import sys

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

import keras_vanish as kv

epochs = 12 if "--quick" in sys.argv else 80
keras.utils.set_random_seed(0)
x, y = shuffle(*load_digits(return_X_y=True), random_state=0)
(x, x_val, x_test), (y, y_val, y_test) = (np.split(a, [600, 900]) for a in (x / 16, y))
y[:180] = np.random.default_rng(0).integers(10, size=180)

remedies = {
    "none": ({}, []),
    "early stopping": ({}, [kv.callbacks.PlateauStopping()]),
    "noisy samples": ({"input_noise": 0.8}, []),
    "pruning to 95%": ({}, [kv.callbacks.MagnitudePruning(0.95)]),
}
for name, (options, callbacks) in remedies.items():
    model = kv.models.mlp(64, 10, depth=2, width=128, seed=0, **options)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    model.fit(x, y, epochs=epochs, validation_data=(x_val, y_val), callbacks=callbacks, verbose=0)
    train, test = (model.evaluate(*pair, verbose=0)[1] for pair in ((x, y), (x_test, y_test)))
    print(f"{name:15} {train:.1%} on the training set, {test:.1%} on the test set")
