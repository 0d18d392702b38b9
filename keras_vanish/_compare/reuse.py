"""Train all the seeds of a variant through one model, whose step is traced once."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from keras_vanish import _backend
from keras_vanish._backend import keras_internals
from keras_vanish._compare import likeness


class Host:
    """A spare model that takes on the state of each new one, and gives it back when trained."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._is_usable = _backend.TRACES and not model.run_eagerly and _has_one_optimizer(model)
        self._fingerprint = likeness.fingerprint(model, _state(model)) if self._is_usable else []

    @contextmanager
    def standing_in_for(self, new: keras.Model) -> Iterator[keras.Model]:
        """Yield the model to fit: the host, or `new` itself if it differs in more than state."""
        if not self._is_usable or likeness.fingerprint(new, _state(new)) != self._fingerprint:
            yield new
            return
        host = self.model
        for model in (host, new):
            if not model.optimizer.built:
                with _backend.scope_of(model):
                    model.optimizer.build(model.trainable_variables)
        _copy(new, host)
        before = likeness.plain_settings(host)
        with _backend.intercepted(host, "train_step", self._watch_randomness, any_thread=True):
            yield host
        self._is_usable &= likeness.plain_settings(host) == before
        _copy(host, new)

    def _watch_randomness(self, step: Callable, *args: Any) -> Any:
        """A step that draws from a global generator while it is traced keeps that run's seed."""

        def retire() -> None:
            self._is_usable = False

        before = _global_states()
        with _backend.watch_global_randomness(retire):
            result = step(*args)
        if _global_states() != before:
            retire()
        return result


def _global_states() -> tuple:
    return random.getstate(), repr(np.random.get_state())


def _has_one_optimizer(model: keras.Model) -> bool:
    """A GAN's optimizers are built for a part of the model each, so they cannot be reset."""
    optimizers = {id(v) for v in vars(model).values() if isinstance(v, keras.Optimizer)}
    return model.built and optimizers == {id(model.optimizer)}


def _state(model: keras.Model) -> list[keras.Variable]:
    given = keras.tree.flatten(keras_internals.given_metrics(model))
    metrics = [*model.metrics, *(metric for metric in given if isinstance(metric, keras.Metric))]
    # A wrapper leaves the counter and the rate that it does not use out of its own `variables`.
    unused = keras.Optimizer.variables.fget(model.optimizer)
    counted = [variable for metric in metrics for variable in metric.variables]
    return [*model.variables, *model.optimizer.variables, *unused, *counted]


def _copy(source: keras.Model, target: keras.Model) -> None:
    for old, new in zip(*([*m.variables, *m.optimizer.variables] for m in (source, target))):
        if old is not new:
            new.assign(old.numpy())
