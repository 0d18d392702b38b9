import json
import re
import threading

import keras
import numpy as np
import pytest
from helpers import SPARSE, accuracy, digits, fit, numpy, only_on, same_arrays, stack
from keras import layers, ops
from keras.initializers import Constant
from keras.optimizers import Adam
from sklearn.metrics import r2_score

import keras_vanish as kv
from keras_vanish._data import Job
from keras_vanish._diagnose import study as stages
from keras_vanish._graph.source import Writer
from keras_vanish._repair import applying, chains, compiling, listing, script
from keras_vanish._repair.edits import SetOptimizer
from keras_vanish._show.progress import ProgressLine

X, Y = digits()


def widths(model):
    return [tuple(w.shape) for w in model.weights if w.name == "kernel"]


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.keras")
    return keras.saving.load_model(tmp_path / "model.keras")


@pytest.mark.parametrize(
    ("build", "x", "word", "discards"),
    [
        (lambda: stack(6, "sigmoid", "sgd"), X, "vanished", True),
        (lambda: stack(2, kernel_initializer="zeros"), X, "new weights", True),
        (lambda: stack(2, "tanh"), 50 * X + 2000, "Standardised", False),
        (lambda: stack(2), np.where(np.eye(600, 64) > 0, np.nan, X), "gaps", False),
        (lambda: stack(2, head="relu"), X, "softmax", False),
        (lambda: stack(2, optimizer=Adam(1.0)), X, "learning rate", False),
        (lambda: stack(2, optimizer=Adam(epsilon=1.0)), X, "epsilon=1e-07", False),
    ],
)
def test_a_sick_model_is_mended_and_the_original_is_untouched(build, x, word, discards, tmp_path):
    model = build()
    weights, config = model.get_weights(), model.get_config()
    result = kv.repair(model, x, Y, seed=0)
    assert result.before.findings and not result.after.findings
    first = result.changes[0]
    assert word in first.description + first.reason and bool(result.discarded) == discards
    assert same_arrays(weights, model.get_weights()) and config == model.get_config()
    assert not model.optimizer.built and widths(result.model) == widths(model)
    mended = reloaded(result.model, tmp_path)
    fit(mended, (x, Y), epochs=20, batch_size=30)
    assert accuracy(mended, x, Y) > 0.9
    np.testing.assert_allclose(numpy(mended(x[:5])).sum(1), 1, rtol=1e-4)


def test_a_healthy_model_comes_back_as_an_equal_copy():
    model = stack(1, optimizer=Adam(0.01))
    fit(model, (X, Y))
    result = kv.repair(model, X, Y)
    assert result.changes == [] and result.model is not model
    for each in (model, result.model):
        fit(each, digits(32))
    assert same_arrays(model.get_weights(), result.model.get_weights())


def test_named_outputs_keep_their_names_and_units_and_frozen_layers_their_weights(tmp_path):
    inputs, frozen = (
        keras.Input((64,), name="pixels"),
        layers.Dense(48, "relu", trainable=False, name="base"),
    )
    hidden = layers.Dense(32, "relu", bias_initializer=Constant(-9))(frozen(inputs))
    model = keras.Model(
        [inputs],
        [layers.Dense(1, name="price")(hidden), layers.Dense(10, "softmax", name="digit")(hidden)],
    )
    model.compile(Adam(0.003), {"price": "mse", "digit": SPARSE}, metrics={"price": ["mae"]})
    y = {"price": 2e5 + 1e4 * X.sum(1), "digit": Y}
    result = kv.repair(model, {"pixels": X}, y)
    mended = reloaded(result.model, tmp_path)
    assert "price_mae" in fit(mended, ({"pixels": X}, y), epochs=25, batch_size=30).history
    assert r2_score(y["price"], mended.predict([X], verbose=0)[0]) > 0.3
    assert same_arrays(frozen.get_weights(), mended.get_layer("base").get_weights())
    assert "base" not in result.discarded and not mended.get_layer("base").trainable


class WithoutConfig(keras.Model):
    def __init__(self, hidden):
        super().__init__()
        self.hidden, self.head = hidden, layers.Dense(10, "softmax")

    def call(self, x):
        for layer in self.hidden:
            x = layer(x)
        return self.head(x)


def test_a_subclassed_model_gets_new_weights_and_a_wrapper():
    model = WithoutConfig([layers.Dense(24, "tanh", kernel_initializer="zeros") for _ in range(2)])
    model(X[:1])
    model.compile("adam", SPARSE)
    weights, result = model.get_weights(), kv.repair(model, 1000 * X, Y)
    fit(result.model, (1000 * X, Y), epochs=15, batch_size=30)
    assert accuracy(result.model, 1000 * X, Y) > 0.9 and same_arrays(weights, model.get_weights())


class WithDefaults(WithoutConfig):
    """Keras's automatic config would give a copy the default depth."""

    def __init__(self, depth=1):
        super().__init__([keras.Sequential([layers.Dense(24, "sigmoid")]) for _ in range(depth)])


def test_activations_that_cannot_be_swapped_get_weights_fitted_to_the_data():
    model = WithDefaults(depth=9)
    model.compile("adam", SPARSE)
    result = kv.repair(model, X, Y, seed=0)
    fit(result.model, (X, Y), epochs=15, batch_size=30)
    assert len(result.model.hidden) == 9 and not model.built
    assert "LSUV" in str(result) and accuracy(result.model, X, Y) > 0.7


def test_what_cannot_be_mended_is_said():
    model = keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(8),
            layers.Lambda(lambda h: keras.ops.stop_gradient(h)),
            layers.Dense(10, "softmax"),
        ]
    )
    model.compile("adam", SPARSE)
    result = kv.repair(model, X, Y)
    assert result.changes == [] and "Not repaired: disconnected" in str(result)


def test_nan_weights_are_drawn_again():
    model = stack(1)
    model.layers[0].kernel.assign(np.full((64, 24), np.nan))
    result = kv.repair(model, X, Y)
    assert result.before.findings[0].kind == "non_finite" and not result.after.findings
    assert model.layers[0].name in result.discarded


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 * ops.minimum(ops.cast(step, "float32") / 20, 1.0)


class Clip(keras.constraints.Constraint):
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, weight):
        return ops.clip(weight, -self.limit, self.limit)


class Penalty(keras.regularizers.Regularizer):
    def __call__(self, weight):
        return 1e-6 * ops.sum(ops.square(weight))


class Counter(keras.metrics.Sum):
    def __init__(self, amount):
        super().__init__(name="counter")
        self.amount = amount

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(self.amount)


class Jitter(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), stddev=0.01, seed=self.seeds)


def test_user_code_that_keras_cannot_save_is_carried_over():
    helpers = {
        "activation": lambda z: ops.tanh(z),
        "kernel_constraint": Clip(1.0),
        "kernel_regularizer": Penalty(),
    }
    hidden, jitter = layers.Dense(24, name="hidden", **helpers), Jitter()
    model = keras.Sequential([keras.Input((64,)), hidden, jitter, layers.Dense(10, "relu")])
    optimizer = kv.optimizers.GradientNoise(Adam(schedule := WarmUp()), eta=1e-9)
    model.compile(optimizer, SPARSE, metrics=[counter := Counter(2.0)])
    mended = kv.repair(model, X, Y).model
    logs = fit(mended, (X, Y), epochs=10, batch_size=30).history
    assert all(getattr(mended.get_layer("hidden"), k) is v for k, v in helpers.items())
    assert mended.optimizer.inner_optimizer._learning_rate is schedule
    assert logs["counter"][-1] == 2 * 20 and accuracy(mended, X, Y) > 0.9
    assert numpy(counter.result()) == 0 and numpy(jitter.seeds.state).tolist() == [0, 0]
    assert hidden.activation is helpers["activation"]


def test_weights_spared_from_decay_stay_spared():
    model = stack(1, optimizer=keras.optimizers.AdamW(0.01, weight_decay=0.1))
    model.optimizer.exclude_from_weight_decay([model.weights[0]], ["bias"])
    copy = kv.repair(model, X, Y).model
    copy.set_weights([np.ones(weight.shape) for weight in copy.weights])
    copy.optimizer.apply([ops.zeros(weight.shape) for weight in copy.weights], copy.weights)
    assert [w.max() for w in copy.get_weights()] == pytest.approx([1, 1, 0.999, 1])


@pytest.mark.any_backend
def test_a_layer_that_cannot_be_copied_is_named():
    model = keras.Sequential([keras.Input((64,)), Jitter(), layers.Dense(10, "relu")])
    model.compile("adam", SPARSE)
    model.layers[0].lock = threading.Lock()
    with pytest.raises(ValueError, match=r"can be copied.*Jitter.*get_config"):
        kv.repair(model, X, Y)


@only_on("tensorflow")
@pytest.mark.parametrize("mode", ["multi_hot", "tf_idf"])
def test_a_text_model_keeps_its_adapted_vocabulary(mode):
    words = np.random.default_rng(0).choice(["good", "bad", "the", "plot", "actor"], (200, 3))
    x, y = np.array([" ".join(row) for row in words], object), (words == "good").any(1)
    reader = layers.TextVectorization(standardize=lambda text: text, output_mode=mode)
    reader.adapt(x)
    model = keras.Sequential([keras.Input((), dtype="string"), reader, layers.Dense(1, "relu")])
    model.compile(Adam(0.05), "binary_crossentropy")
    result = kv.repair(model, x, y)
    assert "sigmoid" in result.changes[0].description
    assert same_arrays([result.model.layers[0](x)], [reader(x)])


@pytest.mark.any_backend
def test_bins_still_get_the_raw_value_of_an_input_that_is_standardised():
    x = {"price": np.linspace(4000, 6000, 300, dtype="f")[:, None]}
    price, bins = keras.Input((1,), name="price"), layers.Discretization([5000.0])
    joined = layers.Concatenate()([ops.cast(bins(price), "float32"), price])
    model = keras.Model({"price": price}, layers.Dense(1, "sigmoid")(joined))
    model.compile("sgd", "binary_crossentropy")
    result = kv.repair(model, x, x["price"] > 5000, seed=0)
    assert "Standardised input 'price'" in result.changes[0].description
    mended = keras.Model(result.model.input, result.model.get_layer(bins.name).output)
    assert same_arrays([mended(x)], [bins(x["price"])])


def chain(*body, optimizer="adam", loss=SPARSE, inputs=(64,), **options):
    model = keras.Sequential([keras.Input(inputs), *body])
    model.compile(optimizer, loss, **options)
    return model


def from_code(result, x, y, **names):
    exec(result.code, names)
    return names["build_model"](x, y)


class Squared(keras.Loss):
    def call(self, y_true, y_pred):
        return ops.mean(ops.square(y_true - y_pred), -1)


RARE, SUMS = (
    1 * (X[:, 20] + np.random.default_rng(0).normal(0, 0.5, 600) > 1.3),
    X[:, 18:22].sum(1) - 2,
)
SEVERAL = 1.0 * (X[:, [20, 27, 36, 43]] > 0.5)
ORDERED = np.random.default_rng(0).integers(2, size=(600, 4))


def attending():
    inputs = keras.Input((4,), dtype="int32")
    x = layers.Embedding(2, 8)(inputs)
    x = layers.GlobalMaxPooling1D()(layers.Dense(16, "relu")(x + layers.Attention()([x, x])))
    model = keras.Model(inputs, layers.Dense(2, "softmax")(x))
    model.compile(Adam(0.003), SPARSE)
    return model


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("build", "x", "y", "line"),
    [
        (lambda: stack(1, kernel_regularizer=keras.regularizers.L1(0.1)), X, Y, 'Dense(24, activation="relu", name='),
        (lambda: chain(layers.Dense(64, "relu"), layers.Dropout(0.97), layers.Dense(10, "softmax")), X, Y, "Dropout(0.1, "),
        (lambda: chain(layers.Dense(32), layers.Dense(2, "softmax"), inputs=(4,), optimizer=Adam(0.003)), ORDERED, ORDERED[:, 0] ^ ORDERED[:, 1], "leaky_relu"),
        (lambda: chain(layers.SimpleRNN(16, return_sequences=True), layers.Dense(1), inputs=(8, 8), loss="mse"), X.reshape(-1, 8, 8), X[:, 60], "SimpleRNN(16, name="),
        (lambda: chain(layers.Dense(8), layers.Dense(10, "softmax"), inputs=(8, 8)), X.reshape(-1, 8, 8), Y, "Flatten("),
        (lambda: chain(layers.Dense(2, "softmax"), inputs=(4,), optimizer=Adam(0.003)), ORDERED, ORDERED[:, 0] ^ ORDERED[:, 1], "Dense(32, "),
        (attending, ORDERED, ORDERED[:, 0], "Rescaling("),
        (lambda: chain(layers.Rescaling(1 / 255), layers.Dense(64, "relu"), layers.Dense(10, "softmax")), X, Y, "Rescaling(255"),
        (lambda: chain(layers.Dense(4, "softmax"), optimizer=Adam(0.004), loss="categorical_crossentropy"), X, SEVERAL, "sigmoid"),
        (lambda: chain(layers.Dense(4, "sigmoid"), optimizer=Adam(0.004), loss="bce"), X, 255 * SEVERAL, "relabel="),
        (lambda: chain(layers.Dense(1), optimizer=Adam(0.004), loss=Squared()), X, SUMS, "reshape=True"),
        (lambda: chain(layers.Dense(1, "sigmoid"), optimizer=Adam(0.002), loss="bce"), X, RARE, "class_weight="),
        (lambda: chain(layers.Dense(32, "relu"), layers.Dense(1), loss="mse"), 1000 * X, 1e5 * SUMS, "Normalization("),
    ],
)  # fmt: skip
def test_each_remedy_works_and_its_code_builds_the_same_model(build, x, y, line, tmp_path):
    result = kv.repair(build(), x, y, seed=0, epochs=20)
    assert any(line in after for after in result.changes[0].after), result
    assert result.after.verdict != "fails" and "# Changed: " in result.code
    assert "kv." not in result.code and f"+ {result.changes[0].after[0][:40]}" in str(result)
    written = from_code(result, x, y, Squared=Squared)
    written.set_weights(result.model.get_weights())
    with keras.saving.custom_object_scope({"Squared": Squared}):
        models = (written, result.model, reloaded(result.model, tmp_path))
    first, *others = (model.test_on_batch(x, y) for model in models)
    assert others == pytest.approx([first] * 2, rel=1e-4)


@pytest.mark.any_backend
def test_a_long_chain_comes_back_flat_and_its_code_is_a_loop():
    model = stack(50, "sigmoid", "sgd", width=8)
    study = stages.begin(model, Job.of(model, X, Y, epochs=1), ProgressLine("", 0))
    *_, edits = chains.deep_starts(study.evidence, "vanishing", "it was deep")
    for edit in edits:
        model, _ = applying.apply(edit, model, study.job.sample)
    code = script.program(model, study, edits, [], study)
    assert "for _ in range(49):" in code and "x = x + layers.Dense(8, " in code
    assert len(code.splitlines()) < 30 and not any(isinstance(x, keras.Model) for x in model.layers)
    exec(code, names := {})
    (written := names["build_model"](X, Y)).set_weights(model.get_weights())
    assert same_arrays([written(X)], [model(X)])


class Transposed(keras.Layer):
    def __init__(self, dense, **options):
        super().__init__(**options)
        self.dense = dense

    def call(self, code):
        return ops.matmul(code, ops.transpose(self.dense.kernel))


STOCK_LAYERS = [
    lambda: layers.AveragePooling2D((1, 2), padding="same"),
    lambda: layers.BatchNormalization(axis=1, center=False),
    lambda: layers.Bidirectional(layers.LSTM(2, dropout=0.1), "sum", backward_layer=layers.GRU(2, go_backwards=True)),
    lambda: layers.Conv1DTranspose(2, 3, 2, kernel_constraint=keras.constraints.MaxNorm(3)),
    lambda: layers.Dense(2, layers.LeakyReLU(0.1), activity_regularizer="l1", dtype="mixed_float16"),
    lambda: layers.Dense(2, lora_rank=1, bias_initializer=Constant(-0.5)),
    lambda: layers.DepthwiseConv2D((1, 3), depth_multiplier=2),
    lambda: layers.Discretization([0.0, 1.0]),
    lambda: layers.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d"),
    lambda: layers.GroupNormalization(2),
    lambda: layers.LayerNormalization(axis=(1, 2)),
    lambda: layers.MaxPooling1D(3, 1),
    lambda: layers.Permute((2, 1)),
    lambda: layers.PReLU(shared_axes=[1]),
    lambda: layers.RandomFlip("horizontal", seed=3),
    lambda: layers.RandomRotation(0.1),
    lambda: layers.Reshape((4, 4)),
    lambda: layers.RNN([layers.GRUCell(2), layers.LSTMCell(3)]),
    lambda: layers.SpectralNormalization(layers.Dense(2)),
    lambda: layers.TimeDistributed(layers.Dense(2, "relu", kernel_regularizer=keras.regularizers.L1L2(0.1, 0.2))),
    lambda: layers.UpSampling2D((2, 2), interpolation="bilinear"),
    lambda: layers.ZeroPadding2D(((1, 0), (2, 2))),
    lambda: kv.layers.DeepStack(3, "tanh"),
    lambda: kv.layers.ResidualDense(4, rezero=True),
]  # fmt: skip


@pytest.mark.any_backend
@pytest.mark.parametrize("make", STOCK_LAYERS)
def test_a_layer_written_as_code_has_the_same_config(make):
    def config(layer):
        layer(keras.Input((4, 4, 2) if re.search("2D|Random", type(layer).__name__) else (4, 4)))
        text = json.dumps(keras.saving.serialize_keras_object(layer))
        return re.sub(r'"(name|shared_object_id)": [^,}]*|"class_name": "__tuple__"', "", text)

    layer = make()
    expected, code = config(layer), Writer().call(layer, **listing.settings(layer, False))
    assert config(eval(code, {"keras": keras, "kv": kv, "layers": layers})) == expected, code


def halve(x):
    return x / 2


@pytest.mark.any_backend
def test_what_is_not_listed_is_the_same_in_the_copy_and_in_the_code():
    odd = 'a"\nimport os #{x}\\'
    pixels, words = (
        keras.Input((64,), name="pixels"),
        keras.Input((3,), dtype="int32", name="words"),
    )
    dense, frozen = layers.Dense(8, "relu", name=odd), layers.Dense(8, trainable=False)
    block = keras.Sequential(
        [layers.Dense(8, "tanh", name=f"d{i}") for i in range(4)], name="block"
    )
    read = layers.Bidirectional(layers.GRU(4))(layers.Embedding(10, 4, mask_zero=True)(words))
    code = block(dense(pixels) + dense(layers.Lambda(halve)(pixels))) * 2 - frozen(read)
    joined = ops.concatenate([code[:, :4], ops.mean(code, 1, keepdims=True)], 1)
    outputs = {"again": Transposed(dense)(code), "digit": layers.Dense(10, "relu")(joined)}
    model = keras.Model({"pixels": pixels, "words": words}, outputs)
    dense.bias.trainable = False
    rate = keras.optimizers.schedules.CosineDecay(0.003, 999)
    model.compile(
        Adam(rate, clipnorm=2.0),
        {"again": "mse", "digit": SPARSE},
        {"again": 0.5, "digit": 1.0},
        run_eagerly=True,
    )
    x, y = {"pixels": X, "words": np.tile(Y[:, None], 3)}, {"again": X, "digit": Y}
    result = kv.repair(model, x, y, 300, epochs=1)
    written = from_code(result, x, y, Transposed=Transposed, halve=halve)
    assert "softmax" in result.changes[0].after[0] and 'name=f"d{i}"' in result.code
    assert "\nimport os" not in result.code and written.get_layer(odd)
    written.set_weights(result.model.get_weights())
    assert written.test_on_batch(x, y) == pytest.approx(result.model.test_on_batch(x, y))
    for copy in (result.model, written):
        assert [w.trainable for w in copy.weights] == [w.trainable for w in model.weights]
        assert copy.run_eagerly
        assert copy.optimizer.clipnorm == 2 and copy.optimizer._learning_rate.decay_steps == 999


@pytest.mark.any_backend
def test_a_trained_model_keeps_its_weights_and_its_score():
    model = stack(1, optimizer=Adam(0.003))
    fit(model, (16 * X, Y), epochs=5)
    model.compile(Adam(1.0), SPARSE)
    result = kv.repair(model, np.where(np.eye(600, 64) * (Y == 0)[:, None], np.nan, 16 * X), Y)
    assert [change.description[:6] for change in result.changes] == ["Filled", "Set th"]
    assert not result.discarded and same_arrays([result.model(16 * X)], [model(16 * X)])


@pytest.mark.any_backend
def test_a_trained_output_layer_keeps_its_units_when_it_gains_one():
    model = stack(1, optimizer=Adam(0.01))
    fit(model, (X, Y), epochs=2)
    result = kv.repair(model, X, np.where(np.arange(600) < 5, 10, Y))
    assert result.model.output_shape == (None, 11) and not result.discarded
    assert accuracy(result.model, X, Y) == accuracy(model, X, Y)


@pytest.mark.any_backend
def test_after_a_collapse_the_fewest_layers_are_replaced_and_that_is_said_first():
    model = stack(3, optimizer=Adam(0.003))
    fit(model, (X, Y), epochs=2)
    model.layers[2].set_weights([-abs(weight) for weight in model.layers[2].get_weights()])
    result = kv.repair(model, X, Y, seed=0)
    assert result.discarded == [model.layers[2].name] and result.score_after > 0.8
    assert str(result).startswith("The trained weights of") and result.score_before < 0.1


@pytest.mark.any_backend
def test_stale_statistics_are_computed_again():
    norm = layers.BatchNormalization()
    model = chain(layers.Dense(32), norm, layers.Dense(10, "softmax"), optimizer=Adam(0.004))
    fit(model, (X + 9, Y), epochs=6, batch_size=50)
    mended = kv.repair(model, X + 9, Y, epochs=3).model
    assert accuracy(mended, X + 9, Y) > 0.8 > 0.6 > accuracy(model, X + 9, Y)
    expected = numpy(model.layers[0](X + 9)).mean(0)
    np.testing.assert_allclose(mended.layers[1].moving_mean.numpy(), expected, atol=0.1)


@pytest.mark.any_backend
def test_a_mask_still_sees_the_padding_of_an_input_that_is_standardised():
    x = np.where(np.arange(8)[:, None] < 6, 500 + 100 * X.reshape(-1, 8, 8), -1).astype("f")
    body = (layers.Masking(-1.0), layers.SimpleRNN(24), layers.Dense(10, "softmax"))
    result = kv.repair(chain(*body, inputs=(None, 8), optimizer=Adam(0.003)), x, Y, seed=0)
    assert "Standardised" in result.changes[0].description
    np.testing.assert_allclose(numpy(result.model(x)), numpy(result.model(x[:, :6])), atol=1e-5)


@pytest.mark.any_backend
@pytest.mark.parametrize(
    "schedule", [WarmUp(), keras.optimizers.schedules.CosineDecay(0.0, 50, 0.1, "cos", 0.5, 9)]
)
def test_a_scaled_rate_keeps_the_shape_of_its_schedule(schedule):
    model = stack(0, optimizer=kv.optimizers.GradientNoise(Adam(schedule)))
    scaled = compiling.optimizer(SetOptimizer("", "", 0, 0.1), model).inner_optimizer._learning_rate
    for step in (0, 5, 30, 99):
        assert float(scaled(step)) == pytest.approx(0.1 * float(schedule(step)))


@pytest.mark.any_backend
def test_metrics_follow_the_loss():
    metrics = ["categorical_accuracy", keras.metrics.Precision()]
    model = chain(layers.Dense(10, "softmax"), loss="categorical_crossentropy", metrics=metrics)
    result = kv.repair(model, X, Y, epochs=2)
    logs = result.model.evaluate(X, Y, verbose=0, return_dict=True)
    assert logs["categorical_accuracy"] == pytest.approx(accuracy(result.model, X, Y))
    assert "precision" not in logs and "Precision" in result.changes[0].before[-1]
    model = chain(layers.Dense(4, "sigmoid"), loss="bce", metrics=["accuracy", "mae"])
    mended = kv.repair(model, X, 255 * SEVERAL, epochs=2).model
    out = numpy(mended(X))
    expected = [np.mean((out > 0.5) == SEVERAL), np.abs(out - SEVERAL).mean()]
    assert mended.evaluate(X, 255 * SEVERAL, verbose=0)[1:] == pytest.approx(expected, 1e-4)


@pytest.mark.any_backend
def test_an_edit_that_does_not_help_is_not_made():
    result = kv.repair(stack(1, "tanh"), 1000 * X, np.random.permutation(Y), epochs=5)
    assert result.changes == [] and str(result).startswith("The model still fails.")


@pytest.mark.any_backend
def test_a_fault_in_the_data_is_returned_as_the_line_to_change():
    result = kv.repair(stack(1), X, Y.astype(str))
    assert str(result).startswith("The model still fails. No changes.")
    assert "# Change in your own code: y = np.unique" in result.code


@pytest.mark.any_backend
def test_the_code_of_a_repaired_builder_standardises_as_the_copy_does():
    x, y = X.reshape(-1, 8, 8) * 50, 1e5 * SUMS
    model = kv.models.mlp((8, 8), 1, depth=2, seed=0)
    model.compile("adam", "mse")
    result = kv.repair(model, x, y, epochs=3, seed=0)
    assert result.changes and "kv.layers.Normalization(" in result.code
    rebuilt = from_code(result, x, y)
    rebuilt.set_weights(result.model.get_weights())
    found, expected = (numpy(each(x, training=True)) for each in (rebuilt, result.model))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1)
