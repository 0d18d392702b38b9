"""The default builders on scikit-learn's tables, as they come and standardised by hand.

Each seed holds out other rows, 30% of them. The error is the share of wrong classes, or for a
regression the share of the variance left.
"""

import argparse

import common
import keras
import numpy as np
from sklearn import datasets

import keras_vanish as kv

TABLES = ("wine", "breast_cancer", "iris", "digits", "diabetes")
EPOCHS, TRAIN_SHARE = 20, 0.7


def error(model, x, y, seed, by_hand):
    order = np.random.default_rng(seed).permutation(len(x))
    train, test = np.split(order, [int(TRAIN_SHARE * len(x))])
    if by_hand:
        deviation = x[train].std(0)
        x = (x - x[train].mean(0)) / np.where(deviation > 0, deviation, 1)
        # Frozen, the input layer passes these values on as they are.
        model.get_layer("standardise").trainable = False
    model.compile("adam", "mse" if y.dtype.kind == "f" else common.LOGITS)
    model.fit(x[train], y[train], epochs=EPOCHS, verbose=0)
    out = keras.ops.convert_to_numpy(model(x[test]))
    if y.dtype.kind == "f":
        return np.mean((out[:, 0] - y[test]) ** 2) / y[test].var()
    return np.mean(out.argmax(1) != y[test])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument("--builder", default="mlp", choices=["mlp", "residual_mlp"])
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    common.header("mean error in percent", "as it comes", "standardised by hand")
    for name in args.tables:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        outputs, errors = 1 if y.dtype.kind == "f" else int(y.max()) + 1, np.zeros((2, args.seeds))
        for by_hand, seed in np.ndindex(errors.shape):
            keras.utils.clear_session()
            keras.utils.set_random_seed(seed)
            model = getattr(kv.models, args.builder)(x.shape[1], outputs, seed=seed)
            errors[by_hand, seed] = error(model, x, y, seed, by_hand)
        common.row(name, *(f"{100 * mean:.1f}" for mean in errors.mean(1)))


if __name__ == "__main__":
    main()
