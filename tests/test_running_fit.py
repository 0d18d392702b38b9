"""How the callbacks live inside `fit`: order, reuse, resuming, pickling and printing."""

import contextlib
import io
import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import together
from helpers import Crash, fit, only_on, regression, same_arrays, two_layers
from keras.callbacks import BackupAndRestore, LambdaCallback

import keras_vanish as kv
from keras_vanish._fit.batches import Batches

FIXTURES = Path(__file__).parent / "fixtures"


def crash_after(last):
    def crash(epoch, logs):
        if epoch == last:
            raise RuntimeError("power cut")

    return LambdaCallback(on_epoch_end=crash)


def resumable(folder, *extra, epochs=4, patience=9):
    """The layers are not named, so each call numbers them anew. The first epoch is the best."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    stopper = kv.callbacks.PlateauStopping("loss", patience, mode="max", verbose=0)
    monitor = kv.callbacks.GradientMonitor()
    fit(model, regression(), BackupAndRestore(folder), monitor, stopper, *extra, epochs=epochs)
    return model.get_weights(), monitor.history, stopper


@pytest.mark.parametrize(
    ("policy", "crash", "patience"),
    [("bfloat16", 1, 9), ("float32", 3, 9), ("float32", 1, 1)],
    ids=["bfloat16", "after the last epoch", "after the stop"],
)
def test_a_rebuilt_model_resumes_with_its_history_and_best_weights(
    policy, crash, patience, tmp_path
):
    keras.config.set_dtype_policy(policy)
    weights, history, stopper = resumable(tmp_path / "a", patience=patience)
    with pytest.raises(RuntimeError, match="power cut"):
        resumable(tmp_path / "b", crash_after(crash), patience=patience)
    found = resumable(tmp_path / "b", patience=patience)
    assert same_arrays(found[0], weights) and found[2].message == stopper.message
    assert same_arrays(found[1].norms[: len(history.norms)], history.norms)


@pytest.mark.parametrize("file", ["GradientMonitor_0/epoch_0", "PlateauStopping_0/best_0"])
@pytest.mark.any_backend
def test_a_damaged_file_is_named_and_survived(file, tmp_path):
    with pytest.raises(RuntimeError):
        resumable(tmp_path, crash_after(1))
    path = tmp_path / "keras_vanish_v1" / f"{file}.npz"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        _, history, stopper = resumable(tmp_path)
    # A best epoch that cannot be restored is not claimed.
    expected = ([1, 2, 3], 0) if "Monitor" in file else ([0, 1, 2, 3], 2)
    assert (history.epochs, stopper.best_epoch) == expected


def test_a_backup_and_pickles_of_format_1_still_open(tmp_path):
    old = FIXTURES / "0.1.1"
    shutil.copytree(old / "backup", tmp_path / "backup")
    run = together.run(together.COMPONENTS, BackupAndRestore(tmp_path / "backup"))
    history = pickle.loads((old / "history.pickle").read_bytes())
    assert history.epochs == [0, 1, 2, 3] and run.model.history.epoch[0] == 4
    assert same_arrays(run.monitor.history.norms[:4], history.norms)
    assert history.events == [] and np.isnan(history.dead).all() and len(history.plot()) == 2
    assert run.stopper.best_epoch >= 3 and run.pruning.current_sparsity == 0.5
    comparison = pickle.loads((old / "comparison.pickle").read_bytes())
    assert "loss after the last epoch" in repr(comparison) and len(comparison.plot()) == 2


def test_a_backup_and_pickled_callbacks_of_format_2_still_open(tmp_path):
    """Both come from `together`'s fit, with NaN in the second batch."""
    old = FIXTURES / "0.3.0"
    shutil.copytree(old / "backup", tmp_path / "backup")
    run = together.run(together.COMPONENTS, BackupAndRestore(tmp_path / "backup"))
    assert run.model.history.epoch[0] == 4 and run.monitor.history.epochs[:5] == [0, 1, 2, 3, 4]
    _, _, monitor, guard = copies = pickle.loads((old / "callbacks.pickle").read_bytes())
    for events in (run.guard.events, guard.events, monitor.history.events):
        assert [event.step for event in events[:4]] == [1, 5, 9, 13]
    assert monitor.report().verdict
    fit(two_layers(), regression(), *copies, epochs=4)
    assert monitor.history.epochs == [0, 1, 2, 3] and not guard.events


def test_a_callback_list_serves_again_even_after_a_crash():
    run, crash = together.build(), Crash(1, error=RuntimeError)
    callbacks = keras.callbacks.CallbackList([*run.callbacks, crash], True, model=run.model)
    listed = list(callbacks.callbacks)
    with pytest.raises(RuntimeError):
        run.model.fit(*regression(), 8, 4, callbacks=callbacks, verbose=0)
    crash.at = None
    for _ in range(2):
        run.model.fit(*regression(), 8, 4, callbacks=callbacks, verbose=0)
        assert len(run.monitor.history.step_norms) == 16 and callbacks.callbacks == listed


def test_callbacks_can_be_pickled_after_a_fit_and_used_again():
    run = together.run()
    stopper, pruning, monitor, _ = copies = pickle.loads(pickle.dumps(run.callbacks))
    assert (stopper.message, pruning.current_sparsity) == (run.stopper.message, 0.5)
    assert repr(monitor.report()) == repr(run.monitor.report())
    fit(two_layers(), regression(), *copies, epochs=4)
    assert monitor.history.epochs == [0, 1, 2, 3]


def test_a_loop_of_the_users_own_is_served_and_told_what_it_loses():
    model, monitor = two_layers(), kv.callbacks.GradientMonitor()
    callbacks = keras.callbacks.CallbackList([monitor], model=model)
    with pytest.warns(UserWarning, match="will not resume"):
        callbacks.on_train_begin()
    callbacks.on_epoch_begin(0)
    for batch in range(3):
        callbacks.on_train_batch_begin(batch)
        model.train_on_batch(*regression())
    callbacks.on_epoch_end(0, {})
    callbacks.on_train_end()
    assert monitor.history.records[0].steps == 3


@pytest.mark.any_backend
def test_kept_batches_are_bounded_and_span_the_epoch():
    batches = Batches()
    for index in range(1000):
        if batches.is_due():
            batches.keep(None, (np.full((512, 2), index), None))
    assert [batch[0][0, 0] for batch in batches.kept] == list(range(0, 1000, 128))


@pytest.mark.any_backend
def test_results_print_on_a_stdout_that_has_only_ascii():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="θ")])
    # TensorFlow allows such a name only outside a graph.
    model.compile("sgd", "mse", run_eagerly=True)
    monitor, out = kv.callbacks.GradientMonitor(), io.TextIOWrapper(io.BytesIO(), "ascii")
    fit(model, regression(), monitor)
    with contextlib.redirect_stdout(out):
        monitor.summary()
        print(monitor.report(), kv.compare({"θ": two_layers}, *regression(), 1, 1), flush=True)
    assert out.buffer.getvalue().count(b"\\u03b8") >= 3


@only_on("tensorflow")
def test_no_int32_variable_takes_part_in_the_step():
    """TensorFlow keeps those on the host, out of the reach of a step compiled for a GPU."""
    import tensorflow as tf

    made = []
    with tf.variable_creator_scope(lambda make, **k: made.append(make(**k)) or made[-1]):
        model = kv.models.mlp(4, 2, depth=8)
        model.compile(kv.optimizers.GradientNoise("adam"), "mse", jit_compile=True)
        fit(model, regression(), *together.build().callbacks, epochs=4)
    assert {variable.dtype.name for variable in made} == {"float32", "int64"}
