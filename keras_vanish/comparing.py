"""`compare`: train variants of a model side by side, fairly."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_vanish import _checks, _data, _metrics, _seeds, _structure
from keras_vanish._backend import keras_internals
from keras_vanish.callbacks import GradientMonitor
from keras_vanish.comparison import Comparison, Run


def compare(
    variants: Mapping[str, Callable[[], keras.Model]],
    x: Any,
    y: Any = None,
    epochs: int = 10,
    seeds: int | Sequence[int] = 3,
    monitor: str | None = None,
    mode: str = "auto",
    verbose: int = 1,
    **fit_arguments: Any,
) -> Comparison:
    """Train each variant at each seed, and tabulate the results.

    At one seed, weights of the same shape and initializer start equal in all variants, and all
    variants see the same batches. A run that diverges is counted in the table. Ctrl-C returns
    the finished runs.

    Args:
        variants: For each name, a function that returns a new compiled model.
        x, y: Training data, as for `fit`. It is read many times, so not a generator.
        epochs: The length of each run.
        seeds: How many seeds, or a list of them.
        monitor: The metric to compare. The default is the first compiled metric, else the
            loss, on the validation data if there is any.
        mode: "min", "max", or "auto" to infer it from the metric.
        verbose: 1 shows a progress bar; 0 is silent.
        **fit_arguments: Passed to `fit`, such as `validation_split` or `batch_size`.
    """
    from rich.progress import Progress, TextColumn

    _check_variants(variants)
    epochs = _checks.integer("epochs", epochs, 10)
    if isinstance(seeds, list | tuple | range) and len(seeds):
        seed_list = [_checks.integer("seeds", seed, 0, low=0, high=2**32 - 1) for seed in seeds]
    else:
        seed_list = list(range(_checks.integer("seeds", seeds, 3)))
    if not isinstance(monitor, str | None):
        raise _checks.refusal("monitor", "a metric's name or None", monitor, "Try 'val_loss'.")
    _checks.choice("mode", mode, ("auto", "min", "max"))
    if x is None or isinstance(x, Iterator):
        raise _checks.refusal(
            "x", "data that can be read many times", x, "Use a dataset or arrays."
        )

    result = Comparison(monitor or "")
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    bar = Progress(*columns, disable=not _checks.choice("verbose", verbose, (1, 0)))
    task = bar.add_task("", total=len(variants) * len(seed_list) * epochs)
    with _seeds.preserved_random_state(), bar:
        try:
            # Every variant is built once first, so that a typo in the last costs no training.
            for name, make in variants.items():
                _build(name, make)
            jobs = [(seed, name) for seed in seed_list for name in variants]
            for done, (seed, name) in enumerate(jobs):
                bar.update(task, description=f"{name}, seed {seed}", completed=done * epochs)
                keras.utils.set_random_seed(seed)
                model = _build(name, variants[name])
                _align_weights(model, seed, x, y)
                watcher = _Watcher(result, mode, lambda: bar.advance(task))
                run = _train(
                    model, seed, watcher, *_data.arrays_for(model, x, y), epochs, fit_arguments
                )
                result.runs.setdefault(name, []).append(run)
            bar.update(task, completed=len(jobs) * epochs)
        except KeyboardInterrupt:
            result.interrupted = True
    return result


def _check_variants(variants: Any) -> None:
    is_valid = isinstance(variants, Mapping) and all(
        isinstance(name, str) and callable(make) and not isinstance(make, keras.Layer)
        for name, make in variants.items()
    )
    if not (is_valid and variants):
        rule = "a dict from names to functions that each return a new compiled model"
        raise _checks.refusal("variants", rule, variants, "Try {'relu': lambda: build('relu')}.")


def _build(name: str, make: Callable) -> keras.Model:
    model = make()
    if not (isinstance(model, keras.Model) and model.compiled):
        rule = "a function that returns a compiled model"
        raise _checks.refusal(f"variants[{name!r}]", rule, model, "Compile it, and return it.")
    return model


def _align_weights(model: keras.Model, seed: int, x: Any, y: Any) -> None:
    """Redraw each random weight from a seed that depends only on its shape and its rank in turn.

    One global seed is not enough: an extra Dropout layer shifts the seed of every later layer.
    """
    if not model.built:
        model(_data.to_tensors(_data.sample(model, x, y).take(slice(2))[0]))
    turns: Counter[tuple] = Counter()
    leaves = [part.layer for part in _structure.parts(model) if part.is_leaf]
    for layer in (inner for leaf in leaves for inner in keras_internals.all_layers(leaf)):
        for variable in keras_internals.own_weights(layer):
            initializer: Any = getattr(
                layer, f"{variable.name.removesuffix('_kernel')}_initializer", None
            )
            config = initializer.get_config() if isinstance(initializer, keras.Initializer) else {}
            shape = tuple(variable.shape)
            # Weights that were loaded or set by hand differ from their initializer's, and stay.
            if "seed" in config and np.array_equal(
                variable.numpy(), keras.ops.convert_to_numpy(initializer(shape, variable.dtype))
            ):
                turns[shape] += 1
                config["seed"] = _seeds.derive(seed, shape, turns[shape])
                variable.assign(type(initializer).from_config(config)(shape, variable.dtype))


class _Watcher(keras.callbacks.Callback):
    """Settles the metric at the first chance, moves the bar, and ends a run that diverged."""

    def __init__(self, result: Comparison, mode: str, advance: Callable[[], None]) -> None:
        super().__init__()
        self.result, self.mode, self.advance = result, mode, advance
        self.curve: list[float] = []
        self.diverged = False

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        logs, result = logs or {}, self.result
        if not result.monitor:
            names = [name for name in self.model.get_metrics_result() if not name.endswith("loss")]
            names.append("loss")
            result.monitor = f"val_{names[0]}" if f"val_{names[0]}" in logs else names[0]
        if result.monitor not in logs:
            raise _metrics.missing(result.monitor, list(logs))
        result.higher_is_better = _metrics.sign(self.model, result.monitor, self.mode) < 0
        self.curve.append(float(logs[result.monitor]))
        # Loss scaling skips a step that overflows, and goes on.
        skips = isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)
        if not (math.isfinite(self.curve[-1]) and (skips or math.isfinite(logs.get("loss", 0)))):
            self.diverged = self.model.stop_training = True
        self.advance()


def _train(
    model: keras.Model, seed: int, watcher: _Watcher, x: Any, y: Any, epochs: int, options: dict
) -> Run:
    gradients = GradientMonitor(verbose=0)
    callbacks = [gradients, *options.get("callbacks", []), watcher]
    # Building drew random numbers, and the batches must not depend on how many.
    keras.utils.set_random_seed(seed)
    started = time.perf_counter()
    history = model.fit(x, y, epochs=epochs, verbose=0, **{**options, "callbacks": callbacks})
    seconds = time.perf_counter() - started
    return Run(seed, watcher.curve, watcher.diverged, seconds, history.history, gradients.history)
