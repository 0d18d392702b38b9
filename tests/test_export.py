"""Models leave Python, and come back from older releases, with the same predictions."""

import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from fixtures.make_builders import BUILDERS
from helpers import BACKEND, fit, numpy, only_on, regression
from keras import layers

import keras_vanish as kv

OLD = Path(__file__).parent / "fixtures" / "0.1.1"


def run_saved_model(path, x):
    import tensorflow as tf

    loaded = tf.saved_model.load(path)
    return loaded.serve(x)


def run_onnx(path, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def run_litert(path, x):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(path).get_signature_runner()
    (output,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    return output


@pytest.mark.parametrize(
    ("kind", "file", "run"),
    [
        pytest.param(
            "tf_saved_model", "model", run_saved_model, marks=only_on("jax", "tensorflow")
        ),
        pytest.param("onnx", "model.onnx", run_onnx, marks=only_on("tensorflow", "torch")),
        pytest.param("litert", "model.tflite", run_litert, marks=only_on("tensorflow")),
    ],
)
def test_an_exported_file_runs_and_predicts_the_same(kind, file, run, tmp_path):
    parts = [kv.models.mlp(4, 4, 9, 8), kv.models.residual_mlp(4, 2, 8, 6, "silu")]
    model, (x, y) = keras.Sequential([keras.Input((4,)), *parts]), regression(8)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    fit(model, (x * 9, y))
    expected = model.predict_on_batch(x * 9)
    signature = [keras.InputSpec(shape=x.shape, dtype="float32")] if BACKEND == "torch" else None
    model.export(str(tmp_path / file), kind, verbose=False, input_signature=signature)
    np.testing.assert_allclose(run(str(tmp_path / file), x * 9), expected, atol=1e-5)


def deep_as_in_0_1_1(residual):
    """The upgrade step in CHANGELOG.md."""
    depth, width = 9, 4
    return keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(width, use_bias=False),
            layers.BatchNormalization(momentum=0.8),
            kv.layers.DeepStack(depth - 1, residual=residual, total_depth=depth),
            layers.BatchNormalization(momentum=0.8),
            kv.layers.ShapedActivation("relu", 1 if residual else depth),
            layers.Dense(2),
        ]
    )


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("mlp", lambda: kv.models.mlp(4, 2, 2, 4, normalization="before")),
        ("residual_mlp", lambda: kv.models.residual_mlp(4, 2, 3, 4, normalization="before")),
        ("deep_mlp", lambda: deep_as_in_0_1_1(False)),
        ("deep_residual_mlp", lambda: deep_as_in_0_1_1(True)),
    ],
)
def test_weights_of_format_1_load_and_stay_right_when_saved_again(name, build, tmp_path):
    model, again, x = build(), build(), regression()[0]
    model.load_weights(OLD / f"{name}.weights.h5")
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    again.load_weights(tmp_path / "model.weights.h5")
    for each in (model, again, keras.saving.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(
            numpy(each(x)), np.load(OLD / "predictions.npz")[name], atol=1e-5
        )


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_a_builders_files_of_each_release_predict_as_they_did(release, name):
    folder = OLD.parent / release / "builders"
    saved, model = np.load(folder / "predictions.npz"), BUILDERS[name]()
    model.load_weights(folder / f"{name}.weights.h5")
    for each in (model, keras.saving.load_model(folder / f"{name}.keras", compile=False)):
        if release < "0.4":
            each(saved["x"] + 1000, training=True)  # This must not move the statistics.
        np.testing.assert_allclose(numpy(each(saved["x"])), saved[name], atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: kv.models.mlp((3, 2), 2, 2, 4),
        pytest.param(
            lambda: keras.Sequential(
                [
                    keras.Input((3, 2)),
                    kv.models.recurrent((3, 2), 6, width=4, cell="lstm"),
                    kv.models.residual_mlp(6, 4, 3, 4, "prelu", rezero=True, preactivation=False),
                    kv.models.mlp(4, 4, 7, 4, "tanh"),
                    kv.models.residual_mlp(4, 4, 7, 4, layers.LeakyReLU(0.1)),
                    kv.layers.DenseBlock(4),
                    kv.layers.ShapedActivation("relu"),
                    layers.Reshape((2, 2)),
                    kv.models.resnet((2, 2), 2, 3, 2),
                ]
            ),
            marks=pytest.mark.any_backend,
        ),
    ],
)
def test_a_stock_copy_predicts_the_same_from_a_file_that_needs_only_keras(build, tmp_path):
    model, path = build(), tmp_path / "model.keras"
    x = np.random.default_rng(0).normal([5, 0], [2, 1e-10], (32, 3, 2)).astype("f")
    x[3, 0, 0], x[:, 1, 0] = -999999, 4
    model(x, training=True)
    x[:, 1, 0] = 6
    kv.models.to_stock(model).save(path)
    assert b"vanish" not in zipfile.ZipFile(path).read("config.json")
    expected, found = (numpy(each(x)) for each in (model, keras.saving.load_model(path)))
    assert expected.std(0).min() > 0.001
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.any_backend
def test_a_stack_that_is_too_deep_for_stock_layers_is_refused():
    with pytest.raises(ValueError, match=r"recursion limit.*model\.export"):
        kv.models.to_stock(kv.models.mlp(2, 2, 1000, 2))
