"""The builders' input layer, against NumPy's statistics of the same rows."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import BACKEND, LOGITS, accuracy, fit, numpy, only_on, same_arrays
from sklearn.datasets import load_breast_cancer, load_wine

import keras_vanish as kv


def adapted(x, size, layer=None):
    layer = layer or kv.layers.Normalization()
    for start in range(0, len(x), size):
        layer(np.asarray(x[start : start + size], "float32"), training=True)
    return layer


def output(layer, x):
    return numpy(layer(np.asarray(x, "float32")))


def by_hand(x):
    return (x - x.mean(0)) / x.std(0)


def table(random, rows):
    """Columns that are normal, skewed, a flag, a count and uniform."""
    kinds = (random.normal, random.lognormal, random.binomial, random.poisson, random.uniform)
    arguments = ((0, 1), (0, 1), (1, 0.4), (3,), (0, 1))
    return np.column_stack([kind(*given, rows) for kind, given in zip(kinds, arguments)])


@pytest.mark.parametrize("size", [1, 14])
def test_the_statistics_are_those_of_the_rows_however_they_are_batched(size):
    x = table(np.random.default_rng(0), 28) * [1e-9, 1, 1e9, 1, 64] + [0, 0, 0, 1e5, 1e4]
    np.testing.assert_allclose(output(adapted(x, size), x), by_hand(x), atol=0.005)


@pytest.mark.any_backend
@pytest.mark.parametrize("seed", range(8))
def test_order_sentinels_silence_and_gaps_leave_drawn_tables_standardised(seed):
    random = np.random.default_rng(seed)
    x = table(random, 1200) * 10 ** random.uniform(-6, 6, 5)
    x += x.std(0) * random.choice([0, 1e3], 5)
    x = x[np.argsort(x[:, random.integers(5)])] if seed % 2 else x
    spoiled, size = x.copy(), int(random.choice([40, 100]))
    far = np.abs(x).max(0) * random.choice([-1e4, 1e4, 1e20])
    spoiled[random.choice([0, 600, 1199])] = far
    spoiled[random.integers(1, 600, 3)] = np.array([np.nan, np.inf, -np.inf])[:, None]
    silent = np.tile(x[300], (8, 1))
    # The sentinel comes again in each epoch.
    layer = adapted(np.concatenate([spoiled, spoiled]), size, adapted(silent, 8))
    np.testing.assert_allclose(output(layer, x), by_hand(x), rtol=0.05, atol=0.05)
    assert np.abs(output(layer, [far])).max() < 1.05 * np.abs(by_hand(x)).max() + 1
    assert all(np.isfinite(weight).all() for weight in layer.get_weights())


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.any_backend)])
def test_the_unit_and_origin_of_a_column_change_no_prediction(seed):
    random = np.random.default_rng(seed)
    # On a grid, so that float32 holds the shifted values exactly.
    x = np.round(16 * table(random, 128)) / 16
    x = np.column_stack([x, np.full(128, 3.0), 40.0 * (np.arange(128) % 50 == 49)])
    y, other = x[:, 0] * x[:, 2], x * 10.0 ** random.integers(-6, 7, 7)
    other[:, seed::3] = x[:, seed::3] + 1e4
    build = (kv.models.mlp, kv.models.residual_mlp)[seed]
    found = []
    for inputs in (x.astype("f"), other.astype("f")):
        model = build(7, 1, width=8, seed=0, input_noise=0.1)
        model.compile("sgd", "mse")
        fit(model, (inputs, y), batch_size=32, epochs=2)
        found.append(model.predict_on_batch(inputs))
    np.testing.assert_allclose(*found, atol=0.002)


@pytest.mark.any_backend
def test_sorted_rows_and_a_late_feature_are_followed_to_the_end():
    x = np.random.default_rng(0).normal(size=(100_000, 2))
    x[:, 0], x[:60_000, 1] = 1e5 + np.sort(x[:, 0]), 0
    # Beside a sentinel, no later value is an extreme.
    for layer in (None, adapted([[1e12, 1e12], [-1e12, -1e12]], 2)):
        np.testing.assert_allclose(output(adapted(x, 5000, layer), x), by_hand(x), atol=0.02)


@pytest.mark.any_backend
def test_statistics_settle_until_the_data_leaves_its_range():
    x = np.random.default_rng(0).normal(size=(4096, 2))
    x[:, 1] = 7
    layer = adapted(np.tile(x, (4, 1)), 4096)
    settled = layer.get_weights()[:2]
    assert same_arrays(adapted(x[x[:, 0] > 0], 4096, layer).get_weights()[:2], settled)
    # A column that has been constant is ignored, until it is trained on as it changes.
    late = np.column_stack([x[:, 0], 7 + 1e3 * x[:, 0]])
    assert not output(layer, late)[:, 1].any()
    assert output(adapted(late, 4096, layer), late)[:, 1].std() == pytest.approx(5**0.5, 0.05)


@pytest.mark.any_backend
def test_stray_rows_and_a_move_in_another_column_leave_settled_statistics_alone():
    x = np.random.default_rng(0).normal(size=(4096, 2))
    layer = adapted(np.tile(x, (4, 1)), 4096)
    settled, later = output(layer, x), x + np.array([0, 50])
    later[:2, 0] = 9999, 99999
    now = output(adapted(later, 4096, layer), x)
    assert np.array_equal(now[:, 0], settled[:, 0]) and now[:, 1].std() < 0.1


class WithoutTraining(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = kv.models.mlp(2, 1, depth=1)

    def call(self, x):
        return self.body(x)


def test_fit_adapts_it_in_any_model_and_later_direct_calls_do_not():
    x, model = np.random.default_rng(0).normal(900, 50, (64, 2)).astype("f"), WithoutTraining()
    model.compile("sgd", "mse")
    fit(model, (x, x[:, 0] / 900), validation_data=(x + 500, x[:, 0]))
    layer = adapted(x + 500, 32, model.body.get_layer("standardise"))
    np.testing.assert_allclose(output(layer, x), by_hand(x), atol=1e-4)


@pytest.mark.any_backend
def test_sparse_columns_and_heavy_tails_stay_informative_and_rare_pixels_small():
    random = np.random.default_rng(0)
    lit = np.arange(4000) % 200 == 0
    x = np.column_stack([lit * random.uniform(1e3, 5e3, 4000), random.lognormal(0, 2, 4000)])
    np.testing.assert_allclose(output(adapted(x, 500), x), by_hand(x), rtol=0.01, atol=0.01)
    pixels = np.zeros((4000, 800))
    pixels[:, 0] = 255 * lit
    assert output(adapted(pixels, 2000), pixels).max() == pytest.approx(2, rel=0.01)


def test_a_value_that_is_not_finite_stays_visible():
    layer = adapted(table(np.random.default_rng(0), 8), 8)
    assert not np.isfinite(output(layer, [[np.nan, np.inf, -np.inf, np.nan, np.inf]])).any()


@pytest.mark.any_backend
def test_adapt_stands_in_a_model_and_in_its_copy():
    x = np.linspace(0, 1, 64, dtype="float32")[:, None]
    model = kv.models.mlp(1, 1, depth=1)
    model.get_layer("standardise").adapt(x)
    for each in (copy.deepcopy(model), model):
        layer = adapted(x + 100, 32, each.get_layer("standardise"))
        np.testing.assert_allclose(output(layer, x), by_hand(x), atol=1e-5)


@only_on("jax", "tensorflow")
def test_it_adapts_under_xla_to_values_that_float16_cannot_hold():
    keras.config.set_dtype_policy("mixed_float16")
    x = np.random.default_rng(0).normal(9e4, 2e4, (64, 3)).astype("f")
    model = kv.models.mlp(3, 1, depth=1)
    model.compile("sgd", "mse", jit_compile=True)
    assert np.isfinite(fit(model, (x, x[:, 0] / 1e5), batch_size=32).history["loss"]).all()
    layer = model.get_layer("standardise")
    np.testing.assert_allclose(output(layer, x), by_hand(x), atol=1e-4)
    # TensorFlow keeps int32 variables on the host, where XLA on a GPU cannot reach them.
    assert BACKEND == "jax" or "int32" not in {w.dtype for w in layer.weights}


@pytest.mark.any_backend
@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_real_tables_score_as_they_do_standardised_by_hand(load):
    x, y = load(return_X_y=True)
    scores = []
    for inputs in (x, by_hand(x)):
        model = kv.models.mlp(x.shape[1], 3, seed=0)
        model.compile("adam", LOGITS)
        fit(model, (inputs[::2], y[::2]), epochs=10)
        scores.append(accuracy(model, inputs[1::2], y[1::2]))
    assert scores[0] == pytest.approx(scores[1], abs=0.012) and scores[0] > 0.9


def test_replicas_keep_the_statistics_of_the_whole_batch(tmp_path):
    x = table(np.random.default_rng(0), 32).astype("f")
    # Only the last replica sees it.
    x[15] = -999999
    np.save(tmp_path / "x.npy", x)
    command = [sys.executable, Path(__file__).with_name("replicas.py"), tmp_path]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = "01" if BACKEND == "torch" else "0"
    workers = [subprocess.Popen([*command, rank], env=env) for rank in ranks]
    try:
        assert not any(worker.wait(timeout=240) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    found = np.concatenate([np.load(tmp_path / f"variances_{rank}.npy") for rank in ranks])
    assert len(found) == 2 and np.array_equal(*found)
    np.testing.assert_allclose(found[0], adapted(x, 16).get_weights()[1], rtol=1e-5)


@pytest.mark.any_backend
def test_a_common_extreme_and_the_ends_of_a_few_levels_are_no_sentinels():
    turn = np.arange(64)
    x = np.column_stack([(turn % 2) * (1e3 + turn), turn % 8 == 0, np.minimum(turn % 8, 2)])
    np.testing.assert_allclose(output(adapted(x, 64), x), by_hand(x), atol=1e-4)


@pytest.mark.any_backend
def test_a_cap_and_a_rare_level_are_data():
    turn, amounts = np.arange(1000), np.random.default_rng(0).lognormal(size=1000)
    x = np.where(turn[:, None] % 100, np.column_stack([amounts, turn % 50 == 1]), [2000, 100])
    np.testing.assert_allclose(output(adapted(x, 500), x), by_hand(x), atol=1e-3)
