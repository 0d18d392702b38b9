"""All the components in one fit. Run as a script, it is killed in the middle of an epoch."""

import os
import signal
import sys

import keras
from helpers import fit, regression, two_layers

import keras_vanish as kv


def run(*extra, seed=None, data=None, **options):
    """Return the model, the monitor and the stopper after a fit that the stopper ends."""
    model = two_layers(width=10)
    model.compile(kv.optimizers.GradientNoise(keras.optimizers.Adam(0.01), seed=seed), "mse")
    monitor = kv.callbacks.GradientMonitor(per_step=True)
    stopper = kv.callbacks.PlateauStopping("loss", patience=4, min_delta=0.5, mode="max")
    callbacks = (*extra, stopper, kv.callbacks.MagnitudePruning(0.5, end_epoch=3), monitor)
    fit(model, data or regression(), *callbacks, epochs=20, **options)
    return model, monitor, stopper


class Kill(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == (5, 2):
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run(keras.callbacks.BackupAndRestore(sys.argv[1]), Kill())
