"""What TensorFlow and torch share: their variables change in place."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_vanish._backend import keras_internals
from keras_vanish._backend.patching import intercepted


def eager(function: Callable) -> Callable:
    return function


def mask_dtype(dtype: str) -> str:
    return dtype


def observed_updates(optimizer: keras.Optimizer, around: Callable) -> AbstractContextManager:
    def apply(method: Callable, grads: Any, trainable_variables: Any = None) -> Any:
        variables = trainable_variables or keras_internals.optimized_variables(optimizer)
        with around(list(grads), list(variables), lambda: optimizer.scale_loss(1.0)):
            return method(grads, trainable_variables)

    return intercepted(optimizer, "apply", apply)


def stateless_update(
    optimizer: keras.Optimizer, state: list, grads: list, weights: list
) -> tuple[list, list]:
    variables = keras_internals.optimized_variables(optimizer)
    for variable, value in zip([*variables, *optimizer.variables], [*weights, *state]):
        variable.assign(value)
    optimizer.apply(grads, variables)
    # Copies, because the variables change again.
    return [v.value * 1 for v in variables], [v.value * 1 for v in optimizer.variables]
