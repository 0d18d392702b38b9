import keras
import numpy as np
import pytest
from helpers import BACKEND, LOGITS, accuracy, digits, fit, numpy, same_arrays
from keras import layers

from keras_vanish.models import mlp, residual_mlp, resnet


def kinds(model):
    return [type(layer).__name__ for layer in model.layers]


def kernels(model):
    return [w for w in model.weights if w.name == "kernel" and "shortcut" not in w.path]


def test_a_shallow_mlp_is_stock_layers():
    model = mlp((4, 4), 3, width=[8, 5], dropout=0.1, input_noise=0.2)
    block = ["Dense", "BatchNormalization", "Activation", "Dropout"]
    assert kinds(model) == ["GaussianNoise", "Flatten", *block, *block, "Dense"]
    assert [tuple(w.shape) for w in kernels(model)] == [(16, 8), (8, 5), (5, 3)]
    assert not model.compiled and model.layers[-1].activation is keras.activations.linear
    assert kinds(mlp(4, 3, 1, activation="selu", dropout=0.1))[:3] == [
        "Dense",
        "Activation",
        "AlphaDropout",
    ]


@pytest.mark.any_backend
def test_explicit_choices_are_honoured_at_any_depth():
    model = mlp(
        4, 3, 30, 9, "sigmoid", keras.initializers.RandomNormal(0, 5, seed=1), None, "softmax"
    )
    assert kinds(model) == ["Dense", "Activation"] * 30 + ["Dense"]
    first, second = (numpy(kernel) for kernel in kernels(model)[1:3])
    assert first.std() > 3 and not np.array_equal(first, second)
    np.testing.assert_allclose(numpy(model(np.ones((2, 4)))).sum(1), 1, rtol=1e-5)


@pytest.mark.any_backend
@pytest.mark.parametrize("activation", ["prelu", layers.PReLU()])
def test_trainable_activations_are_not_shared(activation):
    assert len([w for w in mlp(4, 2, activation=activation).weights if w.name == "alpha"]) == 3


@pytest.mark.any_backend
@pytest.mark.parametrize("depth", [3, 8, 9])
def test_depth_is_counted_as_documented(depth):
    assert len(kernels(residual_mlp(4, 2, depth, normalization="before"))) == depth + 1
    assert len(kernels(resnet((8, 8), 2, depth, preactivation=False))) == depth


@pytest.mark.any_backend
def test_resnet_20_is_the_size_of_the_papers():
    assert resnet((32, 32, 3), 10).count_params() == pytest.approx(0.27e6, rel=0.02)


@pytest.mark.parametrize("depth", [4, 40])
@pytest.mark.parametrize("build", [mlp, residual_mlp])
def test_seeds_repeat_and_differ(build, depth):
    first, again, other = (build(4, 2, depth, 8, seed=seed).get_weights() for seed in (1, 1, 2))
    assert same_arrays(first, again) and not same_arrays(first, other)


def test_predictions_are_right_after_a_short_run():
    model, (x, y) = mlp(64, 10, seed=0), digits(320)
    model.compile(keras.optimizers.Adam(0.003), LOGITS)
    fit(model, (x + 5, y), epochs=3, batch_size=32)
    assert accuracy(model, x + 5, y) > 0.85


@pytest.mark.parametrize(
    ("build", "options", "optimizer"),
    [
        (mlp, {"depth": 100 if BACKEND == "torch" else 1000}, "adam"),
        (mlp, {"depth": 60}, "sgd"),
        (mlp, {"depth": 40, "activation": "sigmoid"}, "adamw"),
        (mlp, {"width": [48] * 10 + [24] * 20 + [32]}, "adam"),
        (residual_mlp, {"depth": 60}, "sgd"),
        (residual_mlp, {"depth": 6, "preactivation": False}, "adam"),
    ],
)
def test_default_builders_train(build, options, optimizer):
    model = build(64, 10, **{"width": 32, "seed": 0, **options})
    model.compile(optimizer, LOGITS)
    fit(model, digits(), epochs=12, batch_size=30)
    assert accuracy(model, *digits()) > 0.8


def test_a_deep_mlp_trains_in_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp(64, 10, 20, 32, seed=0)
    model.compile(keras.optimizers.Adam(0.005), LOGITS)
    fit(model, digits(), epochs=4, batch_size=30)
    assert accuracy(model, *digits()) > 0.85 and model.outputs[0].dtype == "float32"


@pytest.mark.any_backend
def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ValueError, match=r"would need about 90,\d\d\d GB"):
        mlp(784, 10, depth=10**9)
    with pytest.raises(ValueError, match="recursion limit"):
        mlp(4, 2, depth=1000, normalization=None)
