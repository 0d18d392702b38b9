import copy
import pickle
from functools import partial

import keras
import numpy as np
import pytest
from helpers import BACKEND, LOGITS, SPARSE, accuracy, digits, fit, numpy, regression, same_arrays
from keras import layers

import keras_vanish as kv
from keras_vanish import _memory
from keras_vanish.models import mlp, residual_mlp, resnet

# Before 3.16, Keras wraps an error from its first call of the model.
REFUSED = (ValueError, RuntimeError)


def kinds(model):
    return [type(layer).__name__ for layer in model.layers]


def kernels(model):
    return [w for w in model.weights if w.name == "kernel" and "shortcut" not in w.path]


def test_a_shallow_mlp_is_a_plain_chain():
    model = mlp((4, 4), 3, width=[8, 5], dropout=0.1, input_noise=0.2)
    block = ["Dense", "Activation", "Dropout"]
    assert kinds(model) == ["Flatten", "Normalization", "GaussianNoise", *block, *block, "Dense"]
    assert kinds(mlp(4, 3, 1, activation="sigmoid"))[2] == "LayerNormalization"
    assert [tuple(w.shape) for w in kernels(model)] == [(16, 8), (8, 5), (5, 3)]
    assert not model.compiled and model.layers[-1].activation is keras.activations.linear
    assert kinds(mlp(4, 3, 1, activation="selu", dropout=0.1))[1:4] == [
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


@pytest.mark.any_backend
@pytest.mark.parametrize("build", [mlp, residual_mlp])
def test_the_layers_of_a_deep_network_do_work(build):
    x = np.random.default_rng(0).uniform(-1, 1, (6400, 2)).astype("float32")
    y, errors = np.sin(6 * x[:, :1]) * np.sin(6 * x[:, 1:]), {}
    for name, depth in {"six": 6, "deep": 40, "frozen": 40}.items():
        model = build(2, 1, depth, 32, seed=0)
        model.layers[2].trainable = name != "frozen"
        model.compile("adam", "mse", steps_per_execution=100)
        errors[name] = fit(model, (x, y), epochs=4, batch_size=64).history["loss"][-1]
    assert errors["deep"] < 0.75 * errors["six"] and errors["deep"] < 0.25 * errors["frozen"]


def test_a_deep_mlp_trains_in_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp(64, 10, 20, 32, seed=0)
    model.compile(keras.optimizers.Adam(0.005), LOGITS)
    fit(model, digits(), epochs=4, batch_size=30)
    assert accuracy(model, *digits()) > 0.85 and model.outputs[0].dtype == "float32"


@pytest.mark.parametrize(
    "build",
    [
        partial(mlp, 64),
        partial(mlp, 64, depth=9, width=32),
        partial(residual_mlp, 64),
        partial(resnet, (8, 8), depth=4, width=4),
    ],
)
@pytest.mark.any_backend
def test_what_a_default_model_makes_of_a_row_does_not_depend_on_its_batch(build):
    """Then no batch, however small, can train it for other statistics than it predicts with."""
    model, x = build(10, seed=0), digits()[0]
    x = x.reshape(-1, *model.input_shape[1:])
    model(x, training=True)
    expected = numpy(model(x[:8]))
    model.get_layer("standardise").trainable = False
    for size in (1, 2, 8):
        np.testing.assert_allclose(
            numpy(model(x[:size], training=True)), expected[:size], atol=1e-4
        )
    np.testing.assert_array_equal(numpy(model(x[:8])), expected)


@pytest.mark.any_backend
def test_batches_of_one_train():
    model, (x, y) = mlp(64, 10, seed=0), digits(700)
    model.compile("adam", LOGITS)
    fit(model, (x[::2], y[::2]), batch_size=1, epochs=2)
    assert accuracy(model, x[1::2], y[1::2]) > 0.75


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


COPIES = [
    lambda model, _: keras.models.clone_model(model),
    lambda model, _: copy.deepcopy(model),
    lambda model, _: pickle.loads(pickle.dumps(model)),
    reloaded,
]


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("seed", "build"),
    [
        (0, partial(kv.models.recurrent, cell="lstm")),
        (1, partial(mlp, depth=8)),
        (2, residual_mlp),
        (3, partial(resnet, depth=3)),
    ],
)
def test_a_copy_of_a_fresh_model_trains_as_the_original(seed, build, tmp_path):
    random = np.random.default_rng(seed)
    x = random.normal(size=(16, 4, 2)) * 10 ** random.uniform(-3, 3, 2) + random.normal(0, 50, 2)
    data = x.astype("f"), random.integers(3, size=16)
    model = build((4, 2), 3, width=4, seed=seed)
    twin = COPIES[seed](model, tmp_path)
    twin.compile("sgd", SPARSE)
    with pytest.raises(REFUSED, match="from_logits=True"):
        fit(twin, data)
    for each in (model, twin):
        each.compile("sgd", LOGITS)
        fit(each, data)
    assert same_arrays(model.get_weights(), twin.get_weights())
    features = twin.get_layer("standardise").get_weights()[0]
    assert features.mean() == pytest.approx(x.mean(), rel=1e-3)


@pytest.mark.any_backend
@pytest.mark.parametrize(("cell", "gates", "forget"), [("gru", 3, 0), ("lstm", 4, 1)])
def test_a_clone_without_a_seed_draws_new_chrono_biases_and_gate_gains(cell, gates, forget):
    model = kv.models.recurrent((101, 8), 1, width=200, cell=cell)
    (kernel, _, bias), other = (
        each.get_layer(f"{cell}_1").get_weights()
        for each in (keras.models.clone_model(model), model)
    )
    spans = np.exp(bias.reshape(-1, 200)[forget])
    assert (spans[:50] == 1).all() and spans[50:].mean() == pytest.approx(50.5, abs=8)
    sizes = np.abs(kernel).reshape(8, gates, 200) / np.sqrt(6 / (8 + gates * 200))
    assert sizes[:, forget, 50:].max() == pytest.approx(3, abs=0.05)
    assert max(sizes[..., :50].max(), sizes[:, -1].max()) == pytest.approx(1, abs=0.01)
    assert not np.array_equal(bias, other[2])


@pytest.mark.any_backend
@pytest.mark.parametrize("build", [mlp, residual_mlp])
def test_a_shallow_default_starts_better_than_he_kernels_and_zero_biases(build):
    x = np.random.default_rng(0).uniform(-1.7, 1.7, (6400, 2)).astype("float32")
    y, errors = np.cos(5 * np.linalg.norm(x, axis=1)), []
    for normalization in ("auto", None):
        model = build(2, 1, 4, 32, normalization=normalization, seed=0)
        model.compile("adam", "mse", steps_per_execution=100)
        errors.append(fit(model, (x, y), epochs=4, batch_size=64).history["loss"][-1])
    assert errors[0] < 0.75 * errors[1]


@pytest.mark.parametrize(
    ("loss", "units", "activation"),
    [
        (SPARSE, 3, "softmax"),
        ("crossentropy", 3, "softmax"),
        (keras.losses.CategoricalFocalCrossentropy(), 3, "softmax"),
        ("kld", 3, "softmax"),
        ([keras.losses.binary_crossentropy], 1, "sigmoid"),
        (keras.losses.Dice(), 1, "sigmoid"),
        ("poisson", 1, "exponential"),
    ],
)
def test_a_loss_for_probabilities_is_refused_with_both_remedies(loss, units, activation):
    x, y = regression(8)[0], np.ones((8, 1 if loss == SPARSE else units), "float32") / units
    model = mlp(4, units, depth=1)
    before = model.get_weights()
    model.compile("adam", loss)
    with pytest.raises(REFUSED, match=f"(?s)from_logits=True.*output_activation='{activation}'"):
        fit(model, (x, y))
    assert same_arrays(before, model.get_weights()) and model.predict_on_batch(x).shape == (
        8,
        units,
    )


def test_the_refusal_holds_inside_another_model_and_only_for_logits():
    def around(inner, *after):
        model = keras.Sequential([keras.Input((64,)), layers.Rescaling(2.0), inner, *after])
        model.compile("adam", SPARSE)
        return model

    with pytest.raises(REFUSED, match="from_logits=True"):
        fit(around(mlp(64, 10, depth=1)), digits(8))
    for ending in (
        [mlp(64, 10, 1), layers.Softmax()],
        [mlp(64, 10, 1, output_activation="softmax")],
    ):
        assert fit(around(*ending), digits(8)).history["loss"][0] < 5


@pytest.mark.any_backend
def test_lsuv_suits_the_inputs_as_training_will_standardise_them():
    model, x = mlp(64, 10, depth=1), 255 * digits()[0]
    kv.initializers.lsuv(model, x, seed=0)
    assert numpy(model(x, training=True)).std() == pytest.approx(1, abs=0.05)


def test_diagnose_names_the_fault_that_fit_refuses():
    model = mlp(64, 10, depth=1)
    model.compile("adam", SPARSE)
    assert kv.diagnose(model, *digits(64)).findings[0].kind == "output_mismatch"


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: mlp(784, 10, depth=10**9), "depth"),
        (lambda: mlp(784, 10, width=10**7), "width"),
        (lambda: residual_mlp(10**11, 10), "input_shape"),
        (lambda: resnet((8, 8, 1), 10**10), "outputs"),
        (lambda: resnet((8, 8, 10**10), 10), "input_shape"),
    ],
)
def test_sizes_past_the_memory_are_refused_by_name(build, name):
    with pytest.raises(ValueError, match=f"`{name}` must be small enough.*would need about"):
        build()


@pytest.mark.any_backend
def test_a_chain_that_keras_cannot_walk_is_refused():
    with pytest.raises(ValueError, match="recursion limit"):
        mlp(4, 2, depth=1000, normalization=None)


@pytest.mark.any_backend
@pytest.mark.parametrize("file", ["jobs/memory.max", "memory/jobs/7/memory.limit_in_bytes"])
def test_a_container_refuses_to_train_what_it_can_still_load(file, tmp_path, monkeypatch):
    mlp(4, 2, depth=100).save(tmp_path / "model.keras")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("8000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/jobs/7\n")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_memory, "_OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(ValueError, match="memory that this process may use"):
        mlp(4, 2, depth=100)
    assert keras.saving.load_model(tmp_path / "model.keras").output_shape == (None, 2)
