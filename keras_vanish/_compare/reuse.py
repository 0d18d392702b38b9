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
from keras_vanish._compare.run import Recorder

# A larger model trains for far longer than it is traced, and spare copies would fill the memory.
_MAX_WEIGHTS = 2**24


class Host:
    """A spare model that takes on the state of each new one, and gives it back when trained.

    Args:
        model, reference: Two models of one variant. The second is never trained.
        runs: How many runs the variant has.
    """

    def __init__(self, model: keras.Model, reference: keras.Model, runs: int) -> None:
        is_worthwhile = _backend.TRACES and runs > 1 and not model.run_eagerly
        self._is_usable = (
            is_worthwhile
            and _has_one_optimizer(model)
            and model.count_params() <= _MAX_WEIGHTS
            and _fingerprint(model) == _fingerprint(reference)
        )
        self._models = [model, reference] if self._is_usable else []
        # The compiled step belongs to the monitor, so that too must be the same in every run.
        self._recorder = Recorder()

    @contextmanager
    def standing_in(
        self, make: Callable[[], keras.Model]
    ) -> Iterator[tuple[keras.Model, Recorder]]:
        """Yield the model to fit: the host, or the new one if it differs in more than state."""
        # Taken anew, because all models may share an object that a run changes, such as a counter.
        expected = _fingerprint(self._models[1]) if self._is_usable else []
        new = make()
        self._is_usable = self._is_usable and _fingerprint(new) == expected
        if not self._is_usable:
            yield new, Recorder()
            return
        host = self._models[0]
        for model in (host, new):
            if not model.optimizer.built:
                with _backend.scope_of(model):
                    model.optimizer.build(model.trainable_variables)
        _copy(new, host)
        before = likeness.plain_settings(host)
        with _backend.intercepted(host, "train_step", self._watch_randomness, any_thread=True):
            yield host, self._recorder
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


def _fingerprint(model: keras.Model) -> list:
    given = keras.tree.flatten(keras_internals.given_metrics(model))
    metrics = [*model.metrics, *(metric for metric in given if isinstance(metric, keras.Metric))]
    # A wrapper leaves the counter and the rate that it does not use out of its own `variables`.
    unused = keras.Optimizer.variables.fget(model.optimizer)
    counted = [variable for metric in metrics for variable in metric.variables]
    state = [*model.variables, *model.optimizer.variables, *unused, *counted]
    return likeness.fingerprint(model, state)


def _copy(source: keras.Model, target: keras.Model) -> None:
    for old, new in zip(*([*m.variables, *m.optimizer.variables] for m in (source, target))):
        if old is not new:
            new.assign(old.numpy())
