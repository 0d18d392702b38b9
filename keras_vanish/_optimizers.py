"""What is usual for each optimizer, and copies of the user's."""

from typing import Any

import keras
import numpy as np

from keras_vanish import _configs
from keras_vanish._backend import keras_internals

# Rates at which these train an ordinary network. Adam and the rest take 0.001.
_USUAL_RATES = {"Adadelta": 1.0, "Adagrad": 0.01, "Ftrl": 0.05, "Lion": 1e-4, "SGD": 0.01}


def _nested(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Return the optimizer and all that it wraps, outermost first."""
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer, *_nested(optimizer.inner_optimizer)]
    return [optimizer, *getattr(optimizer, "optimizers", [])]


def core(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Look through loss scaling and noise. Of several optimizers, take the default one."""
    return _nested(optimizer)[-1]


def moving_averages(optimizer: keras.Optimizer | None) -> dict[int, keras.Variable]:
    """Return, by the `id` of each weight, the average that `use_ema` keeps of it."""
    pairs = map(keras_internals.moving_averages, _nested(optimizer) if optimizer else [])
    return {id(weight): average for found in pairs for weight, average in found}


def scales_loss(optimizer: keras.Optimizer | None) -> bool:
    """Say whether it skips a step that overflows, so that an infinite loss is no disaster."""
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def _family(optimizer: keras.Optimizer) -> str:
    """Name the Keras optimizer that this one is, or that a user's own derives from."""
    classes = type(core(optimizer)).__mro__
    return next(cls.__name__ for cls in classes if cls.__module__.startswith("keras."))


def is_adaptive(optimizer: keras.Optimizer) -> bool:
    """Say whether the size of an update is largely free of the size of the gradient."""
    return _family(optimizer) not in ("Adadelta", "Adagrad", "Ftrl", "SGD")


def usual_rate(optimizer: keras.Optimizer) -> float:
    return _USUAL_RATES.get(_family(optimizer), 1e-3)


def rates(optimizer: keras.Optimizer) -> tuple[float, float]:
    """Return the first and the highest learning rate, which differ under a warm-up."""
    schedule = keras_internals.schedule_of(core(optimizer))
    steps = [0, *np.geomspace(10, 1e6, 21).astype(int).tolist()]
    values = [float(keras.ops.convert_to_numpy(schedule(step))) for step in steps]
    return values[0], float(np.nanmax(values))


def copy(optimizer: keras.Optimizer, **changes: Any) -> keras.Optimizer:
    """Return an unbuilt optimizer with the same settings, but for `changes`."""
    with _configs.by_reference(_nested(optimizer)):
        return type(optimizer).from_config({**optimizer.get_config(), **changes})


def adjusted(
    optimizer: keras.Optimizer, rate: float, use_adam: bool, clip: bool
) -> keras.Optimizer:
    """Return a copy at a constant rate, or Adam with the same settings, in the same wrappers."""
    if hasattr(optimizer, "inner_optimizer"):
        inner = adjusted(optimizer.inner_optimizer, rate, use_adam, clip)
        with _configs.by_reference(_nested(optimizer)):
            return type(optimizer)(**{**optimizer.get_config(), "inner_optimizer": inner})
    # With a constant rate in place of any schedule, the config is plain data.
    optimizer, changes = copy(core(optimizer), learning_rate=rate), {}
    if clip and not (optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm):
        changes["global_clipnorm"] = 1.0
    if use_adam:
        shared = keras.Optimizer.get_config(optimizer)
        return keras.optimizers.Adam(**{**shared, **changes, "name": "adam"})
    return copy(optimizer, **changes)
