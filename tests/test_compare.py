import keras
import numpy as np
import pytest
from helpers import Crash, digits, only_on, regression, same_arrays, stack, two_layers
from keras import layers

import keras_vanish as kv
from keras_vanish._compare import data


def test_variants_share_weights_and_batches_and_seeds_differ():
    starts = []

    def build(*extra):
        model = keras.Sequential([keras.Input((4,)), *extra, layers.Dense(5), layers.Dense(2)])
        model.compile("sgd", "mse")
        return model

    class Start(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            starts.append(self.model.get_weights())

    # The idle dropout takes a seed, which would shift every later layer's weights.
    variants = {"plain": build, "dropout": lambda: build(layers.Dropout(1e-9))}
    result = kv.compare(
        variants, *regression(), epochs=2, seeds=2, batch_size=8, callbacks=[Start()]
    )
    assert same_arrays(*starts[:2]) and not same_arrays(starts[0], starts[2])
    plain, dropout = ([run.curve for run in runs] for runs in result.runs.values())
    np.testing.assert_allclose(plain, dropout, rtol=1e-5)
    scores, row = [curve[-1] for curve in plain], result.table[0]
    assert (row["best"], row["mean"]) == (min(scores), np.mean(scores))
    assert row["spread"] == pytest.approx(abs(scores[0] - scores[1]) / 2**0.5)


def test_weights_set_by_the_variant_are_kept():
    def build():
        model = two_layers(keras.optimizers.SGD(0.0))
        model.set_weights([np.zeros_like(w) for w in model.get_weights()])
        return model

    x, y = regression()
    result = kv.compare({"zeros": build}, x.tolist(), y.tolist(), epochs=1, seeds=1, verbose=0)
    assert result.table[0]["best"] == pytest.approx(np.mean(y**2))


@pytest.mark.any_backend
def test_a_diverged_variant_is_a_row(tmp_path):
    def build(rate):
        model = stack(2)
        model.compile(keras.optimizers.SGD(rate), model.loss, metrics=["accuracy"])
        return model

    variants = {"_sound": lambda: build(0.1), "<b>$wild[/b]": lambda: build(1e30)}
    result = kv.compare(variants, *digits(200), epochs=3, seeds=[5], validation_split=0.2)
    assert result.monitor == "val_accuracy" and result.higher_is_better
    assert [row["diverged"] for row in result.table] == [0, 1] and np.isnan(result.table[1]["mean"])
    assert "<b>$wild[/b]" in repr(result) and "&lt;b&gt;" in result._repr_html_()
    result.plot()[0].figure.savefig(tmp_path / "plot.png")


def test_ctrl_c_keeps_the_finished_runs():
    crash = Crash(-1, batch=0)

    class Arm(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            crash.at = (0, 0)

    result = kv.compare({"a": two_layers, "b": two_layers}, *regression(), callbacks=[Arm(), crash])
    assert result.interrupted and [(row["variant"], row["runs"]) for row in result.table] == [
        ("a", 1)
    ]


def noisy(rate=0.2, extra=()):
    hidden = [layers.Dense(6), layers.BatchNormalization(), layers.Dropout(rate), *extra]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=[keras.metrics.MeanAbsoluteError()])
    return model


class Projection(keras.Layer):
    """Holds a random constant, which a compiled step would keep."""

    def __init__(self):
        super().__init__()
        self.scale = np.random.rand(6).astype("float32")

    def call(self, x):
        return keras.ops.multiply(x, self.scale)


class HalvesTheRate(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate.numpy()) / 2


@pytest.mark.parametrize(
    "make",
    [noisy, lambda: noisy(np.random.rand()), lambda: noisy(extra=[Projection()])],
    ids=["alike", "random rate", "random constant"],
)
def test_runs_are_those_of_separate_fits(make):
    options = {"epochs": 3, "batch_size": 4, "validation_split": 0.1, "verbose": 0}
    options["callbacks"], rows = [HalvesTheRate()], regression(50)
    result = kv.compare({"a": make}, *rows, seeds=[3, 4], **options)
    keras.utils.set_random_seed(4)
    model = make()
    keras.utils.set_random_seed(4)
    for name, values in model.fit(*rows, **options).history.items():
        np.testing.assert_allclose(result.runs["a"][1].history[name], values, rtol=1e-3)


@only_on("jax", "tensorflow")
def test_each_variant_is_traced_once():
    def loss(y, out):
        calls.append(1)
        return (y - out) ** 2

    def make():
        model = kv.models.mlp(4, 2, depth=8, width=4, dropout=0.1)
        model.compile(kv.optimizers.GradientNoise("adam"), loss, metrics=["mae"])
        return model

    counts = []
    for seeds in (1, 3):
        calls = []
        kv.compare({"a": make}, *regression(), epochs=1, seeds=seeds, verbose=0)
        counts.append(len(calls))
    assert counts[0] == counts[1]


@only_on("tensorflow")
def test_a_step_that_holds_the_global_seed_is_traced_for_each_seed():
    import tensorflow as tf

    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
        model.compile("sgd", lambda y, out: 0 * out + tf.random.uniform(()))
        return model

    first, second = kv.compare({"a": make}, *regression(), 1, 2, verbose=0).runs["a"]
    assert first.curve != second.curve


class Reshuffled(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order, self.random = x, y, np.arange(32), np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.random.shuffle(self.order)


def pipeline(*arrays):
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices(arrays).shuffle(32).batch(8)
    return rows.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y)).prefetch(1)


def loader(*arrays):
    import torch

    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays))
    return torch.utils.data.DataLoader(rows, 8, shuffle=True, generator=torch.Generator())


@pytest.mark.parametrize(
    "kind", [Reshuffled, pipeline, pytest.param(loader, marks=only_on("torch"))]
)
def test_identical_variants_see_the_same_batches_of_a_dataset_that_shuffles(kind):
    variants = {"a": two_layers, "b": two_layers}
    result = kv.compare(variants, kind(*regression()), epochs=3, seeds=1, shuffle=False, verbose=0)
    assert result.runs["a"][0].curve == result.runs["b"][0].curve


@pytest.mark.any_backend
def test_a_reseeded_pipeline_still_reshuffles_and_keeps_a_fixed_split():
    import tensorflow as tf

    fixed = tf.data.Dataset.range(40).shuffle(40, reshuffle_each_iteration=False)
    train, held_out = fixed.take(30).shuffle(30).batch(30), set(fixed.skip(30).as_numpy_iterator())
    copies = [data.fresh(train, seed) for seed in (0, 0, 1)]
    first, again, other = ([list(next(iter(c)).numpy()) for _ in range(2)] for c in copies)
    assert first == again != other and first[0] != first[1] and not held_out & set(first[0])


@pytest.mark.parametrize("part", ["model", "layer", "optimizer", "frozen layer"])
@pytest.mark.any_backend
def test_sharing_is_refused_unless_it_is_frozen(part):
    model, optimizer = two_layers(), keras.optimizers.Adam()
    base = keras.Sequential([layers.Dense(3), layers.Dropout(0.5)])
    base.trainable = part == "layer"

    def make():
        if part in ("model", "optimizer"):
            return model if part == "model" else two_layers(optimizer)
        whole = keras.Sequential([keras.Input((4,)), base, layers.Dense(2)])
        whole.compile("sgd", "mse")
        return whole

    if part == "frozen layer":
        runs = kv.compare({"a": make, "b": make}, *regression(), 2, 1, verbose=0).runs
        assert runs["a"][0].curve == runs["b"][0].curve
    else:
        with pytest.raises(ValueError, match="makes a new model, new layers and a new optimizer"):
            kv.compare({"a": make}, *regression(), seeds=1)


@pytest.mark.any_backend
def test_validation_every_second_epoch_still_scores_the_last_one():
    options = {"validation_data": regression(8), "validation_freq": 2, "verbose": 0}
    result = kv.compare({"a": two_layers}, *regression(), 5, 1, **options)
    (run,) = result.runs["a"]
    assert (result.monitor, run.epochs) == ("val_loss", [1, 3, 4])
    assert run.curve == run.history["val_loss"]
    assert list(result.plot()[0].lines[0].get_xdata()) == [2, 4, 5]


def test_a_finite_blow_up_is_diverged():
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
        model.compile(keras.optimizers.SGD(2.5), "mse")
        return model

    (run,) = kv.compare({"a": make}, *regression(), 3, 1, batch_size=4, verbose=0).runs["a"]
    assert run.diverged and len(run.curve) == 1 and np.isfinite(run.curve[0])


@pytest.mark.any_backend
def test_an_error_in_one_variant_keeps_the_others():
    variants = {"good": two_layers, "wrong shape": lambda: stack(1)}
    with pytest.warns(UserWarning, match="'wrong shape' failed at seed 0"):
        result = kv.compare(variants, *regression(), epochs=1, seeds=2, verbose=0)
    assert [row["runs"] for row in result.table] == [2] and "wrong shape failed" in repr(result)
    with pytest.raises(TypeError, match="batchsize"):
        kv.compare(variants, *regression(), batchsize=8, verbose=0)
