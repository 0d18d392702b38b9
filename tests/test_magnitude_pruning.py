import zipfile

import keras
import numpy as np
import pytest
from helpers import LOGITS, accuracy, digits, fit, numpy, regression, two_layers
from keras import layers
from keras.optimizers import SGD, Adam

import keras_vanish as kv
from keras_vanish.callbacks import MagnitudePruning, _masks


def zeros(model):
    return [float(np.mean(w == 0)) for w in model.get_weights() if w.ndim > 1]


@pytest.mark.any_backend
@pytest.mark.parametrize("seed", range(20))
def test_masks_drop_exactly_the_smallest_even_among_ties(seed):
    random, size = np.random.default_rng(seed), 60_000 if seed % 2 else 50
    block, sparsity = (
        random.integers(-size // 5, size // 5, (3, size)) / 7,
        random.uniform(0.2, 0.95),
    )
    (mask,) = _masks.keep_largest([block], sparsity, sparsity, "layer")
    for row, keep in zip(np.abs(block), mask):
        assert np.array_equal(np.sort(row[keep]), np.sort(row)[round(size * sparsity) :])


@pytest.mark.in_step
def test_sparsity_follows_the_cubic_schedule():
    pruning = MagnitudePruning(0.8, start_epoch=1, end_epoch=9)
    logs = fit(two_layers(width=500), regression(8), pruning, epochs=11).history
    expected = [0.8 * (1 - (1 - np.clip((epoch - 1) / 8, 0, 1)) ** 3) for epoch in range(11)]
    np.testing.assert_allclose(logs["sparsity"], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda: SGD(0.1, momentum=0.9), {"steps_per_execution": 3}),
        (lambda: Adam(0.05, use_ema=True), {}),
        (lambda: kv.optimizers.GradientNoise(SGD(0.1, gradient_accumulation_steps=2), eta=1), {}),
        (lambda: keras.optimizers.LossScaleOptimizer(Adam(0.05)), {}),
    ],
)
@pytest.mark.in_step
def test_pruned_weights_stay_exactly_zero(optimizer, options, tmp_path):
    model, seen = two_layers(optimizer(), width=10, **options), []
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(zeros(model)))
    fit(model, regression(), look, MagnitudePruning(0.75, end_epoch=2), epochs=4)
    assert seen[-2:] == [[0.75, 0.75]] * 2 and zeros(model) == [0.75, 0.75]
    assert all(weight.constraint is None for weight in model.weights)
    assert np.count_nonzero(model.get_weights()[1]) == 10


def test_global_scope_ranks_all_kernels_but_empties_none():
    model = two_layers(SGD(0.0), width=10)
    model.layers[1].kernel.assign(model.layers[1].kernel * 1e-4)
    fit(model, regression(), MagnitudePruning(0.5, "global"))
    assert zeros(model) == [11 / 40, 19 / 20]


def test_constraints_exclusions_and_frozen_layers_and_the_saved_file(tmp_path):
    unit = keras.constraints.UnitNorm(axis=[0, 1])
    stack = [layers.Dense(10, kernel_constraint=unit), layers.Dense(4, trainable=False)]
    model = keras.Sequential([*stack, layers.Dense(2, name="head")])
    model.compile(SGD(0.1), "mse")
    fit(model, regression(), MagnitudePruning(0.5, exclude=["head"]), epochs=2)
    assert zeros(model) == [0.5, 0, 0] and model.layers[0].kernel.constraint is unit
    assert np.linalg.norm(model.get_weights()[0]) == pytest.approx(1, abs=1e-5)
    model.save(tmp_path / "model.keras")
    assert b"vanish" not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json")
    fit(model, regression())
    assert zeros(model)[0] == 0


@pytest.mark.parametrize(
    "stopper",
    [
        lambda: kv.callbacks.PlateauStopping("loss", 1, mode="max"),
        lambda: keras.callbacks.EarlyStopping(
            "loss", patience=1, mode="max", restore_best_weights=True
        ),
    ],
)
def test_stoppers_wait_so_that_restored_weights_are_fully_pruned(stopper):
    model, stopper = two_layers(SGD(0.05), width=10), stopper()
    logs = fit(model, regression(), MagnitudePruning(0.5, end_epoch=4), stopper, epochs=30).history
    assert stopper.best_epoch >= 4 and len(logs["loss"]) < 30
    assert zeros(model) == [0.5, 0.5] and stopper.start_from_epoch == 0


def test_another_early_end_keeps_the_sparsity_reached_and_a_second_fit_goes_on():
    model, pruning = two_layers(width=50), MagnitudePruning(0.8)
    halt = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "stop_training", True)
    )
    with pytest.warns(UserWarning, match="before pruning ended"):
        fit(model, regression(), pruning, halt, epochs=4)
    reached, was_zero = pruning.current_sparsity, model.get_weights()[0] == 0
    assert 0 < reached < 0.8 and zeros(model)[0] == pytest.approx(reached, abs=0.01)
    fit(model, regression(), pruning, epochs=2)
    assert zeros(model) == [0.8, 0.8] and not model.get_weights()[0][was_zero].any()


def test_data_of_unknown_length():
    model, (x, y) = two_layers(width=10), regression(8)
    model.fit(
        ((x, y) for _ in range(5)), shuffle=False, callbacks=[MagnitudePruning(0.5)], verbose=0
    )
    assert zeros(model) == [0.5, 0.5]


@pytest.mark.parametrize("case", ["generator", "to the last step", "averaged"])
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_the_last_validation_score_is_that_of_the_model_that_the_user_gets(case):
    model, held_out = two_layers(Adam(0.05, use_ema=case == "averaged"), width=10), regression(8)
    callbacks = [MagnitudePruning(0.8, end_epoch=2 if case == "to the last step" else None)]
    if case == "averaged":
        callbacks.insert(0, keras.callbacks.SwapEMAWeights())
    data = ((held_out for _ in range(9)),) if case == "generator" else regression()
    options = {"batch_size": None, "epochs": 1} if case == "generator" else {"epochs": 2}
    logs = fit(model, data, *callbacks, validation_data=held_out, **options).history
    assert zeros(model) == [0.8, 0.8] and logs["sparsity"][-1] == pytest.approx(0.8)
    assert model.evaluate(*held_out, verbose=0) == pytest.approx(logs["val_loss"][-1], rel=1e-5)


def test_a_long_generator_is_pruned_gradually_and_has_time_to_recover():
    pruning, seen, batch = MagnitudePruning(0.8), [], regression(8)
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(pruning.current_sparsity)
    )
    fit(two_layers(width=50), ((batch for _ in range(320)),), pruning, look, batch_size=None)
    assert len(set(seen)) > 6 and seen[-20:] == [pytest.approx(0.8)] * 20


def test_the_best_checkpoint_is_the_best_of_the_fully_pruned_epochs(tmp_path):
    model, path = two_layers(SGD(0.05), width=10), tmp_path / "best.weights.h5"
    # In this mode the first epoch, which is hardly pruned, would stay the best.
    checkpoint = keras.callbacks.ModelCheckpoint(path, "loss", 0, True, True, mode="max")
    fit(model, regression(), checkpoint)
    pruning = MagnitudePruning(0.5, end_epoch=3)
    losses = fit(model, regression(), checkpoint, pruning, epochs=6).history["loss"]
    assert checkpoint.best == max(losses[3:])
    # Nothing is left to prune, so a second fit must beat that checkpoint to replace it.
    fit(model, regression(), checkpoint, pruning, epochs=4)
    model.load_weights(path)
    assert checkpoint.best == max(losses[3:]) and zeros(model) == [0.5, 0.5]


def test_each_layer_of_a_stack_is_pruned_and_the_network_still_works():
    model = kv.models.mlp(64, 10, depth=30, width=40, seed=0)
    model.compile(Adam(0.003), LOGITS)
    fit(model, digits(), MagnitudePruning(0.7), epochs=10, batch_size=32)
    kernels = numpy(model.get_layer("deep_stack").kernel)
    assert np.all((kernels == 0).mean(axis=(1, 2)) == 0.7) and accuracy(model, *digits()) > 0.9


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"end_epoch": 9}, "end_epoch"),
        ({"start_epoch": 1}, "start_epoch"),
        ({"exclude": ["c"]}, "exclude"),
        ({"exclude": [layers.Dense(1)]}, "exclude"),
        ({"exclude": ["a", "b"]}, "model"),
    ],
)
def test_settings_that_do_not_fit_the_run_fail_before_training(options, name):
    model = two_layers()
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        fit(model, regression(), MagnitudePruning(**options))
    assert numpy(model.optimizer.iterations) == 0
