"""Table 1 of Neelakantan et al. 2015: 20 layers of 50 ReLUs on MNIST, with and without noise."""

import common
import keras
import numpy as np

import keras_vanish as kv

STARTS = {
    "small": keras.initializers.RandomNormal(0, 0.1),
    "he": "he_normal",
    "zero": "zeros",
}


def train(start, noisy, rate, seed, data, args):
    """Return the test accuracy after the last epoch."""
    (x, y), test = data
    model = kv.models.mlp(784, 10, 20, 50, initializer=STARTS[start], normalization=None, seed=seed)
    optimizer = keras.optimizers.SGD(rate, global_clipnorm=10.0)
    if noisy:
        optimizer = kv.optimizers.GradientNoise(optimizer, eta=0.01, seed=seed)
    model.compile(optimizer, common.LOGITS, metrics=["accuracy"], steps_per_execution=100)
    model.fit(x, y, args.batch_size, args.epochs, verbose=0)
    return 100 * model.evaluate(*test, batch_size=200, verbose=0)[1]


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--starts", nargs="+", default=list(STARTS), choices=list(STARTS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=35)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--pixel-range", type=float, default=1.0, help="pixels run from 0 to this")
    parser.add_argument("--plain-only", action="store_true")
    args = parser.parse_args()
    pairs = common.images(args.data, standardise=False)
    data = [(args.pixel_range * x.reshape(-1, 784), y) for x, y in pairs]
    common.header("start", "noise", "best / mean", "runs at rate 0.1", "runs at rate 0.01")
    for start in args.starts:
        for noisy in (False,) if args.plain_only else (False, True):
            scores = np.array(
                [
                    [train(start, noisy, rate, seed, data, args) for seed in range(args.seeds)]
                    for rate in (0.1, 0.01)
                ]
            )
            summary = f"{scores.max():.1f} / {scores.mean():.1f}"
            common.row(start, noisy, summary, *scores.round(1).tolist())


if __name__ == "__main__":
    main()
