"""Tasks on which three hidden layers do clearly worse than six. All are made from a seed."""

import numpy as np

TRAIN_ROWS, TEST_ROWS = 40_000, 8_000


def checkerboard(random, rows):
    """An 8 x 8 board."""
    x = random.uniform(-1, 1, (rows, 2))
    return x, (np.floor(4 * x).sum(1) % 2).astype("int32")


def shells(random, rows):
    """Three classes in thin, twisted shells around the middle of a cube."""
    x = random.uniform(-1, 1, (rows, 3))
    return x, (np.floor(5 * np.linalg.norm(x, axis=1) + 1.5 * x[:, 0] * x[:, 1]) % 3).astype(
        "int32"
    )


def waves(random, rows):
    """A product of waves whose frequency changes across a square."""
    x = random.uniform(-1, 1, (rows, 2))
    return x, np.sin(6 * np.pi * x[:, 0] * x[:, 1] + 3 * np.sin(5 * x[:, 0])) * np.cos(7 * x[:, 1])


def folds(random, rows):
    """Four dimensions, rotated and folded three times."""
    x = h = random.uniform(-1, 1, (rows, 4))
    for _ in range(3):
        h = np.abs(h @ np.linalg.qr(random.normal(size=(4, 4)))[0])
        h = (h - h.mean(0)) / h.std(0)
    return x, h[:, 0]


def spiral(random, rows):
    """Four arms that wind two and a half times."""
    x = random.uniform(-1, 1, (rows, 2))
    turns = np.arctan2(x[:, 1], x[:, 0]) / (2 * np.pi) + 2.5 * np.linalg.norm(x, axis=1)
    return x, (np.floor(4 * turns) % 4).astype("int32")


def rotor(random, rows):
    """A kicked rotor's momentum after four kicks (Chirikov's standard map)."""
    x = random.uniform(-np.pi, np.pi, (rows, 2))
    angle, momentum = x.T
    for _ in range(4):
        momentum = momentum + 1.5 * np.sin(angle)
        angle = angle + momentum
    return x, np.sin(momentum)


# The recipe was chosen on the first four. docs/benchmarks.md says how the last two were used.
TASKS = {task.__name__: task for task in (checkerboard, shells, waves, folds, spiral, rotor)}


def load(name):
    """Return standardised training and test pairs."""
    x, y = TASKS[name](np.random.default_rng(0), TRAIN_ROWS + TEST_ROWS)
    x = ((x - x.mean(0)) / x.std(0)).astype("float32")
    y = ((y - y.mean()) / y.std()).astype("float32") if y.dtype.kind == "f" else y
    return (x[:TRAIN_ROWS], y[:TRAIN_ROWS]), (x[TRAIN_ROWS:], y[TRAIN_ROWS:])
