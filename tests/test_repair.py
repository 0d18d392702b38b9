import keras
import numpy as np
import pytest
from helpers import SPARSE, accuracy, digits, fit, numpy, same_arrays, stack
from keras import layers
from keras.initializers import Constant
from keras.optimizers import Adam
from sklearn.metrics import r2_score

import keras_vanish as kv

X, Y = digits()


def widths(model):
    return [tuple(w.shape) for w in model.weights if w.name == "kernel"]


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.keras")
    return keras.saving.load_model(tmp_path / "model.keras")


@pytest.mark.parametrize(
    ("build", "x", "word", "discards"),
    [
        (lambda: stack(6, "sigmoid", "sgd"), X, "ReLU", True),
        (lambda: stack(2, kernel_initializer="zeros"), X, "new weights", True),
        (lambda: stack(2, "tanh"), 50 * X + 2000, "Standardised", False),
        (lambda: stack(2), np.where(np.eye(600, 64) > 0, np.nan, X), "gaps", False),
        (lambda: stack(2, head="relu"), X, "softmax", False),
        (lambda: stack(2, optimizer=Adam(1.0)), X, "learning rate", False),
    ],
)
def test_a_sick_model_is_mended_and_the_original_is_untouched(build, x, word, discards, tmp_path):
    model = build()
    weights, config = model.get_weights(), model.get_config()
    result = kv.repair(model, x, Y, seed=0)
    assert result.before.findings and not result.after.findings
    assert word in result.changes[0].description and bool(result.discarded) == discards
    assert same_arrays(weights, model.get_weights()) and config == model.get_config()
    assert not model.optimizer.built and widths(result.model) == widths(model)
    mended = reloaded(result.model, tmp_path)
    fit(mended, (x, Y), epochs=20, batch_size=30)
    assert accuracy(mended, x, Y) > 0.9
    np.testing.assert_allclose(numpy(mended(x[:5])).sum(1), 1, rtol=1e-4)


def test_a_healthy_model_comes_back_as_an_equal_copy():
    model = stack(1, optimizer=Adam(0.01))
    fit(model, (X, Y))
    result = kv.repair(model, X, Y)
    assert result.changes == [] and result.model is not model
    for each in (model, result.model):
        fit(each, digits(32))
    assert same_arrays(model.get_weights(), result.model.get_weights())


def test_named_outputs_keep_their_names_and_units_and_frozen_layers_their_weights(tmp_path):
    inputs, frozen = (
        keras.Input((64,), name="pixels"),
        layers.Dense(48, "relu", trainable=False, name="base"),
    )
    hidden = layers.Dense(32, "relu", bias_initializer=Constant(-9))(frozen(inputs))
    model = keras.Model(
        [inputs],
        [layers.Dense(1, name="price")(hidden), layers.Dense(10, "softmax", name="digit")(hidden)],
    )
    model.compile(Adam(0.003), {"price": "mse", "digit": SPARSE}, metrics={"price": ["mae"]})
    y = {"price": 2e5 + 1e4 * X.sum(1), "digit": Y}
    result = kv.repair(model, {"pixels": X}, y)
    mended = reloaded(result.model, tmp_path)
    assert "price_mae" in fit(mended, ({"pixels": X}, y), epochs=25, batch_size=30).history
    assert r2_score(y["price"], mended.predict([X], verbose=0)[0]) > 0.3
    assert same_arrays(frozen.get_weights(), mended.get_layer("base").get_weights())
    assert "base" not in result.discarded and not mended.get_layer("base").trainable


class WithoutConfig(keras.Model):
    def __init__(self, hidden):
        super().__init__()
        self.hidden, self.head = hidden, layers.Dense(10, "softmax")

    def call(self, x):
        for layer in self.hidden:
            x = layer(x)
        return self.head(x)


def test_a_subclassed_model_gets_new_weights_and_a_wrapper():
    model = WithoutConfig([layers.Dense(24, "tanh", kernel_initializer="zeros") for _ in range(2)])
    model(X[:1])
    model.compile("adam", SPARSE)
    weights, result = model.get_weights(), kv.repair(model, 1000 * X, Y)
    fit(result.model, (1000 * X, Y), epochs=15, batch_size=30)
    assert accuracy(result.model, 1000 * X, Y) > 0.9 and same_arrays(weights, model.get_weights())


class WithDefaults(WithoutConfig):
    """Keras's automatic config would give a copy the default depth."""

    def __init__(self, depth=1):
        super().__init__([keras.Sequential([layers.Dense(24, "sigmoid")]) for _ in range(depth)])


def test_activations_that_cannot_be_swapped_get_weights_fitted_to_the_data():
    model = WithDefaults(depth=9)
    model.compile("adam", SPARSE)
    result = kv.repair(model, X, Y, seed=0)
    fit(result.model, (X, Y), epochs=15, batch_size=30)
    assert len(result.model.hidden) == 9 and not model.built
    assert "LSUV" in str(result) and accuracy(result.model, X, Y) > 0.7


def test_what_cannot_be_mended_is_said():
    model = keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(8),
            layers.Lambda(lambda h: keras.ops.stop_gradient(h)),
            layers.Dense(10, "softmax"),
        ]
    )
    model.compile("adam", SPARSE)
    result = kv.repair(model, X, Y)
    assert result.changes == [] and "Not repaired: disconnected" in str(result)


def test_nan_weights_are_drawn_again():
    model = stack(1)
    model.layers[0].kernel.assign(np.full((64, 24), np.nan))
    result = kv.repair(model, X, Y)
    assert result.before.findings[0].kind == "non_finite" and not result.after.findings
    assert model.layers[0].name in result.discarded


def test_skips_are_the_last_rung_and_keep_depth_and_widths():
    from keras_vanish import _data
    from keras_vanish.diagnosis.examination import Examination
    from keras_vanish.repairing import body, edit

    model = stack(6, "sigmoid", "sgd")
    exam = Examination(model, _data.sample(model, X, Y))
    *_, last = body.ladder(exam, is_slow=True)
    mended = edit.apply(last, exam)
    assert "skip connection around 5 layers" in last.changes[0].description
    fit(mended, (X, Y), epochs=8)
    assert widths(mended) == widths(model) and accuracy(mended, X, Y) > 0.85
