"""A network that will not train: see why, stop in time, repair it, or build a better one.

Needs no download. Saves quickstart.png in the current folder.
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_vanish as kv

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, test_size=0.25, random_state=0)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def compiled(model, optimizer):
    model.compile(optimizer, loss, metrics=["accuracy"])
    return model


def train(model, epochs, callbacks=()):
    model.fit(x, y, epochs=epochs, validation_split=0.1, callbacks=list(callbacks), verbose=0)
    return model.evaluate(x_test, y_test, verbose=0)[1]


def sigmoid_network():
    return compiled(
        kv.models.mlp(64, 10, depth=10, activation="sigmoid", normalization=None), "sgd"
    )


print("1. Ten sigmoid layers stall. The monitor shows why, and the stopper ends the run.\n")
monitor, stopper = kv.callbacks.GradientMonitor(), kv.callbacks.PlateauStopping(patience=5)
print(f"Test accuracy: {train(sigmoid_network(), 50, [monitor, stopper]):.1%}\n")
monitor.summary()
monitor.history.plot()[0].figure.savefig("quickstart.png", dpi=100)

print("\n2. diagnose names the cause before any training, and repair mends it.\n")
model = sigmoid_network()
print(kv.diagnose(model, x, y).findings[0], end="\n\n")
repaired = kv.repair(model, x, y)
print(repaired)
print(f"Test accuracy: {train(repaired.model, 15):.1%}")

print("\n3. The builder's defaults train at the same depth.\n")
model = compiled(kv.models.mlp(64, 10, depth=10), "adam")
print(f"Test accuracy: {train(model, 50, [kv.callbacks.PlateauStopping(verbose=0)]):.1%}")

print("\n4. Gradient noise frees a network whose weights all start at zero.\n")
for eta in (0.0, 0.01):
    optimizer = kv.optimizers.GradientNoise(keras.optimizers.SGD(0.1), eta=eta)
    model = kv.models.mlp(64, 10, depth=2, initializer="zeros", normalization=None)
    accuracy = train(compiled(model, optimizer), 15)
    print(f"eta={eta}: test accuracy {accuracy:.1%}, final deviation {optimizer.stddev:.3f}")
