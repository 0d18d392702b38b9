import keras
import numpy as np
import pytest
from helpers import fit, numpy
from keras import layers, ops

import keras_vanish as kv
from keras_vanish.layers import DeepStack, DenseBlock, ResidualConv2D, ResidualDense

X = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")


def kinds(stack):
    return "".join(type(layer).__name__[0] for layer in stack)


@pytest.mark.parametrize(
    ("position", "order"), [("before", "DBAD"), ("after", "DABD"), ("auto", "DLAD"), (None, "DAD")]
)
def test_dense_block_order(position, order):
    assert kinds(DenseBlock(4, normalization=position, dropout=0.1).stack) == order


def test_dense_block_normalises_in_training_only():
    block = DenseBlock(4, "linear", normalization="before")
    plain = numpy(block(X))
    np.testing.assert_allclose(plain, X @ block.get_weights()[0] / 1.001**0.5, atol=1e-5)
    np.testing.assert_allclose(numpy(block(X, training=True)).var(0), 1, atol=0.01)


@pytest.mark.parametrize("units", [6, 4])
@pytest.mark.parametrize("preactivation", [True, False])
def test_residual_dense_against_numpy(units, preactivation):
    block = ResidualDense(units, "tanh", normalization=None, preactivation=preactivation)
    found = numpy(block(X))
    w1, w2, *projection = (w for w in block.get_weights() if w.ndim == 2)
    shortcut = X @ projection[0] if units != 6 else X
    if preactivation:
        expected = shortcut + np.tanh(np.tanh(X) @ w1) @ w2
    else:
        expected = np.tanh(shortcut + np.tanh(X @ w1) @ w2)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_rezero_starts_as_the_identity_and_learns_its_gate():
    model = keras.Sequential([keras.Input((6,)), ResidualDense(6, rezero=True)])
    np.testing.assert_array_equal(numpy(model(X)), X)
    model.compile("sgd", "mse")
    fit(model, (X, 2 * X))
    assert model.layers[0].gate.numpy() != 0


def test_residual_conv_projects_only_when_the_shape_changes():
    x, blocks = (
        ops.ones((2, 7, 7, 4)),
        [ResidualConv2D(4), ResidualConv2D(8), ResidualConv2D(4, strides=2)],
    )
    assert [tuple(block(x).shape[1:]) for block in blocks] == [(7, 7, 4), (7, 7, 8), (4, 4, 4)]
    assert [len(block.shortcut) for block in blocks] == [0, 1, 1]


@pytest.mark.parametrize(
    ("residual", "recompute", "depth"),
    [(False, False, 11), (True, False, 1), (False, True, 11), (True, True, 9)],
)
def test_a_stack_equals_its_unrolled_layers(residual, recompute, depth):
    """Outputs directly, and gradients through one step of SGD and through the monitor."""
    stack, first = DeepStack(depth, residual=residual, recompute=recompute, seed=0), layers.Dense(6)
    stacked = keras.Sequential([keras.Input((6,)), first, stack])
    random = np.random.default_rng(1)
    for variable in stack.trainable_weights:
        variable.assign_add(random.normal(0, 0.1, variable.shape))
    dense = [layers.Dense(6) for _ in range(depth + 1)]
    inputs = keras.Input((6,))
    x = dense[0](inputs)
    for layer in dense[1:]:
        output = layer(ops.relu(x))
        x = x + output if residual else output
    unrolled, kernels = keras.Model(inputs, x), numpy(stack.kernel)
    for layer, weights in zip(dense, [first.get_weights(), *zip(kernels, numpy(stack.bias))]):
        layer.set_weights(list(weights))
    np.testing.assert_allclose(numpy(stacked(X)), numpy(unrolled(X)), atol=1e-4)

    monitors = [kv.callbacks.GradientMonitor(), kv.callbacks.GradientMonitor()]
    for model, monitor in zip((stacked, unrolled), monitors):
        model.compile(keras.optimizers.SGD(1.0), "mse")
        fit(model, (X, X[::-1].copy()), monitor)
    expected = kernels - [layer.get_weights()[0] for layer in dense[1:]]
    # Under SGD the kernels move by `update_scale` times an ordinary step, not by its square.
    found = (kernels - numpy(stack.kernel)) / stack.update_scale
    np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_allclose(first.get_weights()[0], dense[0].get_weights()[0], atol=1e-4)
    np.testing.assert_allclose(*(monitor.history.norms for monitor in monitors), rtol=1e-3)
    assert monitors[0].history.layers[-1] == f"{stack.name}[{depth - 1}]"


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_thousand_layers_keep_the_size_of_the_signal(policy):
    x = np.random.default_rng(0).normal(size=(4, 4, 32)).astype("float32")
    out = numpy(ops.cast(DeepStack(1000, dtype=policy, seed=0)(x), "float32"))
    assert out.shape == x.shape and 0.3 < out.std() < 2


@pytest.mark.parametrize("build", [kv.models.mlp, kv.models.residual_mlp])
@pytest.mark.parametrize("width", [16, [16] * 9 + [24] * 9])
@pytest.mark.any_backend
def test_a_deep_relu_network_starts_as_an_affine_map_that_keeps_distances(build, width):
    model = build(6, 1, depth=300 if width == 16 else None, width=width, seed=0)
    first, last = (keras.Model(model.inputs, model.layers[i].output) for i in (1, -2))
    # Each pair holds relu(z) and relu(-z).
    before, after = numpy(first([X]))[:, ::2], numpy(last([X]))
    after = after[:, ::2] - after[:, 1::2]
    np.testing.assert_allclose(after @ after.T / after.shape[1], before @ before.T / 8, atol=0.02)


@pytest.mark.parametrize("name", ["relu", "elu", "leaky_relu", "gelu", "silu", "tanh"])
@pytest.mark.any_backend
def test_a_stack_applies_the_activation_that_is_named(name):
    # Only a stack without skips has to zoom in on tanh.
    stack = DeepStack(2, name, residual=name == "tanh", total_depth=500)
    found, x = numpy(stack(X)), X
    for kernel in numpy(stack.kernel):
        x = numpy(keras.activations.get(name)(ops.array(x))) @ kernel + x * stack.residual
    np.testing.assert_allclose(found, x, atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "residual"), [("adam", False), ("lamb", False), ("lamb", True)]
)
def test_a_stack_moves_by_its_share_of_an_ordinary_step(optimizer, residual):
    stack = DeepStack(70, residual=residual, seed=0)
    model = keras.Sequential([keras.Input((6,)), stack])
    model.compile(optimizer, "mse")
    before = numpy(stack.kernel)
    fit(model, (X, X[::-1].copy()), epochs=3)
    moved = numpy(stack.kernel) - before
    # Adam moves an entry by up to its rate, and Lamb the whole by its rate times its size.
    found = (
        abs(moved).max()
        if optimizer == "adam"
        else np.linalg.norm(moved) / np.linalg.norm(before + residual * np.eye(6))
    )
    assert found == pytest.approx(3 * 1e-3 * 7 / 70, rel=0.1)
