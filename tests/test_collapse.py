"""The rules that follow a run, on hand-made steps. Then the monitor's use of them in a fit."""

import pickle

import keras
import numpy as np
import pytest
from helpers import digits, fit, stack
from keras.optimizers import Adam

from keras_vanish._evidence import Steps
from keras_vanish._rules import collapse
from keras_vanish._rules.curve import Curve
from keras_vanish._rules.pace import Pace
from keras_vanish.callbacks import GradientMonitor

LAYERS = ["a", "b", "c"]
FALLING = 0.1 + 2.2 * np.exp(-np.arange(600) / 50)


def steps(losses, rates=0.01, norms=1.0):
    count = len(losses)
    places = np.array([(step, *divmod(step, 100)) for step in range(count)])
    rates, norms = np.full(count, rates)[:, None], np.full((count, 3), norms)
    return Steps(
        places, norms, np.array(losses, float), rates, np.zeros((count, 0)), np.zeros(count, bool)
    )


def follow(run):
    curve = Curve(LAYERS)
    events = [e for start in range(0, len(run), 64) for e in curve.follow(run[start : start + 64])]
    return events, curve


@pytest.mark.any_backend
@pytest.mark.parametrize("seed", range(8))
def test_the_onset_of_a_jump_is_found_in_noise_and_noise_alone_is_none(seed):
    random = np.random.default_rng(seed)
    at, losses = random.integers(200, 500), FALLING * random.lognormal(0, 0.3, 600)
    assert not follow(steps(losses))[0]
    losses[at:], norms = 2.3 * random.lognormal(0, 0.1, 600 - at), np.ones((600, 3)) * [9, 1, 1]
    norms[at, 1] = 5
    (event,), _ = follow(steps(losses, norms=norms))
    assert (event.step, event.epoch, event.batch) == (at, at // 100, at % 100)
    assert (event.kind, event.layer, event.action) == ("collapse", "b", None)


@pytest.mark.any_backend
def test_small_batches_with_a_rare_class_are_no_collapse():
    for seed in range(30):
        has_rare_row = np.random.default_rng(seed).random(1600) < 0.5
        assert not follow(steps(np.where(has_rare_row, 1.2, 0.2)))[0]
    # A trained model that its first updates ruin has few steps to compare with.
    assert follow(steps([0.1, 0.1, *[2.3] * 62]))[0][0].step == 2


@pytest.mark.any_backend
def test_a_mild_rise_counts_only_at_a_rate_never_tried():
    losses, late = FALLING + 0.5 * (np.arange(600) > 400), np.arange(600) >= 400
    restart = np.where(late | (np.arange(600) < 100), 0.1, 0.01)
    assert not follow(steps(losses, restart))[0]
    (event,), _ = follow(steps(losses, np.where(late, 0.1, 0.01)))
    assert event.description() == (
        "At epoch 5, batch 2, the loss jumped from 0.102 to 0.6, first in a. "
        "The rate had risen from 0.01 to 0.1."
    )


@pytest.mark.any_backend
def test_death_and_overflow_name_their_layer():
    norms = np.ones((600, 3))
    norms[300:, :2] = 0
    (event,), _ = follow(steps(np.full(600, 2.3), norms=norms))
    assert (event.kind, event.step, event.layer) == ("dead_units", 300, "b")
    norms[300:] = [1, np.inf, np.inf]
    (event,), _ = follow(steps(np.where(np.arange(600) > 300, np.nan, FALLING), norms=norms))
    assert (event.kind, event.step, event.layer) == ("non_finite", 300, "b")
    # At a finite loss, that is loss scaling at work.
    assert not follow(steps(FALLING, norms=norms))[0]


@pytest.mark.any_backend
def test_a_ramp_is_dated_after_the_runs_best_and_cut_to_the_rate_that_did_the_work():
    ramp = 0.01 * 2 ** (np.maximum(np.arange(192) - 64, 0) / 32)
    losses = np.maximum(0.1 + 2.2 * np.exp(-np.arange(192) / 25), 8 * ramp - 0.4)
    setback = follow(steps(losses, ramp))[1].setback()
    assert 128 < setback.onset.step < 176 and setback.at_a_new_rate
    assert 0.01 <= setback.good_rates[0] < 0.012 and setback.onset.usual_rate == 0.02


def jump(rate, loss=3):
    late = np.arange(600) >= 400
    _, curve = follow(steps(np.where(late, loss, FALLING), np.where(late, rate, 0.01))[:448])
    return curve.setback()


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([0.1], [2.3], "weights"),
        ([0.1], [np.inf], "weights"),
        ([2.3], [2.3], "data"),
        ([np.inf], [np.inf], "data"),
        # Ordered rows: the old weights suit only the part that is like their last batches.
        ([9.0, 0.1, 0.1, 0.1], [2.3], "data"),
        # The rare large targets have been learned.
        ([0.1] * 23 + [900], [2.3], "unknown"),
        # It has healed since.
        ([0.1], [0.2], "unknown"),
        ([np.nan], [2.3], "unknown"),
    ],
)
def test_the_weights_are_blamed_only_if_old_ones_suit_all_batches_since(old, new, expected):
    old, new = (np.repeat(losses, 24 // len(losses)) for losses in (old, new))
    assert collapse.blame(old, new, best=0.1, least_rise=1.0) == expected


@pytest.mark.any_backend
def test_only_a_spike_is_acted_on_before_the_run_could_heal():
    assert collapse.is_ripe(jump(0.8)) and not collapse.is_ripe(jump(0.01))
    # A warm-up that ends in one step often costs the loss something for a while.
    assert not collapse.is_ripe(jump(0.8, loss=1.5))
    age = np.arange(600) - 400
    for fading, is_ripe in ((1.0, True), (0.985, False)):
        losses = np.where(age >= 0, 0.1 + 30 * fading ** np.abs(age), FALLING)
        assert collapse.is_ripe(follow(steps(losses)[:512])[1].setback()) == is_ripe


@pytest.mark.any_backend
def test_the_cap_falls_to_a_rate_that_went_well_and_rises_only_when_that_is_safe():
    def caps(pace, wanted):
        seen = []
        for step in range(500, 1500, 100):
            if pace.relax(np.float32([wanted]), [0.01], step):
                seen.append(float(pace.caps[0]))
        return seen

    pace = Pace(1)
    pace.lower(jump(0.01), [0.01], 448)
    assert pace.caps == pytest.approx(0.0025)
    assert caps(pace, 0.01) == pytest.approx([0.005, np.inf])
    pace = Pace(1)
    pace.lower(jump(0.8), [0.01], 448)
    assert pace.caps == pytest.approx(0.01) and not caps(pace, 0.8)
    assert caps(pace, 0.03) == pytest.approx([0.02, 0.1])
    pace = Pace(1)
    pace.lower(jump(0.8, loss=0.5), [0.01], 448)
    assert pace.caps == pytest.approx(0.1)


def test_the_monitor_tells_when_and_why_and_sees_units_die():
    keras.utils.set_random_seed(0)
    model, (x, y) = stack(3, head="linear", optimizer=Adam(0.005)), digits()
    monitor = GradientMonitor(per_step=True, sample=x[:100].tolist(), verbose=0)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 1.0 if epoch >= 4 else 0.005)
    fit(model, (x, y), monitor, scheduler, epochs=7, batch_size=20)
    report, history = monitor.report(), pickle.loads(pickle.dumps(monitor.history))
    cause = report.findings[0]
    assert (report.verdict, cause.kind, cause.values["epoch"]) == ("fails", "collapse", 4)
    assert cause.values["batch"] <= 2 and cause.layers[0] in history.layers
    assert "The rate had risen from 0.005 to 1." in cause.evidence
    outputs = x[:100]
    for index, layer in enumerate(model.layers[:3]):
        outputs = np.maximum(outputs @ layer.kernel.numpy() + layer.bias.numpy(), 0)
        assert history.dead[-1, index] == np.mean(outputs.max(0) == 0)
        spread = outputs.var(0).mean() ** 0.5
        assert history.output_spread[-1, index] == pytest.approx(spread, 1e-3, 1e-5)
    assert history.dead[3, :3].max() < 0.5 < history.dead[-1, :3].max()
    for per_step, at in ((False, 4.5), (True, 121)):
        heat, _ = history.plot(per_step=per_step)
        (marks,) = [line for line in heat.lines if line.get_label() == "collapse began"]
        assert marks.get_xdata()[0] == pytest.approx(at, rel=0.02) and len(heat.figure.axes) == 7


def test_an_epoch_that_went_to_nan_is_dated_and_drawn_as_such():
    x, y = digits(96)
    x[60] = np.nan
    monitor = GradientMonitor(verbose=0)
    fit(stack(1, "tanh", head="linear"), (x, y), monitor)
    found = {finding.kind: finding for finding in monitor.report().findings}
    assert "non_finite" in found and found["collapse"].values["step"] == 7
    colours, failed = monitor.history.plot()[0].images
    assert colours.get_array().mask.all() and failed.get_array().all()
    with pytest.raises(ValueError, match=r"GradientMonitor\(per_step=True\)"):
        monitor.history.plot(per_step=True)


def test_a_sample_of_the_wrong_shape_is_refused_before_training():
    model = stack(1)
    with pytest.raises(ValueError, match="`sample` must be inputs that the model"):
        fit(model, digits(16), GradientMonitor(sample=np.zeros((4, 3))))
    assert int(model.optimizer.iterations) == 0
