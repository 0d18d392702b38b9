"""Tell whether two models compute alike, so that the compiled step of one can train the other.

A variant may draw a dropout rate or a fixed projection at random, and those are baked into a
compiled step. So all that a model holds is compared, but for names and its variables' values.
Anything that is not understood counts as a difference, which costs only a new trace.
"""

import types
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_vanish._backend import keras_internals

_PLAIN = (bool, bytes, complex, float, int, range, slice, str, type(None), np.generic, np.dtype)
# Initializers and generators matter only through the variables that they fill.
_SPENT = (keras.Initializer, keras.random.SeedGenerator, types.GeneratorType)
# The objects that a model is made of. A user's own kind of object is compared by identity.
_OPENED = (keras.Operation, keras.Optimizer, keras.Metric, keras.Loss, keras.KerasTensor)


def fingerprint(model: keras.Model, variables: list[keras.Variable]) -> list:
    """Return a list that is equal for models that differ only in the values of `variables`."""
    positions = {id(variable): index for index, variable in enumerate(variables)}
    names = {layer.name: str(i) for i, layer in enumerate(keras_internals.all_layers(model))}
    seen: dict[int, tuple[int, Any]] = {}
    found: list[Any] = []
    pending = [model]
    while pending:
        item = pending.pop()
        if isinstance(item, _PLAIN):
            found.append(names.get(item, item) if isinstance(item, str) else repr(item))
        elif id(item) in seen:
            found.append(seen[id(item)][0])
        else:
            # Holding the item keeps its id from being reused.
            seen[id(item)] = (len(seen), item)
            label, inside = _open(item, positions)
            found += [label, len(inside)]
            pending += inside
    return found


def _open(item: Any, positions: dict[int, int]) -> tuple[Any, list]:
    """Return what marks an item itself, and what it holds."""
    if isinstance(item, keras.Variable):
        if id(item) not in positions:
            return _Same(item), []
        settings = [
            tuple(item.shape),
            item.dtype,
            item.trainable,
            item.constraint,
            item.regularizer,
        ]
        return positions[id(item)], settings
    if isinstance(item, np.ndarray) or keras.ops.is_tensor(item):
        array = keras.ops.convert_to_numpy(item)
        return (array.shape, array.dtype, hash(array.tobytes())), []
    if hasattr(item, "as_list"):  # TensorFlow's shapes.
        return repr(item), []
    if isinstance(item, dict):
        # A key is a layer's name only by chance, as "dropout" is.
        return (dict, *item), list(item.values())
    if isinstance(item, list | tuple):
        return list, list(item)
    if isinstance(item, set | frozenset):
        return frozenset(item), []
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return item.__code__, [item.__defaults__, item.__kwdefaults__, *cells]
    if isinstance(item, types.MethodType):
        return item.__func__, [item.__self__]
    if isinstance(item, partial):
        return partial, [item.func, item.args, item.keywords]
    if isinstance(item, _SPENT):
        return type(item), []
    is_stock = type(item).__module__.startswith(("keras.", "keras_vanish."))
    is_part = is_stock or isinstance(item, _OPENED) or hasattr(item, "get_config")
    if is_part and hasattr(item, "__dict__") and not isinstance(item, type):
        attributes = keras_internals.meaningful_attributes(item)
        return (type(item), *attributes), list(attributes.values())
    return _Same(item), []


def plain_settings(model: keras.Model) -> list:
    """Return what a callback might change between epochs, other than a variable."""
    return [
        (layer.trainable, {k: v for k, v in vars(layer).items() if _is_setting(k, v)})
        for layer in keras_internals.all_layers(model)
    ] + [model.optimizer, keras_internals.resumed_epoch(model)]


def _is_setting(name: str, value: Any) -> bool:
    is_running_state = name.startswith(("_", "stop_")) or name in ("built", "steps_per_execution")
    return isinstance(value, bool | float | int | str) and not is_running_state


class _Same:
    """Equal only for the very same object."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item
