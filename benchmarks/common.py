"""Data and plumbing for the benchmarks."""

import argparse
import gc
import io
import multiprocessing
import time
from contextlib import redirect_stdout

import keras
import numpy as np

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def parser(doc):
    result = argparse.ArgumentParser(description=doc)
    result.add_argument("--data", help="an .npz file with the keys of Keras's mnist.npz")
    return result


def images(path=None, dataset="mnist", standardise=True):
    """Return the training and test pairs, standardised or scaled to [0, 1]."""
    if path:
        with np.load(path) as file:
            x, y, x_test, y_test = (file[k] for k in ("x_train", "y_train", "x_test", "y_test"))
    else:
        (x, y), (x_test, y_test) = getattr(keras.datasets, dataset).load_data()
    mean, scale = (x.mean(), x.std()) if standardise else (0, 255)
    x, x_test = (((part - mean) / scale).astype("float32") for part in (x, x_test))
    return (x, y.astype("int32")), (x_test, y_test.astype("int32"))


def row(*cells):
    """Print one line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def peak_megabytes():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class _FirstStep(keras.callbacks.Callback):
    """Reports the seconds from building to the end of the first step."""

    def __init__(self, pipe, started):
        super().__init__()
        self.pipe, self.started = pipe, started

    def on_train_batch_end(self, batch, logs=None):
        self.pipe.send(time.perf_counter() - self.started)
        self.pipe.recv()


class _Turns(keras.callbacks.Callback):
    """Runs one epoch each time the parent process asks. With no batch hook, `fit` stays bare."""

    def __init__(self, pipe, started):
        super().__init__()
        self.pipe, self.started = pipe, started

    def on_epoch_end(self, epoch, logs=None):
        seconds = (time.perf_counter() - self.started) / self.params["steps"]
        self.pipe.send((seconds, peak_megabytes()))
        self.pipe.recv()
        self.started = time.perf_counter()


def _steady_dataset(x, y, batch_size):
    """After a pause, the autotuner of Keras's own pipeline stalls an epoch's end for seconds."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    batches = (array.reshape(-1, batch_size, *array.shape[1:]) for array in (x, y))
    return tf.data.Dataset.from_tensor_slices(tuple(batches)).with_options(options)


def _work(pipe, setup, options, rounds):
    keras.utils.set_random_seed(0)
    # Starts the backend, which every variant pays for alike.
    keras.ops.convert_to_numpy(keras.ops.ones(1) + 1)
    # Once glibc has freed a large block it stops returning memory between steps. Left to chance,
    # that makes one variant twice as fast as another.
    np.ones(30_000_000, "uint8")
    verbose = options.pop("verbose", 0)
    if keras.backend.backend() == "tensorflow":
        options = {"x": _steady_dataset(**options), "shuffle": False}
    started = time.perf_counter()
    model, callbacks = setup()
    callbacks = [*callbacks, (_Turns if rounds else _FirstStep)(pipe, started)]
    with redirect_stdout(io.StringIO()):
        model.fit(**options, epochs=rounds + 1, verbose=verbose, callbacks=callbacks)


def _start(setup, options, rounds):
    """Fork a process that trains one epoch, and one more each time that it is sent a message."""
    # Otherwise each child's collector copies every page of the parent's modules.
    gc.freeze()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(theirs, setup, options, rounds), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _stop(process):
    process.kill()
    process.join()


def first_steps(setups, options, repeats):
    """Return, by name, the median seconds from building to the end of the first step.

    Each start runs alone: beside other live processes it would wait for untouched memory.
    """
    seconds = {name: [] for name in setups}
    for index in range(repeats):
        for name in list(setups)[:: -1 if index % 2 else 1]:
            process, pipe = _start(setups[name], options, 0)
            seconds[name].append(pipe.recv())
            _stop(process)
    return {name: np.median(values) for name, values in seconds.items()}


def race(setups, options, rounds):
    """Train each `setup() -> (model, callbacks)` in its own process, taking turns by epoch.

    Returns, by name: seconds per step in each epoch after the first, and peak megabytes after each
    of those. The calling process must not
    have run a tensor operation, because it forks.
    """
    workers, results = {}, {}
    for name, setup in setups.items():
        _, pipe = workers[name] = _start(setup, options, rounds)
        results[name] = ([], [])
        pipe.recv()
    for index in range(rounds):
        for name in list(workers)[:: 1 if index % 2 else -1]:
            workers[name][1].send(None)
            seconds, megabytes = workers[name][1].recv()
            results[name][0].append(seconds)
            results[name][1].append(megabytes)
    for process, _ in workers.values():
        _stop(process)
    return {name: tuple(map(np.array, found)) for name, found in results.items()}
