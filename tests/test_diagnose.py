import random

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    LOGITS,
    SPARSE,
    backprop,
    digits,
    fit,
    layer_norms,
    only_on,
    regression,
    same_arrays,
    stack,
    two_layers,
)
from keras import layers, ops
from keras.initializers import Constant, RandomNormal
from keras.optimizers import Adam

import keras_vanish as kv
from keras_vanish._measure.lab import Lab

X, Y = digits()
WAVE = X[:, 20] - X[:, 43]


def kinds(*args):
    return [finding.kind for finding in kv.diagnose(*args).findings]


def regressor(head=None, *extra):
    model = keras.Sequential(
        [keras.Input((64,)), layers.Dense(16, "relu"), *extra, layers.Dense(1, head)]
    )
    model.compile("adam", "mse")
    return model


def with_nan(array):
    array = array.copy()
    array[-1] = np.nan
    return array


@pytest.mark.parametrize(
    ("kind", "build", "x", "y"),
    [
        ("vanishing", lambda: stack(8, "sigmoid", "sgd"), X, Y),
        (
            "exploding",
            lambda: stack(6, optimizer="sgd", kernel_initializer=RandomNormal(0, 3)),
            X,
            Y,
        ),
        ("vanishing", lambda: stack(14, kernel_initializer=RandomNormal(0, 1e-5)), X, Y),
        ("dead_units", lambda: stack(2, bias_initializer=Constant(-5)), X, Y),
        ("saturated", lambda: stack(3, "tanh", "sgd", bias_initializer=Constant(6)), X, Y),
        ("symmetric", lambda: stack(2, kernel_initializer="zeros"), X, Y),
        ("input_scale", lambda: stack(2, "tanh"), 50 * X + 2000, Y),
        ("target_scale", regressor, X, 1e5 * WAVE),
        ("output_mismatch", lambda: regressor("sigmoid"), X, WAVE),
        ("output_mismatch", lambda: stack(1, head=None), X, Y),
        ("output_mismatch", lambda: stack(1), X, Y + 1),
        ("output_mismatch", lambda: stack(1), X, np.eye(10)[Y]),
        ("learning_rate", lambda: stack(3, optimizer=Adam(1.0)), X, Y),
        ("learning_rate", lambda: stack(1, optimizer=Adam(1e-7)), X, Y),
        ("disconnected", lambda: regressor(None, layers.Lambda(ops.stop_gradient)), X, WAVE),
        ("non_finite", lambda: stack(1), with_nan(X), Y),
        ("non_finite", regressor, X, with_nan(WAVE)),
        ("non_finite", lambda: regressor(None, layers.Lambda(lambda h: ops.log(h - 0.1))), X, WAVE),
    ],
)
def test_the_root_cause_comes_first(kind, build, x, y):
    finding = kv.diagnose(build(), x, y).findings[0]
    assert finding.kind == kind and finding.evidence and finding.remedy


def test_a_signal_that_fades_in_frozen_layers_is_blamed_on_them():
    small = {"kernel_initializer": RandomNormal(0, 1e-3), "trainable": False}
    base = [layers.Dense(32, "relu", name=f"frozen_{index}", **small) for index in range(4)]
    model = keras.Sequential([keras.Input((64,)), *base, layers.Dense(10)])
    model.compile("adam", LOGITS)
    (finding,) = kv.diagnose(model, X, Y).findings
    assert finding.kind == "vanishing" and finding.layers[-1] == "frozen_3"


def test_a_raw_input_beside_an_embedding_is_no_explosion():
    kind, size = keras.Input((), dtype="int32"), keras.Input((4,))
    joined = layers.Concatenate()([layers.Embedding(10, 2)(kind), size])
    model = keras.Model([kind, size], layers.Dense(1)(layers.Dense(8, "tanh")(joined)))
    model.compile("sgd", "mse")
    found = kinds(model, [0 * Y, 5000 + X[:, 20:24]], X[:, 20])
    assert found[0] == "input_scale" and "exploding" not in found


def test_the_remedy_for_a_convolutional_output_is_a_convolution():
    model = keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(1, 1, activation="relu")])
    model.compile("adam", "binary_crossentropy")
    images = X.reshape(-1, 8, 8, 1)
    remedy = kv.diagnose(model, images, images > 0.5).findings[0].remedy
    assert remedy == 'Conv2D(1, 1, activation="sigmoid", name="conv2d")'


def test_measurements_match_calculations_by_hand():
    model, (x, y) = two_layers(), regression()
    measured, weights = kv.diagnose(model, x, y).measurements, model.get_weights()
    np.testing.assert_allclose(
        measured["gradient_norm"], layer_norms(backprop(weights, x, y)), rtol=1e-4
    )
    hidden = np.tanh(x @ weights[0])
    assert measured["output_rms"][0] == pytest.approx(np.sqrt(np.mean(hidden**2)), 1e-4)
    assert measured["saturated"][0] == np.mean(abs(hidden) > 0.96)


def test_nothing_changes():
    stack = [layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(10)]
    model = keras.Sequential([keras.Input((64,)), *stack])
    model.compile(kv.optimizers.GradientNoise("adam", 1e-9), LOGITS, metrics=["accuracy"])
    fit(model, digits(64))

    def state():
        variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        return [v.numpy().copy() for v in variables] + [
            np.random.get_state()[1],
            np.array(random.getstate()[1]),
        ]

    before, attributes = state(), [set(vars(layer)) for layer in model.layers]
    assert kinds(model, X, Y) == []
    assert same_arrays(before, state()) and attributes == [
        set(vars(layer)) for layer in model.layers
    ]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return X[index % 18 * 32 :][:32], Y[index % 18 * 32 :][:32]


def test_every_form_of_data_gives_the_same_result():
    import tensorflow as tf

    model, x = stack(1, head="relu"), (16 * X[:32]).round()
    expected = kv.diagnose(model, x, Y[:32])
    for data in [
        (x.astype("uint8"), Y[:32].astype("float64")),
        (x.tolist(), Y[:32].tolist()),
        (pd.DataFrame(x).astype({0: "Int64", 1: "object"}), pd.Series(Y[:32], index=range(9, 41))),
        (ops.convert_to_tensor(x), ops.convert_to_tensor(Y[:32])),
        (tf.data.Dataset.from_tensor_slices((x, Y[:32])).batch(32),),
        (((x, Y[:32]) for _ in range(1)),),
    ]:
        report = kv.diagnose(model, *data)
        assert report.findings == expected.findings
        np.testing.assert_allclose(
            *(r.measurements["gradient_norm"] for r in (report, expected)), rtol=1e-5
        )


def test_the_work_does_not_grow_with_the_data():
    huge = np.broadcast_to(X[0], (10**9, 64)), np.broadcast_to(Y[0] + 50, (10**9,))
    assert kinds(stack(1), *huge) == ["labels"]
    assert kinds(stack(1), Batches()) == []


def test_many_inputs_and_outputs_with_embeddings_recurrence_and_attention():
    words, pixels = (
        keras.Input((4,), dtype="int32", name="words"),
        keras.Input((8, 8), name="pixels"),
    )
    embedded = layers.Embedding(1000, 8, mask_zero=True)(words)
    attended = layers.GRU(8)(layers.MultiHeadAttention(2, 4)(embedded, embedded))
    seen = layers.Flatten()(layers.Conv1D(8, 3, activation="relu")(pixels))
    joined = layers.Concatenate()([attended, seen])
    model = keras.Model(
        [words, pixels],
        [layers.Dense(10, name="digit")(joined), layers.Dense(1, name="wave")(joined)],
    )
    model.compile(Adam(0.01), {"digit": LOGITS, "wave": "mse"})
    x = {"pixels": X.reshape(-1, 8, 8), "words": np.tile(90 * Y[:, None] + 1, 4)}
    assert kinds(model, x, {"digit": Y, "wave": WAVE}) == []
    finding = kv.diagnose(model, x, {"digit": Y + 3, "wave": WAVE}).findings[0]
    assert (finding.kind, finding.layers) == ("output_mismatch", ["digit"])


def test_an_unbuilt_model_stays_unbuilt():
    model = keras.Sequential(
        [layers.Dense(8, kernel_initializer="zeros", activation="relu"), layers.Dense(10)]
    )
    model.compile("adam", LOGITS)
    assert kinds(model, X, Y)[0] == "symmetric" and not model.built


def test_a_model_with_only_its_own_loss():
    class Autoencoder(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.decode = layers.Dense(64)

        def call(self, x):
            self.add_loss(ops.mean((self.decode(x) - x) ** 2))
            return x

    model = Autoencoder()
    model.compile(Adam(0.01))
    assert kinds(model, X) == []


def test_each_layer_of_a_stack_is_a_row_and_the_table_stays_short():
    model = kv.models.mlp(64, 10, depth=120, width=16, seed=0)
    model.compile("adam", LOGITS)
    report = kv.diagnose(model, X, Y)
    assert not report.findings and len(report.layers) == 121 and len(str(report).splitlines()) < 35
    assert np.isfinite(report.measurements["output_rms"]).all()


@pytest.mark.any_backend
def test_a_healthy_model_is_ok_and_random_labels_are_not():
    assert kv.diagnose(stack(1, optimizer=Adam(0.003)), X, Y).ok
    report = kv.diagnose(stack(1, optimizer=Adam(0.003)), X, np.random.permutation(Y), epochs=40)
    assert (report.verdict, report.learned, report.ok) == ("fails", False, False)
    assert [finding.kind for finding in report.findings] == ["no_signal"]


@pytest.mark.any_backend
@pytest.mark.parametrize("loss", ["mae", "binary_focal_crossentropy"])
def test_a_bias_alone_does_not_pass(loss):
    layer = layers.Dense(
        1, "sigmoid", kernel_initializer="zeros", kernel_constraint=lambda w: 0 * w
    )
    model = keras.Sequential([keras.Input((64,)), layer])
    model.compile(Adam(0.003), loss)
    report = kv.diagnose(model, X, 1.0 * (Y == 3))
    assert report.verdict == "fails" and report.findings and report.experiments[0].skill < 1e-3


@pytest.mark.any_backend
def test_too_slow_for_the_epochs_is_a_fault_and_its_sweep_is_drawn(tmp_path):
    model = stack(1, optimizer="sgd")
    assert kv.diagnose(model, X, Y, epochs=100).ok
    report = kv.diagnose(model, X, Y, epochs=4)
    assert (
        report.findings[0].kind == "learning_rate" and report.findings[0].values["suggested"] > 0.01
    )
    sweep = report.plot()[0].figure.axes[2].lines[0]
    assert len(sweep.get_xdata()) > 2 and sweep.get_xdata()[sweep.get_ydata().argmax()] > 0.01
    report.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "fails to learn" in page and "learning_rate" in page and "data:image/png" in page


def with_body(*body, optimizer="adam", inputs=(64,)):
    model = keras.Sequential([keras.Input(inputs), *body, layers.Dense(10, "softmax")])
    model.compile(optimizer, SPARSE)
    return model


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("kind", "body", "x", "options"),
    [
        ("regularization", lambda: [layers.Dense(64, "relu", kernel_regularizer=keras.regularizers.L1(0.1))], X, {}),
        ("regularization", lambda: [layers.Dense(64, "relu", activity_regularizer=keras.regularizers.L1(3.0))], X, {}),
        ("regularization", lambda: [layers.Dropout(0.9), layers.Dense(64, "relu"), layers.Dropout(0.9)], X, {}),
        ("regularization", lambda: [layers.Dense(64, "relu"), layers.ActivityRegularization(3.0)], X, {}),
        ("non_finite", lambda: [layers.Dense(64, "relu"), layers.Lambda(lambda h: h + 0 * ops.log(3 - h))], X, {"epochs": 60}),
        ("architecture", lambda: [layers.Dense(64, "relu"), layers.Dense(1, "tanh")], X, {}),
        ("inference_gap", lambda: [layers.Dense(64), layers.BatchNormalization(), layers.ReLU()], X + 9, {"epochs": 6}),
        ("input_mismatch", lambda: [layers.Rescaling(1 / 255), layers.Dense(64, "relu")], X, {}),
        ("input_mismatch", lambda: [layers.Embedding(9, 2), layers.Flatten()], X, {}),
        ("input_mismatch", lambda: [layers.Dense(64, "relu")], X, {"validation_data": (1 - X, Y)}),
    ],
)  # fmt: skip
def test_each_new_kind_in_a_real_model(kind, body, x, options):
    assert kv.diagnose(with_body(*body()), x, Y, **options).findings[0].kind == kind


@pytest.mark.any_backend
def test_a_sorted_dataset_is_recognised_whether_or_not_it_is_read_whole():
    def batches(repeats):
        rows = np.repeat(Y.argsort(), repeats)
        return ((X[part], Y[part]) for part in np.split(rows, len(rows) // 20))

    model = stack(1, optimizer=Adam(0.003))
    assert kv.diagnose(model, batches(4), epochs=1).findings[0].kind == "data_order"
    partial = kv.diagnose(model, batches(40))
    assert partial.findings[0].kind == "data_order" and "first batches" in partial.notes[0]


@pytest.mark.any_backend
def test_validation_data_of_another_form_is_refused():
    with pytest.raises(ValueError, match=r"`validation_data` must be .*shape \(8,\)"):
        kv.diagnose(stack(1), X, Y, epochs=1, validation_data=(X[:, :8], Y))


@pytest.mark.any_backend
def test_rare_bad_values_and_strings_are_found():
    x, y = np.tile(X[:, :8], (100, 1)), np.tile(Y, 100)
    y[40_001] = 10
    assert kinds(with_body(inputs=(8,)), x, y) == ["output_mismatch", "labels"]
    y[40_001], x[50_001, 3] = 0, np.inf
    assert "row 50,001" in kv.diagnose(with_body(inputs=(8,)), x, y).findings[0].evidence
    assert kinds(stack(1), X, pd.Series(Y.astype(str))) == ["labels"]


@only_on("tensorflow")
def test_sparse_ragged_and_eager_models():
    import tensorflow as tf

    model = keras.Sequential([keras.Input((64,), sparse=True), layers.Dense(10, "softmax")])
    model.compile(Adam(0.03), SPARSE, run_eagerly=True)
    assert kv.diagnose(model, tf.sparse.from_dense(X), Y, epochs=3).ok
    mean = layers.Lambda(lambda vectors: tf.reduce_mean(vectors, 1), output_shape=(8,))
    first = keras.Input((None,), dtype="int32", ragged=True)
    model = keras.Sequential([first, layers.Embedding(10, 8), mean, layers.Dense(10, "softmax")])
    model.compile(Adam(0.003), SPARSE)
    assert kv.diagnose(model, tf.ragged.constant([[y] * (1 + y % 3) for y in Y]), Y).ok


def test_an_experiment_with_wider_layers_does_not_depend_on_the_global_seed():
    model, scores = with_body(layers.Dense(1, "tanh")), []
    for seed in (1, 2):
        keras.utils.set_random_seed(seed)
        tried = kv.diagnose(model, X, Y, epochs=3).experiments
        scores += [attempt.skill for attempt in tried if attempt.change == "32 units"]
    assert len(scores) == 2 and scores[0] == scores[1]


@only_on("torch")
def test_a_torch_module_is_trained_as_a_copy():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.BatchNorm1d(32))
    model = with_body(layers.TorchModuleWrapper(module), optimizer=Adam(0.003))
    before = [value.clone() for value in module.state_dict().values()]
    report = kv.diagnose(model, X, Y)
    assert report.ok and report.measurements["gradient_norm"].all()
    assert same_arrays(before, list(module.state_dict().values()))


@only_on("tensorflow")
@pytest.mark.parametrize(("sign", "expected"), [(1, "learns"), (-1, "fails")])
def test_a_train_step_of_the_users_own_is_run_on_a_copy(sign, expected):
    import tensorflow as tf

    class Own(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = sign * self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    inputs = keras.Input((64,))
    model = Own(inputs, layers.Dense(10, "softmax")(inputs))
    model.compile(Adam(0.004), SPARSE)
    before, report = model.get_weights(), kv.diagnose(model, X, Y)
    assert report.verdict == expected and same_arrays(before, model.get_weights())
    assert not model.optimizer.built and (sign > 0 or "Keras's own step" in report.reason)


@only_on("tensorflow")
@pytest.mark.parametrize(("bias", "expected"), [(0.0, "unknown"), (-9.0, "fails")])
def test_a_gan_is_judged_by_its_gradients(bias, expected):
    import tensorflow as tf

    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            hidden = layers.Dense(8, "relu", bias_initializer=Constant(bias), name="hidden")
            self.maker = keras.Sequential([keras.Input((2,)), hidden, layers.Dense(64)])
            self.critic = keras.Sequential([keras.Input((64,)), layers.Dense(1)])

        def compile(self, *optimizers):
            super().compile()
            self.for_maker, self.for_critic = optimizers

        def train_step(self, real):
            with tf.GradientTape(persistent=True) as tape:
                fake = self.critic(self.maker(tf.random.normal((32, 2))))
                fooled = ops.mean(ops.softplus(-fake))
                judged = ops.mean(ops.softplus(fake)) + ops.mean(ops.softplus(-self.critic(real)))
            steps = ((self.for_maker, fooled, self.maker), (self.for_critic, judged, self.critic))
            for optimizer, loss, part in steps:
                optimizer.apply(tape.gradient(loss, part.weights), part.weights)
            return {"fooled": fooled}

    model = Gan()
    model.compile(Adam(), Adam())
    before, report = model.get_weights(), kv.diagnose(model, X)
    assert report.verdict == expected and "GradientMonitor" not in str(report)
    assert bias == 0 or "hidden" in report.findings[0].layers
    assert same_arrays(before, model.get_weights()) and not model.for_maker.built
    assert np.isfinite(report.measurements["gradient_norm"]).all()
    assert kv.repair(model, X).model.for_maker is not model.for_maker


@pytest.mark.any_backend
def test_an_experiment_that_raises_is_no_evidence(monkeypatch):
    run = Lab.run

    def only_as_it_is(lab, change, *args):
        if change != type(change)():
            raise MemoryError
        return run(lab, change, *args)

    monkeypatch.setattr(Lab, "run", only_as_it_is)
    report = kv.diagnose(stack(1, optimizer=Adam(1e-9)), X, Y)
    assert report.verdict == "fails" and len(report.experiments) == 1
    assert any("could not be run" in note for note in report.notes)
