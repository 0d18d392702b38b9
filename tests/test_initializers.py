import keras
import numpy as np
import pytest
from helpers import digits, numpy, same_arrays
from keras import layers

import keras_vanish as kv
from keras_vanish.initializers import critical_tanh, for_activation, lsuv, tailored_slope


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("expected", "activations"),
    [
        (
            "HeNormal",
            [
                "relu",
                "leaky_relu",
                "prelu",
                "elu",
                "gelu",
                "swish",
                keras.activations.relu,
                layers.LeakyReLU(0.1),
                layers.Activation("relu"),
            ],
        ),
        ("GlorotNormal", ["sigmoid", "tanh", "softmax", None, lambda x: x]),
        ("LecunNormal", ["selu"]),
    ],
)
def test_the_table(expected, activations):
    assert {type(for_activation(activation)).__name__ for activation in activations} == {expected}


@pytest.mark.any_backend
def test_depth_solutions_match_independent_values():
    slopes = [tailored_slope(depth) for depth in (12, 20, 100, 1000, 10_000)]
    np.testing.assert_allclose(slopes, [0, 0.181380, 0.570440, 0.844350, 0.948134], atol=1e-6)
    assert tailored_slope(13) > 0
    gains = [critical_tanh(depth).gain ** 2 for depth in (100, 1000)]
    np.testing.assert_allclose(gains, [1.019711, 1.001997], atol=1e-6)


@pytest.mark.any_backend
def test_critical_tanh_holds_the_variance_still():
    gain, bias = critical_tanh(10)
    z = np.random.default_rng(0).normal(0, 0.1**0.5, 2_000_000)
    assert gain**2 * np.mean(np.tanh(z) ** 2) + bias**2 == pytest.approx(0.1, rel=3e-3)


@pytest.mark.parametrize(
    "activation", ["relu", "tanh", "sigmoid", "gelu", "elu", "selu", "softplus"]
)
def test_shaped_activations_keep_the_size_and_tell_inputs_apart(activation):
    random, layer = np.random.default_rng(0), kv.layers.ShapedActivation(activation, 50)
    x = random.normal(size=(2, 100_000))
    for _ in range(50):
        # In a wide layer, an orthogonal kernel gives Gaussians with the inputs' second moments.
        y = numpy(layer(x.astype("float32"))).astype("float64")
        z = random.normal(size=x.shape)
        z -= z.mean(1, keepdims=True)
        white = np.linalg.solve(np.linalg.cholesky(np.cov(z)), z)
        x = np.linalg.cholesky(y @ y.T / y.shape[1]) @ white
    assert np.mean(x**2) == pytest.approx(1, abs=0.2)
    assert np.corrcoef(x)[0, 1] == pytest.approx(0.5 if activation == "relu" else 0, abs=0.07)


def test_lsuv_gives_every_layer_unit_variance_and_orthogonal_kernels():
    inputs, x = keras.Input((8, 8, 1)), 300 * digits()[0].reshape(-1, 8, 8, 1)
    linear = [layers.Conv2D(6, 3), layers.SeparableConv2D(8, 3), layers.Dense(20), layers.Dense(9)]
    frozen, outputs, h = layers.Dense(8, trainable=False), [], inputs
    for layer in linear:
        outputs.append(layer(layers.Flatten()(frozen(h)) if layer is linear[2] else h))
        h = layers.ReLU()(outputs[-1])
    model, kept = keras.Model(inputs, outputs), frozen.get_weights()
    assert lsuv(model, x, seed=0) is model and same_arrays(kept, frozen.get_weights())
    np.testing.assert_allclose([numpy(out).var() for out in model(x)], 1, atol=0.02)
    gram = linear[2].get_weights()[0].T @ linear[2].get_weights()[0]
    np.testing.assert_allclose(gram / gram[0, 0], np.eye(20), atol=1e-5)


def test_lsuv_measures_before_a_fused_activation_and_can_centre():
    model, x = keras.Sequential([layers.Dense(16, "sigmoid") for _ in range(6)]), digits()[0]
    out = numpy(lsuv(model, x.tolist(), center=True)(x)).astype("float64")
    logits = np.log(out / (1 - out))
    assert logits.var() == pytest.approx(1, abs=0.01) and abs(logits.mean(0)).max() < 0.01


def test_lsuv_leaves_the_model_alone_if_the_data_is_useless():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Dense(2)])
    before = model.get_weights()
    with pytest.raises(ValueError, match="vary"):
        lsuv(model, np.zeros((9, 4)))
    assert same_arrays(before, model.get_weights())
