import keras
import numpy as np
import pytest
from helpers import digits, fit, regression, same_arrays, stack, two_layers

from keras_vanish.callbacks import PlateauStopping

NAN, INF = float("nan"), float("inf")
FALLING = [0.8**epoch for epoch in range(9)]


def play(values, losses=None, **options):
    """Feed a curve to a stopper. Each epoch's weights are filled with its number."""
    model, stopper = two_layers(), PlateauStopping(**{"patience": 3, "verbose": 0, **options})
    model.stop_training = False
    stopper.set_model(model)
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
    with pytest.raises(ValueError, match=r"\('loss', 'mae'\).*val_loss.*validation_data"):
        fit(two_layers(metrics=["mae"]), regression(), PlateauStopping())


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


def test_learning_everything_in_the_first_epoch_is_a_plateau():
    x, noise = regression(4000)
    model, stopper = (
        two_layers(keras.optimizers.SGD(0.05), steps_per_execution=2),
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
