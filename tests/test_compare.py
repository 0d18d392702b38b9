import keras
import numpy as np
import pytest
from helpers import Crash, digits, regression, same_arrays, stack, two_layers
from keras import layers

import keras_vanish as kv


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
