"""The guard in a real `fit`. A run without the bad batch is the independent value."""

import pickle

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    LOGITS,
    Crash,
    accuracy,
    digits,
    fit,
    numpy,
    only_on,
    regression,
    same_arrays,
    stack,
)
from keras import layers, ops
from keras.optimizers import SGD, Adam

import keras_vanish as kv
from keras_vanish._backend import norm_blocks
from keras_vanish._fit.gate import Gate
from keras_vanish.callbacks import GradientMonitor, TrainingGuard


def network(optimizer=Adam, make=None, **options):
    keras.utils.set_random_seed(0)
    inside = [layers.Dense(8, name="a"), layers.BatchNormalization(), layers.ReLU()]
    inside += [layers.Dropout(0.2, seed=1), layers.Dense(10, name="b")]
    model = make(inside) if make else keras.Sequential([keras.Input((64,)), *inside])
    model.compile(optimizer(), LOGITS, metrics=["accuracy"], **options)
    return model


def state(model):
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def spoiled(batches, value, rows=96):
    """Return data with one bad value in each of these batches of 8, and the data without them."""
    x, y = digits(rows)
    is_clean = ~np.isin(np.arange(rows) // 8, batches)
    bad = x.copy()
    bad[8 * np.array(batches) + 1, 20] = value
    return (bad, y), (x[is_clean], y[is_clean])


def assert_alike(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


class OwnStep(keras.Model):
    def __init__(self, inside):
        super().__init__()
        self.body = keras.Sequential(inside)

    def call(self, x, training=False):
        return self.body(x, training=training)

    def train_step(self, *args):
        return super().train_step(*args)


def widened(inside):
    """TensorFlow holds a large model's update back, and undoes a small one's."""
    wide = [layers.Dense(2**14, name="a"), layers.Dense(8)]
    return keras.Sequential([keras.Input((64,)), *wide, *inside[1:]])


def heavy_ball(**options):
    # Adam would blow up the rounding errors in the bias before BatchNormalization.
    return lambda: SGD(0.05, 0.9, **options)


CANNOT_GROUP = BACKEND == "torch" and keras.__version__.startswith("3.12.")
SETTINGS = {
    "plain": {},
    "grouped": {"steps_per_execution": 1 if CANNOT_GROUP else 5},
    "eager": {"run_eagerly": True},
    "xla": {"jit_compile": BACKEND != "torch"},
    "large": {"make": widened},
    "unbuilt": {"make": keras.Sequential},
    "own_step": {"make": OwnStep},
    "accumulation": {"optimizer": heavy_ball(gradient_accumulation_steps=3, use_ema=True)},
    "scaled": {"optimizer": lambda: keras.optimizers.LossScaleOptimizer(heavy_ball()())},
    "noise": {"optimizer": lambda: kv.optimizers.GradientNoise(heavy_ball()(), 1e-4, seed=0)},
}


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(name, marks=[pytest.mark.in_step] * (name in ("eager", "grouped", "own_step")))
        for name in SETTINGS
    ],
)
def test_a_bad_batch_leaves_no_trace(setting):
    options = {"optimizer": heavy_ball(), **SETTINGS[setting]}
    (x, y), clean = spoiled([0, 3, 6, 11], np.nan)
    x[25, 20], x[49, 20] = np.inf, -1e30
    model, guard = network(**options), TrainingGuard(verbose=0)
    logs = fit(model, (x, y), guard, keras.callbacks.TerminateOnNaN(), epochs=2).history
    twin = network(**options)
    expected = fit(twin, clean, epochs=2).history
    assert_alike(state(model), state(twin))
    assert_alike(*([found["loss"], found["accuracy"]] for found in (logs, expected)))
    assert [(e.step, e.epoch, e.batch, e.kind, e.action) for e in guard.events] == [
        (12 * epoch + batch, epoch, batch, "non_finite", "skipped")
        for epoch in (0, 1)
        for batch in (0, 3, 6, 11)
    ]
    assert guard.events[0].layer == "a" and guard.events[0].learning_rate == pytest.approx(0.05)


def test_a_healthy_run_is_the_same_to_the_last_bit(capsys):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model = stack(2, head="linear")
        return model, fit(model, digits(200), *callbacks, epochs=6).history["loss"]

    guard = TrainingGuard()
    (model, losses), (twin, expected) = train(guard, GradientMonitor()), train()
    assert same_arrays(state(model), state(twin)) and losses == expected
    assert not guard.events and guard.stopped is None and not capsys.readouterr().out
    assert vars(model).keys() == vars(twin).keys() and "assign" not in vars(keras.Variable)


@pytest.mark.parametrize("setting", ["plain", "unbuilt"])
def test_a_first_bad_batch_late_in_a_fit_leaves_no_trace(setting):
    """On TensorFlow the steps since the last reading are then made again."""
    bad, clean = spoiled([70, 73], np.nan, rows=600)
    model, twin = (network(heavy_ball(), **SETTINGS[setting]) for _ in range(2))
    logs = fit(model, bad, TrainingGuard(verbose=0), verbose=1).history
    assert_alike(logs.values(), fit(twin, clean).history.values())
    assert_alike(state(model), state(twin))


def test_what_a_callback_does_between_steps_survives_a_bad_batch():
    def train(data, *callbacks):
        def halve(batch, logs):
            if batch == 2:
                halving.model.optimizer.learning_rate = 0.025

        halving = keras.callbacks.LambdaCallback(on_train_batch_begin=halve)
        fit(model := network(heavy_ball()), data, halving, *callbacks)
        return state(model)

    bad, clean = spoiled([7], np.nan)
    assert_alike(train(bad, TrainingGuard(verbose=0)), train(clean))


def test_a_gradient_that_alone_is_nan_is_skipped_on_any_device(monkeypatch):
    x, y = regression(96)
    x[50] = 0
    for on_cpu in (True, False):
        monkeypatch.setattr(kv._backend._active, "on_cpu", lambda on_cpu=on_cpu: on_cpu)
        length = layers.Lambda(lambda h: ops.sqrt(ops.sum(h * h, -1, keepdims=True)), (1,))
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3, use_bias=False), length])
        model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
        fit(model, (x, y[:, 0]), guard := TrainingGuard(verbose=0))
        assert [(e.step, e.action) for e in guard.events] == [(6, "skipped")]


def test_norms_keep_a_nan_that_a_maximum_passes_over(monkeypatch):
    def blind(reduce):
        return lambda x, *args, **kwargs: reduce(ops.where(ops.isnan(x), 0.0, x), *args, **kwargs)

    for name in ("max", "segment_max"):
        monkeypatch.setattr(ops, name, blind(getattr(ops, name)))
    grads = [ops.array(values) for values in ([np.nan, 0.0], [3.0, 4.0], [0.0, 0.0])]
    norms = norm_blocks.rescaled_norms(grads, [np.array([i]) for i in range(3)], 3, "float32")
    np.testing.assert_allclose(numpy(norms), [np.nan, 5, 0])


@only_on("tensorflow")
def test_loss_scaling_is_shown_an_infinity_in_a_repeated_row():
    import tensorflow as tf

    scaler = keras.optimizers.LossScaleOptimizer(SGD())
    rows = tf.IndexedSlices(
        tf.constant([[np.inf], [1.0]]), tf.constant([0, 0]), tf.constant([3, 1])
    )
    with Gate([scaler.inner_optimizer]).around(scaler):
        assert not scaler.check_finite([rows, None])


@pytest.mark.parametrize("kind", ["stateful", "spectral"])
def test_a_layer_that_assigns_under_mixed_precision_is_put_back(kind):
    def train(data, *callbacks):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy("mixed_bfloat16")
        spectral = layers.SpectralNormalization(layers.Conv1D(3, 2))
        inner = layers.SimpleRNN(3, stateful=True) if kind == "stateful" else spectral
        model = keras.Sequential([keras.Input(batch_shape=(8, 2, 2)), inner, layers.Flatten()])
        model.compile("sgd", "mse")
        fit(model, (data, np.ones((len(data), 3))), *callbacks)
        return [numpy(ops.cast(variable, "float32")) for variable in model.variables]

    x = regression(32)[0].reshape(32, 2, 2)
    bad = np.concatenate([x, np.full((8, 2, 2), np.nan, "float32")])
    for found, expected in zip(train(bad, TrainingGuard(verbose=0)), train(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=0.02)


def test_snapshots_hold_only_what_training_changes(monkeypatch):
    frozen, lora, quantised = (layers.Dense(units) for units in (50, 51, 52))
    norms = [layers.BatchNormalization(), layers.BatchNormalization(trainable=False)]
    body = [frozen, norms[0], lora, norms[1], quantised, layers.Dense(10)]
    model = keras.Sequential([keras.Input((64,)), *body])
    frozen.trainable = False
    lora.enable_lora(2)
    quantised.quantize("int8")
    model.compile("sgd", LOGITS)
    held, guard = [], TrainingGuard()

    def look(epoch, logs):
        held.extend(v for v, _ in guard._judge._states.before(0).snapshot.weights)

    fit(model, digits(16), guard, keras.callbacks.LambdaCallback(on_epoch_end=look))
    expected = [*model.trainable_weights, *norms[0].non_trainable_weights]
    assert {*map(id, held)} == {*map(id, expected), id(model.optimizer.iterations)}


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_a_loss_that_is_infinite_beside_a_sound_gradient_never_stops_the_fit(share):
    x, y = regression(800)
    y[:, 0], y[:, 1] = x[:, 0], np.repeat(np.random.default_rng(0).random(100) < share, 8)

    def loss(y, out):
        return (y[:, 0] - out[:, 0]) ** 2 + ops.where(y[:, 1] > 0, np.inf, 0.0)

    model, guard = keras.Sequential([keras.Input((4,)), layers.Dense(1)]), TrainingGuard(verbose=0)
    model.compile(SGD(0.05), loss)
    assert len(fit(model, (x, y), guard, epochs=3).epoch) == 3 and not guard.stopped
    np.testing.assert_allclose(model.get_weights()[0][:, 0], [1, 0, 0, 0], atol=0.01)
    assert max(event.step for event in guard.events) < 64


def test_rare_heavy_rows_and_the_loss_scalers_overflows_are_healthy():
    x, y = digits(96)
    weights = np.where(np.arange(96) == 70, 1e5, 1.0)
    model = network(lambda: keras.optimizers.LossScaleOptimizer(Adam(), 2.0**127))
    guard, monitor = TrainingGuard(), GradientMonitor(verbose=0)
    fit(model, (x, y), guard, monitor, sample_weight=weights, epochs=2)
    assert monitor.history.non_finite_steps.sum() and not guard.events


def spike(epoch, rate):
    return 1.0 if epoch >= 5 else 0.005


@pytest.mark.parametrize("by", ["callback", pytest.param("schedule", marks=pytest.mark.in_step)])
def test_a_spike_of_the_rate_is_rolled_back_and_capped(by, capsys):
    keras.utils.set_random_seed(0)
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([149], [0.005, 1.0])
    model = stack(2, head="linear", optimizer=Adam(schedule if by == "schedule" else 0.005))
    guard, monitor = TrainingGuard(), GradientMonitor()
    callbacks = [keras.callbacks.LearningRateScheduler(spike)] if by == "callback" else []
    options = {"batch_size": 20, "epochs": 9, "validation_data": digits()}
    logs = fit(model, digits(), *callbacks, monitor, guard, **options).history
    (event,) = [event for event in guard.events if event.action != "skipped"]
    assert (event.action, event.epoch, event.learning_rate) == ("rolled_back", 5, 1.0)
    assert 150 <= event.step <= 153 and "risen from 0.005 to 1" in capsys.readouterr().out
    assert accuracy(model, *digits()) > 0.9 and max(logs["val_loss"][4:]) < 0.5
    assert monitor.history.events == guard.events and monitor.report().ok


@pytest.mark.parametrize("steps_left", [1, 4])
def test_a_fit_that_ends_in_a_collapse_has_its_good_weights(steps_left):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([179 - steps_left], [0.005, 5.0])
    model, guard = stack(2, head="linear", optimizer=Adam(schedule)), TrainingGuard(verbose=0)
    fit(model, digits(), guard, batch_size=20, epochs=6)
    assert accuracy(model, *digits()) > 0.85 and guard.events[-1].action == "rolled_back"


class SwitchedOn(keras.Layer):
    """Adds a large loss from its hundredth step on."""

    def build(self, shape):
        self.steps = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1)
        self.add_loss(ops.where(self.steps > 100, 1e3 * ops.mean(x * x), 0.0))
        return x


@pytest.mark.parametrize("odd", ["warm-up from zero", "loss that is switched on"])
def test_a_run_that_changes_by_design_is_left_alone(odd):
    warm_up = keras.optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.01, warmup_steps=900)
    inside = [layers.Dense(16), SwitchedOn() if "loss" in odd else layers.ReLU(), layers.Dense(10)]
    model, guard = keras.Sequential([keras.Input((64,)), *inside]), TrainingGuard()
    model.compile(Adam(0.01 if "loss" in odd else warm_up), LOGITS)
    assert len(fit(model, digits(), guard, epochs=5).epoch) == 5 and not guard.events


def test_a_rollback_restores_the_optimizer_too_and_repeated_ones_stop(capsys):
    model, guard = stack(2, head="linear", optimizer=SGD(1e9, 0.9)), TrainingGuard(max_rollbacks=1)
    before = model.get_weights()
    logs = fit(model, digits(), guard, epochs=9).history
    actions = [event.action for event in guard.events if event.action != "skipped"]
    assert actions == ["rolled_back", "stopped"] and len(logs["loss"]) < 4
    assert same_arrays(model.get_weights(), before) and int(model.optimizer.iterations) == 0
    assert not any(momentum.numpy().any() for momentum in model.optimizer.momentums)
    assert guard.stopped in capsys.readouterr().out and "weights of step 0" in guard.stopped


def test_many_bad_batches_stop_the_run_and_point_at_the_data(capsys):
    bad, _ = spoiled(range(1, 75, 4), np.nan, rows=600)
    model, guard = network(), TrainingGuard()
    assert len(fit(model, bad, guard, epochs=9).history["loss"]) == 2
    assert (guard.events[-1].kind, guard.events[-1].action) == ("bad_data", "stopped")
    assert "Check the data" in guard.stopped and all(np.isfinite(a).all() for a in state(model))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and "19 batches were skipped by the end of epoch 1" in lines[1]


@pytest.mark.any_backend
def test_one_bad_row_in_large_batches_does_not_stop_the_run():
    bad, guard = spoiled([0], np.nan, rows=600)[0], TrainingGuard(verbose=0)
    assert len(fit(network(), bad, guard, batch_size=200, epochs=40).epoch) == 40
    assert len(guard.events) == 40


def test_an_epoch_without_a_good_batch_has_no_loss_to_show():
    model, guard = network(), TrainingGuard(verbose=0)
    logs = fit(model, spoiled(range(12), np.nan)[0], guard, epochs=3).history
    assert np.isnan(logs["loss"]).tolist() == [True] and "Every batch was bad" in guard.stopped


def test_a_change_of_task_is_no_collapse():
    x, y = digits()
    keras.utils.set_random_seed(0)
    model, guard = stack(2, head="linear", optimizer=Adam(0.005)), TrainingGuard()
    noise = np.random.default_rng(0).integers(10, size=1800)
    fit(model, (np.tile(x, (8, 1)), np.concatenate([np.tile(y, 5), noise])), guard)
    assert not guard.events


def test_pruned_weights_stay_pruned_through_a_rollback():
    keras.utils.set_random_seed(0)
    model, guard = stack(2, head="linear", optimizer=Adam(0.005)), TrainingGuard(verbose=0)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 30.0 if epoch == 4 else 0.005)
    pruning = kv.callbacks.MagnitudePruning(0.5, start_epoch=4, end_epoch=5)
    fit(model, digits(), guard, pruning, scheduler, epochs=5, batch_size=20)
    assert "rolled_back" in [event.action for event in guard.events]
    assert np.mean(model.layers[1].kernel.numpy() == 0) == 0.5


def test_pruning_at_one_stroke_is_no_collapse():
    keras.utils.set_random_seed(0)
    model, guard = stack(2, head="linear", optimizer=Adam(0.005)), TrainingGuard()
    pruning = kv.callbacks.MagnitudePruning(0.95, start_epoch=5, end_epoch=5)
    losses = fit(model, digits(), guard, pruning, epochs=9, batch_size=20).history["loss"]
    assert losses[5] > 5 * losses[4] and not guard.events


def test_it_resumes_with_its_events_and_its_cap(tmp_path):
    def train(*callbacks):
        keras.utils.clear_session()
        keras.utils.set_random_seed(0)
        model, guard = stack(2, head="linear", optimizer=Adam(0.005)), TrainingGuard(verbose=0)
        others = [
            keras.callbacks.BackupAndRestore(tmp_path),
            keras.callbacks.LearningRateScheduler(spike),
        ]
        fit(model, digits(), guard, *others, *callbacks, epochs=9, batch_size=20)
        return model, guard

    with pytest.raises(RuntimeError):
        train(Crash(7, error=RuntimeError))
    (model, guard), (twin, uninterrupted) = train(), train()
    assert repr(guard.events) == repr(uninterrupted.events) and guard.events
    assert_alike(state(model), state(twin))
    assert repr(pickle.loads(pickle.dumps(guard)).events) == repr(guard.events)


def test_the_guard_and_the_monitor_read_the_gradients_once(monkeypatch):
    calls, norms = [], kv._backend.group_norms
    monkeypatch.setattr(kv._backend, "group_norms", lambda *a: calls.append(1) or norms(*a))
    monitor = GradientMonitor()
    fit(network(run_eagerly=True), spoiled([2], np.nan)[0], monitor, TrainingGuard(verbose=0))
    assert len(calls) == 12 and monitor.history.non_finite_steps.tolist() == [0]
    assert "skipped: 1" in monitor.report().notes[-1]


@only_on("tensorflow")
def test_a_gan_skips_both_updates_when_the_second_is_bad():
    import tensorflow as tf

    class Game(keras.Model):
        def __init__(self):
            super().__init__()
            keras.utils.set_random_seed(0)
            self.sides = [keras.Sequential([keras.Input((64,)), layers.Dense(1)]) for _ in "ab"]
            self.first, self.second = Adam(), Adam()

        def train_step(self, data):
            logs = {}
            for name, side, x in zip(("first", "second"), self.sides, (ops.ones((1, 64)), data[0])):
                with tf.GradientTape() as tape:
                    logs[f"{name}_loss"] = loss = ops.mean(side(x) ** 2)
                weights = side.trainable_weights
                getattr(self, name).apply(tape.gradient(loss, weights), weights)
            return logs

    bad, clean = spoiled([4, 9, 10, 11], np.nan)
    model, twin = Game(), Game()
    for game in (model, twin):
        game.compile()
    logs = fit(model, bad, TrainingGuard(verbose=0)).history
    assert logs == fit(twin, clean).history
    assert same_arrays(*([*game.weights, *game.first.variables] for game in (model, twin)))


@only_on("torch")
def test_the_statistics_of_a_torch_module_are_put_back():
    import torch

    norm = torch.nn.BatchNorm1d(64)
    model = keras.Sequential(
        [keras.Input((64,)), layers.TorchModuleWrapper(norm), layers.Dense(10)]
    )
    model.compile("adam", LOGITS)
    fit(model, spoiled([5], np.nan)[0], TrainingGuard(verbose=0))
    assert torch.isfinite(norm.running_mean).all()
