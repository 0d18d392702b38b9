"""Our callbacks beside other people's code, and with faults of their own."""

import keras
import numpy as np
import pytest
from helpers import LOGITS, digits, fit, only_on, regression, same_arrays, stack, two_layers
from keras import layers
from keras.callbacks import LambdaCallback

import keras_vanish as kv
from keras_vanish._graph import source
from keras_vanish.callbacks import GradientMonitor, MagnitudePruning, PlateauStopping, TrainingGuard


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("make", "broken"),
    [
        (GradientMonitor, "keras_vanish._rules.curve.Curve.follow"),
        (GradientMonitor, "keras_vanish._rules.from_history.gradient_findings"),
        (lambda: GradientMonitor(sample=regression()[0]), "keras_vanish._measure.readings.signals"),
        (TrainingGuard, "keras_vanish._rules.curve.Curve.setback"),
        (lambda: PlateauStopping("loss"), "keras_vanish.callbacks._stop_rules.diverged"),
    ],
)
def test_a_fault_in_our_analysis_costs_one_warning_and_not_the_fit(make, broken, monkeypatch):
    monkeypatch.setattr(broken, lambda *args, **kwargs: 1 / 0)
    model, twin, callback = two_layers(), two_layers(), make()
    with pytest.warns(UserWarning, match="ZeroDivisionError.*Training goes on") as caught:
        losses = fit(model, regression(), callback, epochs=3).history["loss"]
    assert losses == fit(twin, regression(), epochs=3).history["loss"] and len(caught) == 1
    assert same_arrays(model.weights, twin.weights)
    assert not isinstance(callback, GradientMonitor) or callback.history.epochs == [0, 1, 2]


@pytest.mark.any_backend
def test_an_array_among_a_layers_arguments_can_be_written():
    layer = layers.Dense(2, bias_initializer=keras.initializers.Constant(np.array([0.5, 1.5])))
    assert "[0.5, 1.5]" in source.arguments(layer)[0]["bias_initializer"]


class RowCounter(keras.Layer):
    def __init__(self):
        super().__init__()
        self.note = set().add

    def call(self, x):
        self.note(x.shape[0])
        return x


def test_no_pass_is_larger_than_the_users_batch_and_a_generator_is_spared():
    x, y = digits(600)
    model = keras.Sequential([keras.Input((64,)), counter := RowCounter(), layers.Dense(10)])
    model.compile("sgd", LOGITS)
    rows = (x[start : start + 20] for start in range(0, 600, 20))
    monitor, stopper = GradientMonitor(sample=rows), PlateauStopping("loss", 1, 0.9, verbose=0)
    # To learn a model's shapes, Keras first calls it on batches of its own invention.
    begin = keras.callbacks.LambdaCallback(on_train_begin=lambda _: counter.note.__self__.clear())
    fit(model, (x[:240], y[:240]), begin, monitor, stopper, batch_size=12, epochs=3)
    assert "constant" in monitor.report().reason and "not compared" not in stopper.message
    assert max(counter.note.__self__ - {None}) == 12
    # Seven batches hold 128 rows.
    assert len(list(rows)) == 23


def test_a_model_that_is_compiled_again_is_followed():
    def train(*callbacks):
        def swap(epoch, logs):
            if epoch == 1:
                model.layers[0].trainable, model.layers[1].trainable = True, False
                model.compile(keras.optimizers.SGD(0.1, 0.5), LOGITS)
                model.optimizer.build(model.trainable_variables)
                model.test_on_batch(*digits(8))
                model.reset_metrics()
                model.make_train_function()

        keras.utils.set_random_seed(0)
        model = stack(2, head="linear")
        model.layers[0].trainable = False
        model.compile("sgd", LOGITS)
        fit(model, digits(96), LambdaCallback(on_epoch_begin=swap), *callbacks, epochs=3)
        return model

    monitor, guard = GradientMonitor(per_step=True, sample=digits(16)[0]), TrainingGuard()
    for found, expected in zip(train(monitor, guard).get_weights(), train().get_weights()):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    was_trained = [[False, True, True], [True, False, True], [True, False, True]]
    assert (monitor.history.norms > 0).tolist() == was_trained and not guard.events
    assert monitor.history.step_norms.shape == (36, 3)
    assert "disconnected" not in [finding.kind for finding in monitor.report().findings]
    pruned = train(MagnitudePruning(0.5, end_epoch=2))
    assert [np.mean(pruned.layers[i].kernel.numpy() == 0) for i in (0, 2)] == [0.5, 0.5]


@pytest.mark.any_backend
def test_a_batch_hook_that_appears_late_is_called():
    seen, late = [], keras.callbacks.Callback()
    late.on_epoch_begin = lambda *_: setattr(late, "on_batch_end", lambda b, logs: seen.append(b))
    fit(two_layers(), regression(), late, TrainingGuard())
    assert sorted(seen) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.any_backend
def test_fit_is_seen_through_the_wrapper_of_a_tracker(monkeypatch):
    stock = keras.Model.fit

    def fit(self, *args, **kwargs):
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(keras.Model, "fit", fit)
    two_layers().fit(*regression(), verbose=0, callbacks=[monitor := GradientMonitor()])
    assert monitor.history.epochs == [0]


@only_on("tensorflow", "jax")
def test_the_scales_of_float8_are_no_gradients():
    norms = []
    for mode in (None, "float8"):
        model, monitor = two_layers(), kv.callbacks.GradientMonitor()
        if mode:
            model.quantize(mode)
        model.compile(keras.optimizers.SGD(0.0), "mse")
        fit(model, regression(), monitor, batch_size=32, epochs=3)
        norms.append(monitor.history.norms[-1])
    np.testing.assert_allclose(*norms, rtol=0.3)
