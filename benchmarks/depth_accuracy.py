"""Test score against depth, for `kv.models.mlp` and for three textbook stacks."""

import time

import common
import keras
import matplotlib.pyplot as plt
from sklearn import datasets, metrics, model_selection, preprocessing

import keras_vanish as kv

RECIPES = {
    "default": {},
    "sigmoid": {"activation": "sigmoid", "normalization": None},
    "he_relu": {"normalization": None},
    "batchnorm": {"normalization": "before"},
    "residual": {},
    "tanh": {"activation": "tanh"},
    "gelu": {"activation": "gelu"},
    "shaped_sigmoid": {"activation": "sigmoid"},
}
STOCK = ("sigmoid", "he_relu", "batchnorm")


def friedman():
    x, y = datasets.make_friedman1(70_000, noise=1.0, random_state=0)
    x, y = preprocessing.scale(x), preprocessing.scale(y)
    return (x[:60_000], y[:60_000]), (x[60_000:], y[60_000:])


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    x, x_test, y, y_test = model_selection.train_test_split(x / 16, y, random_state=0)
    return (x, y), (x_test, y_test)


OWN_DATA = {"friedman": friedman, "digits": digits}


def score(recipe, depth, data, args):
    """Return test accuracy in percent, or 100 R^2 for regression."""
    (x, y), (x_test, y_test) = data
    regression = y.dtype.kind == "f"
    width, epochs = (32, 3) if depth >= 10_000 else (64, args.epochs)
    build = kv.models.residual_mlp if recipe == "residual" else kv.models.mlp
    model = build(
        x.shape[1:], 1 if regression else 10, depth, width, seed=args.seed, **RECIPES[recipe]
    )
    model.compile(args.optimizer, "mse" if regression else common.LOGITS)
    model.fit(x, y, batch_size=args.batch_size, epochs=epochs, verbose=0)
    out = model.predict(x_test, batch_size=500, verbose=0)
    return 100 * (metrics.r2_score(y_test, out) if regression else (out.argmax(1) == y_test).mean())


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--task", default="mnist", choices=["mnist", "fashion_mnist", *OWN_DATA])
    parser.add_argument("--recipes", nargs="+", default=["default", *STOCK], choices=list(RECIPES))
    depths = [2, 6, 7, 10, 20, 40, 100, 1000, 10_000]
    parser.add_argument("--depths", nargs="+", type=int, default=depths)
    parser.add_argument("--optimizer", default="adam")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", help="where to save a plot")
    args = parser.parse_args()
    data = OWN_DATA[args.task]() if args.task in OWN_DATA else common.images(args.data, args.task)
    common.header(f"{args.task}, {args.optimizer}", "depth", "score", "seconds")
    curves = {recipe: {} for recipe in args.recipes}
    for recipe, curve in curves.items():
        for depth in (d for d in args.depths if recipe not in STOCK or d <= 100):
            keras.utils.clear_session()
            started = time.perf_counter()
            curve[depth] = score(recipe, depth, data, args)
            common.row(recipe, depth, f"{curve[depth]:.1f}", f"{time.perf_counter() - started:.0f}")
    if args.figure:
        plot(curves, args.figure)


def plot(curves, path):
    labels = {"default": "kv.models.mlp", "he_relu": "He + ReLU", "batchnorm": "BatchNorm + ReLU"}
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for ax, title in zip(axes, ("Test accuracy against depth", "The top of the same plot")):
        for order, (recipe, curve) in enumerate(curves.items()):
            ax.plot(*zip(*curve.items()), "o-", label=labels.get(recipe, recipe), zorder=9 - order)
        ax.set(xscale="log", xlabel="hidden layers", ylabel="test accuracy (%)", title=title)
        ax.grid(alpha=0.3)
    axes[0].legend()
    best = max(max(curve.values()) for curve in curves.values())
    axes[1].set_ylim(best - 5, best + 0.5)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
