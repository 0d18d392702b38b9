"""What every public class and builder promises."""

import inspect
import re
import sys

import keras
import numpy as np
import pytest
from helpers import fit, numpy, only_on, regression, same_arrays, two_layers
from keras import layers

import keras_vanish as kv
from keras_vanish._backend import keras_internals

LAYERS = {
    "DeepStack": lambda **k: kv.layers.DeepStack(5, "gelu", recompute=True, total_depth=9, **k),
    "Dense": lambda **k: kv.layers.Dense(3, **k),
    "DenseBlock": lambda **k: kv.layers.DenseBlock(
        3, layers.LeakyReLU(0.1), "he_uniform", "after", 0.1, **k
    ),
    "Normalization": lambda **k: kv.layers.Normalization(**k),
    "ResidualConv2D": lambda **k: kv.layers.ResidualConv2D(3, strides=2, activation="prelu", **k),
    "ResidualDense": lambda **k: kv.layers.ResidualDense(
        3, keras.activations.tanh, rezero=True, preactivation=False, **k
    ),
    "ShapedActivation": lambda **k: kv.layers.ShapedActivation("relu", 30, **k),
}
MODELS = {
    "mlp": lambda: kv.models.mlp((2, 2, 4), 2, 14, 4, input_noise=0.1),
    "recurrent": lambda: keras.Sequential(
        [
            keras.Input((2, 2, 4)),
            layers.Reshape((4, 4)),
            kv.models.recurrent((4, 4), 2, 2, 3, dropout=0.1),
        ]
    ),
    "residual_mlp": lambda: kv.models.residual_mlp((2, 2, 4), 2, width=[4, 3]),
    "resnet": lambda: kv.models.resnet((2, 2, 4), 2, 4, 2, output_activation="tanh"),
}
IMAGES = regression(64)[0].reshape(16, 2, 2, 4), regression(16)[1]


def around(name):
    return keras.Sequential(
        [keras.Input((2, 2, 4)), LAYERS[name](), layers.Flatten(), layers.Dense(2)]
    )


def test_the_suite_covers_the_public_api():
    assert set(LAYERS) == set(kv.layers.__all__)
    assert {*MODELS, "to_stock"} == set(kv.models.__all__)


@pytest.mark.any_backend
@pytest.mark.parametrize("name", MODELS)
def test_no_layer_pretends_to_be_one_of_keras(name):
    for kind in map(type, keras_internals.all_layers(MODELS[name]())):
        assert getattr(sys.modules[kind.__module__], kind.__name__) is kind


@pytest.mark.parametrize(
    "make", [*LAYERS.values(), lambda: kv.optimizers.GradientNoise("adamw", 0.3, 0.1, 5)]
)
def test_config_round_trip(make):
    config = keras.saving.serialize_keras_object(make())
    assert (
        keras.saving.serialize_keras_object(keras.saving.deserialize_keras_object(config)) == config
    )


@pytest.mark.parametrize("name", [*LAYERS, *MODELS])
def test_train_save_and_load(name, tmp_path):
    model = MODELS[name]() if name in MODELS else around(name)
    model.compile(kv.optimizers.GradientNoise("adam"), "mse")
    fit(model, IMAGES)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert same_arrays([model(IMAGES[0])], [loaded(IMAGES[0])])
    assert same_arrays(model.optimizer.variables, loaded.optimizer.variables)


# Normalization keeps out of mixed precision.
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "Normalization"])
def test_dtype_shape_and_freezing(name):
    layer = LAYERS[name](dtype="mixed_float16", trainable=False)
    output = layer(IMAGES[0])
    assert (
        keras.backend.standardize_dtype(output.dtype) == "float16"
        and np.isfinite(numpy(output)).all()
    )
    assert tuple(output.shape) == tuple(layer.compute_output_shape(IMAGES[0].shape))
    assert all(weight.dtype == "float32" and not weight.trainable for weight in layer.weights)


@only_on("jax", "tensorflow")
@pytest.mark.parametrize("name", kv.callbacks.__all__)
def test_callbacks_cause_no_retrace(name):
    calls = []
    model = two_layers(kv.optimizers.GradientNoise())
    model.compile(
        model.optimizer, lambda y, out: calls.append(1) or keras.losses.mean_squared_error(y, out)
    )
    callback = getattr(kv.callbacks, name)(**({"monitor": "loss"} if "Stop" in name else {}))
    fit(model, regression(8), callback)
    traced = len(calls)
    fit(model, regression(8), callback, epochs=4)
    assert len(calls) == traced


GOOD = {
    "role": "turn",
    "weight": "bias",
    "cell": "gru",
    "steps": 9,
    "input_shape": (4, 4),
    "outputs": 2,
    "units": 4,
    "filters": 4,
    "depth": 4,
    "activation": "relu",
}
BAD = {
    "max_bad_share": 1,
    "max_rollbacks": -1,
    "sample": "rows",
    "cell": "rnn",
    "model_or_layer": "lstm",
    "steps": 0,
    "weight": "gain",
    "class_weight": [1, 2],
    "role": "middle",
    "sample_weight": "heavy",
    "shuffle": "yes",
    "validation_data": 3,
    "validation_split": 1.5,
    "activation": "rleu", "center": 1, "depth": 0, "dropout": 1.0, "end_epoch": -1, "epochs": 0,
    "eta": float("nan"), "exclude": "head", "filters": 2.5, "gamma": -1, "initializer": "hee",
    "inner_optimizer": "adma", "input_noise": -1, "input_shape": (None, 4), "kernel_size": 0,
    "log_dir": 3, "min_delta": -1, "mode": "up", "monitor": 3, "normalization": "batch",
    "output_activation": "sofmax", "outputs": True, "patience": 1.5, "per_step": "yes",
    "preactivation": None, "recompute": "no", "relative": 0, "residual": 1, "scope": "all",
    "restore_best_weights": None, "rezero": "no", "seed": "0", "seeds": 0, "sparsity": 80,
    "start_epoch": "1", "start_from_epoch": -1, "strides": (1, 0), "target": "low", "model": "mlp",
    "total_depth": 1, "units": -1, "verbose": 5, "width": [4, 0], "variants": {"a": 1},
    "batch_size": 0, "x": None,
}  # fmt: skip
PUBLIC = [
    getattr(module, name)
    for module in (kv.callbacks, kv.initializers, kv.layers, kv.models, kv.optimizers)
    for name in module.__all__
    # Its arguments are those of Keras's layer, which checks them.
    if name != "Dense"
] + [kv.compare, kv.diagnose, kv.repair]


@pytest.mark.any_backend
@pytest.mark.parametrize("function", PUBLIC)
def test_each_bad_argument_gets_a_clear_error(function):
    x, y = regression()
    good = {**GOOD, "model": two_layers(), "x": x, "y": y, "variants": {"a": two_layers}}
    good["model_or_layer"] = kv.models.recurrent((3, 1), 1, width=2)
    good["input_shape"] = (4, 4) if function is kv.models.recurrent else good["input_shape"]
    names = [
        n
        for n in inspect.signature(
            function.__init__ if inspect.isclass(function) else function
        ).parameters
        if n != "self"
    ]
    for name in set(names) - {"name", "kwargs", "fit_arguments", "y"}:
        with pytest.raises(ValueError) as error:
            function(**{**{n: good[n] for n in names if n in good}, name: BAD[name]})
        assert re.match(rf"`{name}` must be .+\. Received: {name}=.+\. \w", str(error.value))


@pytest.mark.any_backend
def test_misplaced_optimizer_settings_are_refused():
    with pytest.raises(ValueError, match=r"SGD\(clipnorm=1.0\)"):
        kv.optimizers.GradientNoise(clipnorm=1.0)
    with pytest.raises(ValueError, match="loss scaling outside"):
        kv.optimizers.GradientNoise(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
