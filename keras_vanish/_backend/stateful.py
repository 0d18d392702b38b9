"""What TensorFlow and torch share: their variables change in place."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from keras_vanish._backend import keras_internals
from keras_vanish._backend.patching import intercepted
from keras_vanish._backend.updates import Update

# By thread, who is told of assignments. Replicas are threads that enter and leave in any order.
_listeners: dict[int, Callable] = {}
_assign = keras.Variable.assign


def eager(function: Callable) -> Callable:
    return function


def mask_dtype(dtype: str) -> str:
    return dtype


def observed_updates(
    run_if: Callable, optimizer: keras.Optimizer, around: Callable
) -> AbstractContextManager:
    def apply(method: Callable, grads: Any, trainable_variables: Any = None) -> Any:
        variables = trainable_variables or keras_internals.optimized_variables(optimizer)
        update = Update(optimizer, list(grads), list(variables))
        with around(update):
            if update.only_if is None:
                return method(grads, trainable_variables)
            return run_if(update.only_if, lambda: method(grads, trainable_variables))

    return intercepted(optimizer, "apply", apply)


def _announced_assign(variable: keras.Variable, value: Any) -> Any:
    if listener := _listeners.get(threading.get_ident()):
        listener(variable)
    return _assign(variable, value)


@contextmanager
def _announcing(listener: Callable) -> Iterator[None]:
    _listeners[threading.get_ident()] = listener
    keras.Variable.assign = _announced_assign
    try:
        yield
    finally:
        del _listeners[threading.get_ident()]
        if not _listeners:
            del keras.Variable.assign


class Transaction:
    """Copies each variable just before the step first assigns to it.

    No list made beforehand would do: TensorFlow builds metrics, and some layers, in mid-step.
    """

    def __init__(self, model: keras.Model, arguments: tuple, on_assignment: Callable) -> None:
        self.can_hold_back = not keras_internals.has_own(model, "train_step")
        self.is_watching = True
        self._arguments, self._on_assignment = arguments, on_assignment
        self._old: dict[int, tuple[keras.Variable, Any]] = {}

    def run(self, step: Callable) -> Any:
        with _announcing(self._before_assignment):
            return step(*self._arguments)

    def _before_assignment(self, variable: keras.Variable) -> None:
        if self.is_watching:
            self._on_assignment(variable)
            self.keep([variable])

    def keep(self, variables: list) -> None:
        for variable in variables:
            if id(variable) not in self._old:
                self._old[id(variable)] = (variable, self._copy(variable))

    def changes(self, name: str) -> list[tuple[Any, Any]]:
        kept = self._old.values()
        return [(old, self._storage(v)) for v, old in kept if getattr(v, "name", "") == name]

    def _storage(self, variable: Any) -> Any:
        raise NotImplementedError

    def _copy(self, variable: Any) -> Any:
        raise NotImplementedError


def stateless_update(
    optimizer: keras.Optimizer, state: list, grads: list, weights: list
) -> tuple[list, list]:
    variables = keras_internals.optimized_variables(optimizer)
    for variable, value in zip([*variables, *optimizer.variables], [*weights, *state]):
        variable.assign(value)
    optimizer.apply(grads, variables)
    # Copies, because the variables change again.
    return [v.value * 1 for v in variables], [v.value * 1 for v in optimizer.variables]
