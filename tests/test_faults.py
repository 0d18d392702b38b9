"""All the components together, when things go wrong."""

import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import together
from helpers import Crash, fit, numpy, regression, same_arrays, two_layers

import keras_vanish as kv

FIXTURES = Path(__file__).parent / "fixtures"


def assert_as_if_unbroken(folder):
    expected = together.run()
    # Another seed, because the key of the noise must come from the backup.
    model, monitor, stopper = together.run(keras.callbacks.BackupAndRestore(folder), seed=99)
    assert same_arrays(model.get_weights(), expected[0].get_weights())
    assert np.array_equal(monitor.history.step_norms, expected[1].history.step_norms)
    assert stopper.message == expected[2].message and stopper.stopped_epoch == 7
    assert not folder.exists()


def test_a_killed_process_resumes_as_if_unbroken(tmp_path):
    killed = subprocess.run([sys.executable, together.__file__, tmp_path / "backup"])
    assert killed.returncode == -signal.SIGKILL
    assert_as_if_unbroken(tmp_path / "backup")


def test_ctrl_c_in_the_middle_of_pruning_resumes_as_if_unbroken(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        together.run(keras.callbacks.BackupAndRestore(tmp_path / "backup"), Crash(2))
    assert_as_if_unbroken(tmp_path / "backup")


@pytest.mark.filterwarnings("ignore:Training stopped before pruning")
def test_a_nan_batch_ends_the_run_with_the_last_good_weights():
    x, y = regression()

    def batches():
        for step in range(999):
            yield x[:8] * (np.nan if step == 9 else 1), y[:8]

    model, monitor, stopper = together.run(data=(batches(),), steps_per_epoch=4, batch_size=None)
    assert (stopper.reason, stopper.stopped_epoch) == ("diverged", 2)
    assert monitor.history.non_finite_steps.tolist() == [0, 0, 3]
    assert monitor.report().findings[-1].kind == "non_finite"
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_float16_overflow_skips_steps_and_is_no_fault():
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression()
    model, monitor, stopper = together.run(data=(x, 20 * y))
    skipped = monitor.history.non_finite_steps.sum()
    assert skipped > 0 and stopper.reason != "diverged" and not monitor.report().findings
    assert numpy(model.optimizer.iterations) == len(monitor.history.step_norms) - skipped
    assert np.mean(model.get_weights()[0] == 0) == 0.5


def test_the_same_objects_serve_a_second_fit_after_unfreezing_and_recompiling():
    model, monitor = two_layers(width=10), kv.callbacks.GradientMonitor()
    callbacks = (monitor, kv.callbacks.MagnitudePruning(0.5), kv.callbacks.PlateauStopping("loss"))
    for trainable, names, zeros in [(False, ["b"], [0, 0.5]), (True, ["a", "b"], [0.5, 0.5])]:
        model.layers[0].trainable = trainable
        model.compile(kv.optimizers.GradientNoise("adam"), "mse")
        for _ in range(2):
            fit(model, regression(), *callbacks, epochs=2)
            assert monitor.history.layers == names and monitor.history.epochs == [0, 1]
            assert [np.mean(w == 0) for w in model.get_weights()[::2]] == zeros


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.keras")), ids=lambda path: path.stem)
def test_files_from_released_versions_load_and_go_on_training(path):
    """Each backend wrote one of these, so this also shows that files cross backends."""
    model, saved = keras.saving.load_model(path), np.load(path.with_suffix(".npz"))
    np.testing.assert_allclose(numpy(model(saved["x"])), saved["predictions"], atol=1e-4)
    assert same_arrays(model.optimizer.variables[-1:], [saved["noise_key"]])
    fit(model, (saved["x"], saved["y"]))
    assert numpy(model.optimizer.iterations) == 2
    assert not np.allclose(numpy(model(saved["x"])), saved["predictions"])
