"""On MNIST: the ResNet, pruning, and what gradient noise costs a healthy network."""

import common
import keras
import numpy as np

import keras_vanish as kv


def accuracy(model, train, test, optimizer="adam", **options):
    model.compile(optimizer, common.LOGITS, metrics=["accuracy"])
    model.fit(*train, verbose=0, **options)
    return f"{100 * model.evaluate(*test, batch_size=200, verbose=0)[1]:.1f}"


def resnet(train, test):
    model = kv.models.resnet((28, 28), 10)
    score = accuracy(model, [part[:7000] for part in train], test, epochs=3)
    common.row("ResNet-20, 7,000 images, 3 epochs of batch 32", score)


def pruning(train, test):
    for sparsity, scope in ((0.0, "layer"), (0.9, "layer"), (0.9, "global")):
        model, prune = (
            kv.models.mlp((28, 28), 10, 3, 256),
            kv.callbacks.MagnitudePruning(sparsity, scope),
        )
        score = accuracy(model, train, test, epochs=8, batch_size=128, callbacks=[prune])
        zeros = np.concatenate([w.ravel() == 0 for w in model.get_weights() if w.ndim == 2]).mean()
        common.row(f"3 x 256, 8 epochs, {zeros:.0%} zeros by {scope}", score)


def noise(train, test):
    for name in ("adam", "sgd"):
        for eta in (0, 0.01, 0.3):
            inner = keras.optimizers.SGD(0.1) if name == "sgd" else name
            model = kv.models.mlp((28, 28), 10, 2, normalization=None, seed=0)
            optimizer = kv.optimizers.GradientNoise(inner, eta)
            score = accuracy(model, train, test, optimizer, epochs=3, batch_size=128)
            common.row(f"2 x 64, 3 epochs, {name}, eta {eta}", score)


def main():
    parts = {"resnet": resnet, "pruning": pruning, "noise": noise}
    parser = common.parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    data = common.images(args.data, standardise=False)
    common.header("run", "test accuracy")
    for part in args.parts:
        keras.utils.set_random_seed(args.seed)
        parts[part](*data)


if __name__ == "__main__":
    main()
