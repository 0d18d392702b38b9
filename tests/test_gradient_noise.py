import keras
import numpy as np
import pytest
from helpers import BACKEND, fit, numpy, only_on, regression, same_arrays, two_layers
from keras import layers, ops
from keras.optimizers import SGD, Adam
from scipy import stats

from keras_vanish.optimizers import GradientNoise


def noise_of(optimizer, updates=1, calls_per_update=1, gradient=0.0):
    """With SGD at rate 1, each update of two variables is minus the gradient and its noise."""
    variables = [keras.Variable(np.zeros((100, 100), "float32")) for _ in range(2)]
    positions = [np.zeros((2, 10_000))]
    for _ in range(updates):
        for _ in range(calls_per_update):
            optimizer.apply([ops.full((100, 100), gradient)] * 2, variables)
        positions.append(np.stack([v.numpy().ravel() for v in variables]))
    return -np.diff(positions, axis=0)


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


def test_variance_follows_the_formula():
    optimizer = GradientNoise(SGD(1.0), eta=0.3, gamma=0.7, seed=1)
    assert optimizer.stddev == pytest.approx(0.3**0.5)
    for t, noise in enumerate(noise_of(optimizer, 4)):
        assert stats.kstest(noise.ravel(), "norm", (0, (0.3 / (1 + t) ** 0.7) ** 0.5)).pvalue > 1e-3
    assert optimizer.stddev == pytest.approx((0.3 / 5**0.7) ** 0.5)


def test_noise_is_exactly_a_scaled_unit_stream():
    unit = noise_of(GradientNoise(SGD(1.0), eta=1, gamma=0, seed=4), 3)
    scaled = noise_of(GradientNoise(SGD(1.0), eta=0.01, seed=4), 3)
    deviations = np.sqrt(0.01 / np.arange(1, 4) ** 0.55)
    np.testing.assert_allclose(scaled, unit * deviations[:, None, None], atol=1e-6)


def test_entries_tensors_steps_and_seeds_are_independent():
    first, second = (noise_of(GradientNoise(SGD(1.0), seed=seed), 2) for seed in (7, 8))
    initializer = numpy(keras.initializers.RandomNormal(seed=7)((10_000,)))
    pairs = [
        (first[0, 0, 1:], first[0, 0, :-1]),
        (first[0, 0], first[0, 1]),
        (first[0], first[1]),
        (first[0], second[0]),
        (first[1], second[0]),
        (first[0, 0], initializer),
    ]
    assert max(correlation(*pair) for pair in pairs) < 0.04


@pytest.mark.parametrize("seed", [-1, 2**31, 2**70, np.int64(3)])
def test_any_integer_is_a_seed(seed):
    first, second = (noise_of(GradientNoise(SGD(1.0), seed=seed)) for _ in range(2))
    assert first.std() > 0.09 and np.array_equal(first, second)


def test_no_seed_follows_the_global_one_and_leaves_weights_alone():
    plain = keras.initializers.HeNormal().seed
    keras.utils.set_random_seed(0)
    first, second = GradientNoise(SGD(1.0)), GradientNoise(SGD(1.0))
    assert keras.initializers.HeNormal().seed == plain
    keras.utils.set_random_seed(0)
    again = noise_of(GradientNoise(SGD(1.0)))
    assert np.array_equal(noise_of(first), again)
    assert correlation(noise_of(second), again) < 0.04


@pytest.mark.parametrize(
    ("settings", "calls", "mean"),
    [
        ({"clipnorm": 50.0}, 1, 0.5),
        ({"clipvalue": 0.25}, 1, 0.25),
        ({"global_clipnorm": 50.0}, 1, 0.5 / 2**0.5),
        ({"gradient_accumulation_steps": 4}, 4, 2.0),
        ({"loss_scale_factor": 4.0}, 1, 0.5),
        ({"use_ema": True}, 1, 2.0),
    ],
)
def test_noise_comes_once_after_the_inner_settings(settings, calls, mean):
    optimizer = GradientNoise(SGD(1.0, **settings), eta=1, gamma=2, seed=0)
    updates = noise_of(optimizer, 2, calls, gradient=2.0)
    np.testing.assert_allclose(updates.std(axis=(1, 2)), [1, 0.5], rtol=0.03)
    np.testing.assert_allclose(updates.mean(axis=(1, 2)), mean, atol=0.03)


@pytest.mark.parametrize(
    "options",
    [{}, {"steps_per_execution": 2}, {"run_eagerly": True}, {"jit_compile": BACKEND != "torch"}],
)
@pytest.mark.in_step
def test_fit_adds_fresh_noise_to_every_row_of_an_embedding(options):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(3000, 40)])
    model.compile(GradientNoise(SGD(1.0), eta=1, gamma=1), "mse", loss_weights=0.0, **options)
    before = model.get_weights()[0]
    fit(model, (np.zeros((32, 1), "int32"), np.zeros((32, 1, 40))))
    assert (model.get_weights()[0] - before).var() == pytest.approx(1 + 1 / 2 + 1 / 3 + 1 / 4, 0.02)


def test_mixed_precision_changes_neither_the_step_nor_the_noise():
    moves = []
    for policy in ("float32", "mixed_float16"):
        keras.config.set_dtype_policy(policy)
        model = two_layers(GradientNoise(SGD(0.1), eta=1e-3, seed=0))
        before = model.get_weights()[0]
        x, y = regression(8)
        fit(model, (x, y / 4))
        moves.append(model.get_weights()[0] - before)
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    np.testing.assert_allclose(*moves, atol=3e-4)


def test_eta_zero_is_the_inner_optimizer():
    def inner():
        return keras.optimizers.AdamW(0.05, weight_decay=0.2, use_ema=True, clipnorm=0.5)

    models = [two_layers(inner()), two_layers(GradientNoise(inner(), eta=0))]
    for model in models:
        model.optimizer.exclude_from_weight_decay(var_names=["bias"])
        fit(model, regression(), epochs=2)
    assert same_arrays(*(model.get_weights() for model in models))


def test_learning_rate_callbacks_and_ema_swap_reach_the_inner_optimizer():
    inner = Adam(0.01, use_ema=True)
    model = two_layers(GradientNoise(inner))
    reduce = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=9)
    fit(model, regression(), reduce, keras.callbacks.SwapEMAWeights(True), epochs=3)
    assert numpy(inner.learning_rate) == pytest.approx(0.0025)
    assert numpy(model.optimizer.iterations) == 12 and model.optimizer.use_ema


def test_schedules_advance():
    optimizer = GradientNoise(SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)), 1, 0)
    np.testing.assert_allclose(noise_of(optimizer, 3).std(axis=(1, 2)), [1, 0.5, 0.25], rtol=0.03)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="newer Keras only")
def test_each_part_of_a_multi_optimizer_gets_its_own_noise():
    parts = keras.optimizers.OptimizerMap(SGD(1.0), {".*_1": SGD(1.0)})
    optimizer = GradientNoise(keras.optimizers.MultiOptimizer(parts), eta=1)
    first, second = noise_of(optimizer)[0]
    assert len(optimizer.optimizers) == 2 and correlation(first, second) < 0.04
    np.testing.assert_allclose([first.std(), second.std()], 1, rtol=0.03)


def test_resuming_from_a_file_is_bit_exact(tmp_path):
    model = two_layers(GradientNoise(Adam(0.01, gradient_accumulation_steps=3)))
    fit(model, regression())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        fit(each, regression())
    assert same_arrays(model.get_weights(), loaded.get_weights())


def test_set_weights_moves_all_the_state():
    first, second = GradientNoise(Adam(), seed=1), GradientNoise(Adam(), seed=2)
    noise_of(first, 2)
    noise_of(second)
    second.set_weights([variable.numpy() for variable in first.variables])
    assert same_arrays(first.variables, second.variables) and first.stddev == second.stddev


@only_on("tensorflow")
def test_a_custom_loop_under_autograph():
    import tensorflow as tf

    optimizer, weight = GradientNoise(SGD(1.0), eta=1, gamma=0), tf.Variable(tf.zeros(20_000))
    assert isinstance(optimizer, tf.keras.optimizers.Optimizer)
    step = tf.function(lambda: optimizer.apply([tf.zeros(20_000)], [weight]))
    for _ in range(4):
        step()
    assert weight.numpy().var() == pytest.approx(4, 0.04)


def test_an_optimizer_of_the_users_own_is_saved_and_loaded(tmp_path):
    class Own(SGD):
        pass

    model = two_layers(GradientNoise(Own(0.25)))
    fit(model, regression(8))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Own": Own}).optimizer
    assert type(loaded.inner_optimizer) is Own and numpy(loaded.learning_rate) == 0.25
