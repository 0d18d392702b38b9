"""Training runs drawn from a seed: clean ones that look odd, and the same with a disturbance."""

from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import layers, optimizers
from keras.optimizers import schedules

FEATURES, CLASSES, TEST_ROWS = 8, 4, 8000
# Each with a rate that suits it.
OPTIMIZERS = {
    "adam": (optimizers.Adam, 0.003),
    "adamw": (optimizers.AdamW, 0.003),
    "rmsprop": (optimizers.RMSprop, 0.002),
    "sgd": (optimizers.SGD, 0.02),
    "momentum": (lambda rate: optimizers.SGD(rate, 0.9), 0.004),
    "clipped": (lambda rate: optimizers.SGD(rate, 0.9, global_clipnorm=1.0), 0.02),
}
CHOICES = {
    "loss": ("mse", "mse", "mse", "mae", "huber", "classes", "two outputs"),
    "tail": ("none", "lognormal targets", "rare targets", "lognormal inputs", "sparse column"),
    "order": ("shuffled", "shuffled", "by target", "by input", "two regimes"),
    "body": ("relu", "relu", "tanh", "batchnorm", "layernorm"),
    "optimizer": tuple(OPTIMIZERS),
    "pace": (0.3, 1.0, 1.0, 3.0),
    "schedule": ("constant", "constant", "warm-up", "one cycle", "restarts", "steps by epoch"),
    "batch_size": (4, 16, 32, 32, 128),
    "steps": (300, 800, 1600),
    "policy": ("float32", "float32", "float32", "mixed_float16", "mixed_bfloat16"),
}
# What a few rows hold instead of their values, and then what happens to the rate.
BAD_VALUES = ("nan", "inf target", "sentinel row", "sentinel value", "sentinel target")
DISTURBANCES = (*BAD_VALUES, "short spike", "lasting spike", "ramp")


@dataclass(frozen=True)
class Run:
    seed: int
    loss: str
    tail: str
    order: str
    body: str
    optimizer: str
    pace: float
    schedule: str
    batch_size: int
    steps: int
    policy: str
    disturbance: str | None = None

    @property
    def epochs(self):
        return max(self.steps * self.batch_size // 6400, 2)

    @property
    def rows(self):
        return self.steps // self.epochs * self.batch_size


def clean(seed):
    random = np.random.default_rng(seed)
    return Run(seed, **{key: some[random.integers(len(some))] for key, some in CHOICES.items()})


def disturbed(seed):
    """A run on ordinary data with one disturbance. Without that, it is its own control."""
    ordinary = {"tail": "none", "order": "shuffled", "schedule": "constant", "pace": 1.0}
    run = clean(seed)
    run = replace(run, **ordinary, steps=1600, batch_size=max(run.batch_size, 16))
    return replace(run, disturbance=DISTURBANCES[seed % len(DISTURBANCES)])


def table(run):
    """Return inputs, an amount and a class for the training rows and then the test rows."""
    random, rows = np.random.default_rng([run.seed, 1]), run.rows + TEST_ROWS
    x = random.normal(size=(rows, FEATURES))
    signal = np.tanh(x[:, 1:] @ random.normal(size=(FEATURES - 1, CLASSES)) / 2) * 1.5
    amount = signal[:, 0] + signal[:, 1] * signal[:, 2] / 3 + 0.1 * random.normal(size=rows)
    is_rare = random.random(rows) < random.choice([0.002, 0.005, 0.02])
    if run.tail == "lognormal targets":
        amount = np.exp(random.uniform(1, 2) * np.clip(x[:, 0], -3, 3)) + amount
    elif run.tail == "rare targets":
        x[:, 0] = 5 * is_rare
        amount = amount + random.choice([20, 100, 300]) * is_rare
    elif run.tail == "lognormal inputs":
        amount = amount + random.choice([0, 1]) * x[:, 0]
        x[:, 0] = np.exp(random.uniform(1, 2) * x[:, 0])
    elif run.tail == "sparse column":
        x[:, 0] = is_rare * random.uniform(0.2, 1, rows) * random.choice([50, 5000])
        amount, signal[:, 0] = amount + 5 * is_rare, signal[:, 0] + 9 * is_rare
    if run.order == "two regimes":
        x[:, -1] = is_late = random.random(rows) < 0.5
        amount, signal[:, 1] = amount + random.choice([3, 20]) * is_late, signal[:, 1] + is_late
    keys = {"by target": amount, "by input": x[:, 1], "two regimes": x[:, -1]}
    order = np.arange(rows)
    if run.order in keys:
        order[: run.rows] = np.argsort(keys[run.order][: run.rows], kind="stable")
    return x[order].astype("float32"), amount[order].astype("float32"), signal.argmax(1)[order]


def spoil(run, x, amount):
    random = np.random.default_rng([run.seed, 2])
    rows, value = random.choice(run.rows, 4), random.choice([-999, -9999, 999_999])
    # A class has no sentinel, so there the inputs get it.
    targets = x if run.loss == "classes" else amount
    if run.disturbance in ("nan", "sentinel value"):
        x[rows, 2] = np.nan if run.disturbance == "nan" else value
    elif run.disturbance == "sentinel row":
        x[rows] = value
    elif run.disturbance in ("inf target", "sentinel target"):
        targets[rows] = np.inf if run.disturbance == "inf target" else value


def network(run):
    inputs = hidden = keras.Input((FEATURES,))
    for _ in range(2):
        hidden = layers.Dense(48, dtype=run.policy)(hidden)
        if run.body.endswith("norm"):
            is_batch = run.body == "batchnorm"
            norm = layers.BatchNormalization if is_batch else layers.LayerNormalization
            hidden = norm(dtype=run.policy)(hidden)
        hidden = layers.Activation("tanh" if run.body == "tanh" else "relu", dtype=run.policy)(
            hidden
        )
    amount, label = layers.Dense(1)(hidden), layers.Dense(CLASSES, "softmax")(hidden)
    outputs = {"classes": label, "two outputs": [amount, label]}.get(run.loss, amount)
    return keras.Model(inputs, outputs)


def rate_of(run):
    """Return the optimizer's rate, and any callback that sets it."""
    rate, steps = run.pace * OPTIMIZERS[run.optimizer][1], run.steps
    random = np.random.default_rng([run.seed, 3])
    start, factor = int(steps * random.uniform(0.2, 0.9)), int(random.choice([100, 300, 1000]))
    if run.disturbance in ("short spike", "lasting spike"):
        end = start + (20 if run.disturbance == "short spike" else steps)
        return schedules.PiecewiseConstantDecay([start, end], [rate, factor * rate, rate]), []
    if run.disturbance == "ramp":
        return schedules.ExponentialDecay(rate, steps, float(factor)), []
    if run.schedule == "steps by epoch":
        factors = np.interp(np.arange(run.epochs), [0, run.epochs // 2, run.epochs], [0.05, 2, 0])
        return rate, [keras.callbacks.LearningRateScheduler(lambda epoch: rate * factors[epoch])]
    rising = int(steps * random.uniform(0.1, 0.6))
    return {
        "constant": rate,
        "warm-up": schedules.CosineDecay(0.0, steps - rising, 0.1, "up", rate, rising),
        "one cycle": schedules.CosineDecay(rate / 25, steps - rising, 0, "up", 5 * rate, rising),
        "restarts": schedules.CosineDecayRestarts(2 * rate, steps / 7 + 1),
    }[run.schedule], []


def score(run, *callbacks):
    """Train, and return R^2 or accuracy on clean test rows. Of two outputs, the lower counts."""
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(run.seed)
    x, amount, label = table(run)
    spoil(run, x, amount)
    sparse = "sparse_categorical_crossentropy"
    loss, y = {"classes": (sparse, label), "two outputs": (["mse", sparse], [amount, label])}.get(
        run.loss, (run.loss, amount)
    )
    model, (rate, schedulers) = network(run), rate_of(run)
    optimizer = OPTIMIZERS[run.optimizer][0](rate)
    if run.policy == "mixed_float16":
        optimizer = optimizers.LossScaleOptimizer(optimizer)
    model.compile(optimizer, loss)
    train = keras.tree.map_structure(lambda array: array[: run.rows], (x, y))
    options = {"shuffle": run.order == "shuffled", "callbacks": [*schedulers, *callbacks]}
    model.fit(*train, run.batch_size, run.epochs, verbose=0, **options)
    scores = []
    for out in keras.tree.flatten(model.predict_on_batch(x[run.rows :])):
        if not np.isfinite(out).all():
            return 0.0
        if out.shape[1] == CLASSES:
            scores.append(np.mean(out.argmax(1) == label[run.rows :]))
        else:
            errors = out[:, 0].astype("float64") - amount[run.rows :]
            scores.append(max(1 - np.mean(errors**2) / amount[run.rows :].var(), 0))
    return float(min(scores))
