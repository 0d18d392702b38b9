"""Each undocumented Keras name that `_backend` uses, so that an upgrade fails here first."""

import re
from pathlib import Path

import keras
import pytest
from helpers import fit, regression, two_layers

import keras_vanish
from keras_vanish import callbacks
from keras_vanish._backend import keras_internals, keras_version

PACKAGE = Path(keras_vanish.__file__).parent
# Only some objects have these, and nothing is lost without them but an option or a detail.
RARER_NAMES = {
    "optimizer": "_exclude_from_weight_decay _exclude_from_weight_decay_pattern "
    "_model_variables_moving_average",
    "model": "_eval_epoch_iterator",
    "tensor": "_keras_history",
    "swap": "_ema_weights_in_model",
    "metric": "_direction",
    "lambda": "_output_shape",
}  # fmt: skip


@pytest.mark.in_step
def test_the_names_exist():
    model = two_layers(keras.optimizers.SGD(use_ema=True))
    model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    fit(model, regression(8))
    graph = keras.Model(model.inputs, model.outputs)
    assert keras_version.missing_names(model) == keras_version.missing_names(graph) == []
    owners = {
        "optimizer": model.optimizer,
        "model": model,
        "lambda": keras.layers.Lambda(abs),
        "metric": keras.metrics.AUC(),
        "tensor": model.outputs[0],
        "swap": keras.callbacks.SwapEMAWeights(),
    }
    for kind, names in RARER_NAMES.items():
        assert [name for name in names.split() if not hasattr(owners[kind], name)] == []


@pytest.mark.any_backend
def test_the_list_is_complete():
    used = re.findall(r"\w\.(_[a-z]\w+)", (PACKAGE / "_backend/keras_internals.py").read_text())
    checked = [name for names in keras_version.NAMES.values() for name in names]
    assert set(used) - {"_backend"} <= {*checked, *" ".join(RARER_NAMES.values()).split()}


@pytest.fixture
def later_keras(monkeypatch):
    monkeypatch.setitem(keras_version.NAMES, "optimizer", ("_renamed_since",))


@pytest.mark.any_backend
@pytest.mark.parametrize(
    "use",
    [
        lambda model: fit(model, regression(), callbacks.TrainingGuard()),
        lambda model: fit(model, regression(), callbacks.GradientMonitor()),
        lambda model: fit(model, regression(), callbacks.MagnitudePruning()),
        lambda model: keras_vanish.diagnose(model, *regression()),
        lambda model: keras_vanish.repair(model, *regression()),
        lambda model: keras_vanish.optimizers.GradientNoise().build(model.weights),
    ],
)
def test_a_missing_name_is_told_before_the_first_step_with_the_versions_that_work(use, later_keras):
    model = two_layers()
    with pytest.raises(RuntimeError, match=r"lacks .*_renamed_since.*keras>=3.12,<3.17"):
        use(model)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.any_backend
@pytest.mark.filterwarnings("ignore:PlateauStopping is not being called")
def test_the_stopper_needs_no_undocumented_name(later_keras, monkeypatch):
    for name in ("copy_of_loss", "compute_loss", "all_layers", "optimized_variables"):
        monkeypatch.delattr(keras_internals, name)
    monkeypatch.setattr(keras_internals, "_FIT_LOCALS", {"renamed_since"})
    model, stopper = two_layers(), callbacks.PlateauStopping(patience=2, mode="max", verbose=0)
    options = {"validation_data": regression(), "validation_freq": 2, "epochs": 20}
    losses = fit(model, regression(), stopper, **options).history["val_loss"]
    assert len(losses) == 3 and "_renamed_since" in stopper.message
    assert model.evaluate(*regression(), 8, verbose=0) == pytest.approx(losses[0])


@pytest.mark.in_step
def test_a_callback_can_see_the_arguments_of_fit():
    model, seen = two_layers(), {}
    spy = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: seen.update(keras_internals.fit_locals(model))
    )
    fit(
        model, regression(), spy, epochs=3, initial_epoch=2, validation_split=0.5, validation_freq=7
    )
    assert spy in seen["callbacks"].callbacks and len(seen["validation_data"][0]) == 16
    assert (seen["initial_epoch"], seen["validation_freq"]) == (2, 7)
    assert (seen["epochs"], seen["epoch_iterator"].num_batches) == (3, 2)


@pytest.mark.any_backend
def test_only_the_backend_package_imports_a_backend():
    for path in PACKAGE.rglob("*.py"):
        banned = r"keras\.src" if "_backend" in path.parts else r"keras\.src|jax|tensorflow|torch"
        assert not re.search(rf"^\s*(import|from) ({banned})\b", path.read_text(), re.M), path
