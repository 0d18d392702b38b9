"""Finite batches that are far out of line: the rules on hand-made sizes, then drawn runs."""

from dataclasses import replace

import drawn_runs
import keras
import numpy as np
import pytest
from helpers import fit
from keras import layers
from keras.optimizers import SGD, Adam

from keras_vanish._evidence import Steps
from keras_vanish._rules import oddity, outliers
from keras_vanish.callbacks import TrainingGuard


def sudden(losses):
    """Return the steps that are pointed out, when they come in readings of 16."""
    count = len(losses)
    places = np.arange(count)[:, None] * (1, 0, 1)
    sizes, ones = np.column_stack([losses, np.ones(count), np.zeros(count)]), np.ones((count, 1))
    steps = Steps(places, ones, np.array(losses), ones, sizes, np.zeros(count, bool))
    watch = outliers.SizeWatch()
    return [n for at in range(0, count, 16) for n in watch.sudden(steps[at : at + 16]).numbers]


@pytest.mark.any_backend
@pytest.mark.parametrize("seed", range(8))
def test_a_lone_wild_step_is_pointed_out_once_in_any_unit(seed):
    random = np.random.default_rng(seed)
    losses, at = random.lognormal(0, 0.5, 96) * 10 ** random.uniform(-9, 9), random.integers(96)
    assert not sudden(losses)
    losses[at] *= 1e4
    assert sudden(losses) == [at]


@pytest.mark.any_backend
def test_a_size_that_lasts_becomes_usual_and_a_very_good_first_step_sets_none():
    assert sudden([1.0] * 20 + [1e4] * 20 + [1.0] * 20 + [1e4] + [1.0] * 19) == [20]
    assert not sudden([1e-9] + [1.0] * 31)


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("earlier", "now", "without", "time_left", "is_wrecked"),
    [
        (0.1, 0.1, 0.9, 9, True),
        (0.8, 0.85, 0.9, 0, False),
        # It is catching up, which counts only if there is time for that.
        (0.1, 0.3, 0.9, 3, False),
        (0.1, 0.3, 0.9, 0, True),
        # Leaving the batch out is no better, or could not be tried.
        (-9, -9, 0.05, 9, False),
        (-9, -9, np.nan, 9, False),
        (np.nan, np.nan, 0.9, 9, False),
    ],
)
def test_a_model_is_wrecked_only_if_it_stays_far_behind(
    earlier, now, without, time_left, is_wrecked
):
    assert outliers.Skills(earlier, now, without, time_left, 0.8).is_wrecked == is_wrecked


@pytest.mark.any_backend
def test_a_far_input_is_a_sentinel_only_as_one_value_in_a_column_that_varies():
    inputs = np.random.default_rng(0).normal(size=(200, 2)) * [1, 0] + [0, 7]
    inputs[:5, 1] = 8

    def found(*rows):
        tables = oddity.Rows(np.array(rows), None), oddity.Rows(inputs, None)
        return oddity.has_sentinel_input(*tables), oddity.has_sparse_feature(*tables)

    assert found([-999, 7], [-999, 7]) == found([1e30, 1e30]) == (True, False)
    assert found([0, 5e3]) == (False, True)
    assert found([80, 7]) == found([80, 5e3]) == found([2e3, 7], [9e3, 7]) == (False, False)


@pytest.mark.any_backend
def test_a_far_target_is_a_sentinel_only_as_one_value_that_the_inputs_do_not_foretell():
    random = np.random.default_rng(0)
    ordinary = oddity.Rows(random.normal(size=(200, 3)), random.normal(size=(200, 1)))
    inputs, same = random.normal(size=(4, 3)), np.full((4, 1), -999.0)
    assert oddity.has_sentinel_target(oddity.Rows(inputs, same), ordinary)
    assert not oddity.has_sentinel_target(oddity.Rows(inputs + np.eye(3)[1] * 3, same), ordinary)
    assert not oddity.has_sentinel_target(oddity.Rows(inputs, same - 1), ordinary)
    assert oddity.has_sentinel_target(oddity.Rows(inputs, same + 1e6), ordinary)
    assert oddity.has_sentinel_target(oddity.Rows(np.tile(same, 3), same), ordinary)
    assert not oddity.has_sentinel_target(oddity.Rows(inputs, same + inputs[:, :1]), ordinary)


def train(x, y, optimizer, *callbacks, norm=False):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(16), *[layers.BatchNormalization()] * norm, layers.ReLU()]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    model.compile(optimizer, "mse")
    fit(model, (x, y), *callbacks, batch_size=16, epochs=4)
    return model


def table():
    x = np.random.default_rng(0).normal(size=(2400, 4)).astype("float32")
    return x, x[:, 1] + np.abs(x[:, 2])


@pytest.mark.parametrize(
    ("make", "norm", "row"),
    [
        (lambda: SGD(0.02), False, 900),
        pytest.param(lambda: SGD(0.02), False, 0, marks=pytest.mark.any_backend),
        pytest.param(lambda: Adam(0.003), False, 40, marks=pytest.mark.any_backend),
        (lambda: SGD(0.02), True, 2390),
    ],
    ids=["overflow", "first batch", "stalled Adam", "statistics"],
)
def test_a_sentinel_that_wrecks_the_model_is_left_out(make, norm, row):
    x, y = table()
    bad, guard = x.copy(), TrainingGuard(verbose=0)
    bad[row] = -999_999
    errors = [
        np.mean((train(bad, y, make(), *some, norm=norm).predict_on_batch(x)[:, 0] - y) ** 2)
        for some in ([guard], [])
    ]
    assert errors[0] < 0.05 * y.var() and not errors[1] < 3 * errors[0]
    first = next(event for event in guard.events if event.action == "rolled_back")
    assert (first.kind, first.batch) == ("outlier", row // 16) and not guard.stopped


def test_a_sentinel_target_is_left_out_before_a_stopper_gives_up():
    x, y = table()
    bad, stopper = y.copy(), keras.callbacks.EarlyStopping("loss", patience=2)
    bad[[300, 1100, 2000]] = -9999
    model = train(x, bad, Adam(0.01), stopper, TrainingGuard(verbose=0))
    assert np.mean((model.predict_on_batch(x)[:, 0] - y) ** 2) < 0.05 * y.var()


@pytest.mark.any_backend
@pytest.mark.parametrize("odd", ["rare targets", "fixed penalty", "new regime", "sparse column"])
def test_clean_data_that_looks_like_a_sentinel_is_learned_from(odd):
    x, y = table()
    is_odd = np.arange(len(x)) >= 1600 if odd == "new regime" else np.arange(len(x)) % 300 == 299
    size, amount = (5000, 5) if odd == "sparse column" else (5, 200)
    x[:, 0], y = size * is_odd, y + amount * is_odd
    y = np.where(is_odd, -1000, y) if odd == "fixed penalty" else y
    guard, norm = TrainingGuard(), odd == "sparse column"
    guarded, plain = (train(x, y, Adam(0.01), *some, norm=norm) for some in ([guard], []))
    assert not guard.events
    np.testing.assert_allclose(*(m.history.history["loss"] for m in (guarded, plain)), 0.01)


def seeds(count):
    """The first on each backend, and the rest on one."""
    return [0, *(pytest.param(n, marks=pytest.mark.any_backend) for n in range(1, count))]


@pytest.mark.parametrize("seed", seeds(10))
def test_a_drawn_clean_run_ends_no_worse_with_the_guard(seed):
    run = replace(drawn_runs.clean(seed), steps=300)
    assert drawn_runs.score(run, TrainingGuard(verbose=0)) >= drawn_runs.score(run) - 0.03


@pytest.mark.parametrize("seed", seeds(len(drawn_runs.DISTURBANCES)))
def test_a_drawn_disturbed_run_ends_no_worse_with_the_guard_and_has_learned(seed):
    run = replace(drawn_runs.disturbed(seed), steps=800, batch_size=16)
    guarded = drawn_runs.score(run, TrainingGuard(verbose=0))
    assert guarded >= max(drawn_runs.score(run) - 0.03, 0.6)
