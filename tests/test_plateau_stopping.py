import signal

import keras
import numpy as np
import pytest
from helpers import BACKEND, Crash, digits, fit, numpy, regression, same_arrays, stack, two_layers

from keras_vanish import _metrics
from keras_vanish.callbacks import PlateauStopping

NAN, INF = float("nan"), float("inf")
FALLING = [0.8**epoch for epoch in range(9)]


def play(values, losses=None, **options):
    """Feed a curve to a stopper. Each epoch's weights are filled with its number."""
    model, stopper = two_layers(), PlateauStopping(**{"patience": 3, "verbose": 0, **options})
    model.stop_training = False
    stopper.set_model(model)
    with pytest.warns(UserWarning, match="not being called by Keras's `fit`"):
        stopper.on_train_begin()
    for epoch, (value, loss) in enumerate(zip(values, losses or values)):
        stopper.on_epoch_begin(epoch)
        model.set_weights([np.full_like(w, epoch) for w in model.get_weights()])
        stopper.on_epoch_end(epoch, {"loss": loss, stopper.monitor: value})
        if model.stop_training:
            break
    stopper.on_train_end()
    return stopper, model.get_weights()[0][0, 0]


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("values", "losses", "options", "reason", "best", "stopped"),
    [
        ([3, 2, 1, 0.5], None, {}, None, 3, None),
        ([3, 2, 1, 0.5], None, {"target": 1}, "target", 2, 2),
        ([3, 2, 1, 1, 1, 1, 0], None, {}, "plateau", 2, 5),
        ([3, 2, 1, 1.1, 1.2, 1.3], FALLING, {}, "overfitting", 2, 5),
        ([1, 5, 50, 500], FALLING, {}, "overfitting", 0, 3),
        ([2.31, 2.30, 2.31, 2.30, 2.32], None, {}, "never_learned", 1, 4),
        ([3, 2, NAN, 1], None, {}, "diverged", 1, 2),
        ([3, 2, -INF], [3, 2, 1], {}, "diverged", 1, 2),
        ([3, 2, 1e6], None, {}, "diverged", 1, 2),
        ([3, 2, 1, 0.5], [3, 2, 1e6, 2], {}, None, 3, None),
        ([1, 3, 9, 27], None, {}, "diverged", 0, 3),
        ([1, 1e-6, 1e-3, 1e-7], None, {}, None, 3, None),
        ([9, 8.9, 8.8, 8.7, 8.6], None, {"min_delta": 1, "relative": False}, "never_learned", 3, 3),
        ([1, 2, 3, 4, 3.5], [5, 4, 3, 2, 1], {"start_from_epoch": 3}, None, 4, None),
        ([0.5, 0.9, 0.9, 0.9, 0.9], [1] * 5, {"monitor": "val_accuracy"}, "plateau", 1, 4),
        ([0.08, 0.12, 0.1, 0.1, 0.1], [1] * 5, {"monitor": "val_accuracy"}, "never_learned", 1, 4),
        ([0.5, 0.96], [1, 1], {"monitor": "val_auc", "target": 0.95}, "target", 1, 1),
        ([0.5, 0.1], [1, NAN], {"monitor": "val_accuracy"}, "diverged", 0, 1),
    ],
)
def test_reasons(values, losses, options, reason, best, stopped):
    stopper, weights_from = play(values, losses, **options)
    assert (stopper.reason, stopper.best_epoch, stopper.stopped_epoch) == (reason, best, stopped)
    assert weights_from == best and "\n" not in stopper.message
    assert ("kv.diagnose" in stopper.message) == (reason in ("never_learned", "diverged"))


@pytest.mark.any_backend
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    "curve", [[4, 2, 1, 1, 1, 1], [-1, -2, -4, -4, -4, -4], [1, 0.5, 0, 0, 0, 0]]
)
def test_size_and_sign_of_the_loss_do_not_matter(curve, scale):
    stopper, _ = play([scale * value for value in curve])
    assert (stopper.reason, stopper.best_epoch, stopper.stopped_epoch) == ("plateau", 2, 5)


def test_nan_is_never_best_and_restoring_is_optional():
    stopper, _ = play([NAN, 1])
    assert (stopper.reason, stopper.best, stopper.best_epoch) == ("diverged", None, None)
    assert play([1, 2, 2, 2], restore_best_weights=False)[1] == 3


def test_a_missing_metric_lists_those_available():
    with pytest.raises(ValueError, match=r"\('loss', 'mae'\).*monitor='mse'"):
        fit(two_layers(metrics=["mae"]), regression(), PlateauStopping("mse"))


@pytest.mark.parametrize(
    ("monitor", "options", "remedy"),
    [
        ("val_loss", {}, "validation_data"),
        ("val_mae", {"validation_split": 0.5, "validation_freq": 5}, "validation_freq"),
        ("accuracy_gap", {}, "'max' for a score"),
    ],
)
def test_what_cannot_be_followed_is_refused_before_training(monitor, options, remedy):
    def accuracy_gap(y, out):
        return keras.ops.mean(y - out, -1)

    model = two_layers(metrics=["mae", accuracy_gap])
    with pytest.raises(ValueError, match=remedy):
        fit(model, regression(), PlateauStopping(monitor), epochs=4, **options)
    assert numpy(model.optimizer.iterations) == 0


def test_a_validation_score_from_another_callback_needs_no_validation_data():
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(val_bleu=-e))
    stopper = PlateauStopping("val_bleu", mode="max")
    fit(two_layers(), regression(), own, stopper, epochs=2)
    assert stopper.best_epoch == 0


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("monitor", "sign"),
    [
        ("val_decoder2_poisson", 1),
        ("decoder2_loss", 1),
        ("error_acc", -1),
        ("val_error_weighted_recall", -1),
        ("decoder2_precision", 1),
        ("error_cosine_similarity", 1),
        ("error_mae_1", 1),
        ("kl_loss", 1),
        ("error_lossless", None),
        ("one_minus_acc", None),
    ],
)
def test_the_direction_comes_from_the_metric_and_not_from_part_of_its_name(monitor, sign):
    def lossless(y, out):
        return y == out

    inputs = keras.Input((4,))
    model = keras.Model(
        inputs, [keras.layers.Dense(1, name=n)(inputs) for n in ("decoder2", "error")]
    )
    first = ["poisson", keras.metrics.MeanAbsoluteError(name="precision")]
    second = ["acc", "mae", "mae", keras.losses.cosine_similarity, lossless]
    weighted = [[], [keras.metrics.Recall()]]
    model.compile("sgd", "mse", metrics=[first, second], weighted_metrics=weighted)
    if sign:
        assert _metrics.sign(model, monitor, "auto") == sign
    else:
        with pytest.raises(ValueError, match="`mode` must be 'min' or 'max'"):
            _metrics.sign(model, monitor, "auto")


def test_epochs_without_validation_are_skipped_and_the_stopper_is_reusable():
    model, stopper = two_layers(keras.optimizers.SGD(0.0)), PlateauStopping(patience=2)
    fit(model, regression(), stopper, epochs=9, validation_split=0.25, validation_freq=2)
    assert (stopper.best_epoch, stopper.stopped_epoch) == (1, 5)
    fit(model, regression(), stopper, epochs=1, validation_split=0.25)
    assert (stopper.reason, stopper.best_epoch) == (None, 0)


def test_a_stalled_network_never_learned():
    stopper = PlateauStopping(patience=3)
    fit(stack(8, "sigmoid", "sgd"), digits(), stopper, epochs=60, validation_split=0.2)
    assert stopper.reason == "never_learned"


@pytest.mark.in_step
def test_learning_everything_in_the_first_epoch_is_a_plateau():
    x, noise = regression(4000)
    model, stopper = (
        two_layers(keras.optimizers.SGD(0.05), steps_per_execution=1 if BACKEND == "torch" else 2),
        PlateauStopping(patience=2, min_delta=0.05),
    )
    fit(
        model, (x, x[:, :2] + noise / 2 + 3), stopper, epochs=9, batch_size=16, validation_split=0.2
    )
    assert stopper.reason == "plateau"


def test_restored_weights_outlast_the_moving_average():
    model, snapshots = two_layers(keras.optimizers.SGD(0.1, use_ema=True)), []
    keep = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: snapshots.append(model.get_weights())
    )
    stopper = PlateauStopping("loss", mode="max", patience=2)
    fit(model, regression(), stopper, keep, epochs=9)
    assert stopper.best_epoch == 0 and same_arrays(model.get_weights(), snapshots[0])


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_the_averaged_weights_that_were_validated_are_the_ones_restored(swap_on_epoch, place):
    model, stopper = two_layers(keras.optimizers.SGD(0.1, use_ema=True)), PlateauStopping()
    callbacks = [stopper]
    callbacks.insert(place, keras.callbacks.SwapEMAWeights(swap_on_epoch))
    fit(model, regression(), *callbacks, epochs=3, validation_data=regression(8))
    assert model.evaluate(*regression(8), verbose=0) == pytest.approx(stopper.best, rel=1e-5)


@pytest.mark.parametrize("how", ["raised", "in a callback", "in the step"])
def test_ctrl_c_restores_the_best_weights(how, request):
    # A process that was started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    model = two_layers(keras.optimizers.SGD(0.1, use_ema=True), run_eagerly=True)
    seen, press = [], lambda: len(seen) == 2 and signal.raise_signal(signal.SIGINT)
    if how == "in the step":
        model.compile(model.optimizer, lambda y, out: press() or (y - out) ** 2, run_eagerly=True)
    callbacks = [
        stopper := PlateauStopping("loss", mode="max", verbose=0),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(model.get_weights()),
            on_train_batch_end=lambda batch, logs: how == "in a callback" and press(),
        ),
        Crash(2 if how == "raised" else -1),
    ]
    with pytest.raises(KeyboardInterrupt):
        fit(model, regression(), *callbacks, epochs=9)
    assert len(seen) == 2 and same_arrays(model.get_weights(), seen[0])
    assert "interrupted" in stopper.message
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
