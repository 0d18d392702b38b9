"""Write Keras objects as users would, with only the arguments that differ from the defaults."""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from keras_vanish import _configs
from keras_vanish._backend import keras_internals
from keras_vanish._graph import cloning, families

# In advice, a longer value such as a vocabulary is not written out.
_LONGEST_ADVICE = 100
# One number stands for a tuple of equal ones in these.
_PER_AXIS = ("dilation_rate", "kernel_size", "pool_size", "size", "strides")
_NAMESPACES = (
    "constraints", "initializers", "layers", "losses", "metrics", "optimizers",
    "optimizers.schedules", "regularizers",
)  # fmt: skip
# Classes make these up if they are not given, and pass the next ones on to their parents.
_NOT_OWN = ("dtype", "name", "trainable")
_INHERITED = {
    "activity_regularizer": None, "clipnorm": None, "clipvalue": None, "ema_momentum": 0.99,
    "ema_overwrite_frequency": None, "global_clipnorm": None, "gradient_accumulation_steps": None,
    "loss_scale_factor": None, "use_ema": False, "weight_decay": None,
}  # fmt: skip


def arguments(layer: keras.Layer) -> tuple[dict[str, str], dict[str, Any]]:
    """For advice: the arguments that differ from the defaults as code, and the plain values."""
    layer = families.inner(layer)
    config = cloning.config_of(layer)
    plain = {k: v for k, v in config.items() if isinstance(v, int | float | str | list | tuple)}
    written = Writer().differing(layer, config) if config else {}
    return {k: v if len(v) <= _LONGEST_ADVICE else "..." for k, v in written.items()}, plain


class Writer:
    """Writes values as source.

    Args:
        known: Returns the code for a value that already has a name, or else None.
    """

    def __init__(self, known: Callable[[Any], str | None] = lambda value: None) -> None:
        self._known = known

    def literal(self, value: Any) -> str:
        if (name := self._known(value)) is not None:
            return name
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str):
            return json.dumps(value) if value.isascii() else ascii(value)
        if isinstance(value, float):
            return repr(float(f"{value:.7g}")) if math.isfinite(value) else f'float("{value}")'
        if value is None or value is ... or isinstance(value, int | bytes | slice):
            return repr(value)
        if isinstance(value, np.ndarray) or keras.ops.is_tensor(value):
            array = keras.ops.convert_to_numpy(value)
            return f'np.array({self.literal(array.tolist())}, "{array.dtype}")'
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.literal, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, dict):
            pairs = (f"{self.literal(key)}: {self.literal(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        return name_of(value) if hasattr(value, "__name__") else self.call(value)

    def call(self, item: Any, /, **changes: str) -> str:
        """Write the call that makes `item`. `changes` holds arguments that are code already."""
        if (choose := keras_internals.optimizer_map(item)) is not None:
            if hasattr(choose, "default_optimizer"):
                parts = ", ".join(map(self.literal, (choose.default_optimizer, dict(choose))))
                return f"{name_of(type(item))}({name_of(type(choose))}({parts}))"
            return f"{name_of(type(item))}({name_of(choose)})"
        if type(item) is type(keras_internals.wrapped_loss(abs)):
            return self.literal(item.fn)
        written = self.differing(item, _config(item)) | changes
        if (
            isinstance(item, keras.Initializer)
            and keras_internals.is_stock(type(item))
            and not written
        ):
            return self.literal(snake_case(type(item).__name__))
        parameters, leading = _parameters(type(item)), []
        # What a class requires comes first, and is written without its keyword.
        for name, parameter in parameters.items():
            is_usual = parameter.default is parameter.empty or name == "learning_rate"
            if name not in written or not is_usual or parameter.kind is parameter.KEYWORD_ONLY:
                break
            leading.append(written.pop(name))
        listed = ", ".join([*leading, *(f"{key}={code}" for key, code in written.items())])
        return f"{name_of(type(item))}({listed})"

    def differing(self, item: Any, config: dict[str, Any]) -> dict[str, str]:
        return dict(self._differing(item, config))

    def _differing(self, item: Any, config: dict[str, Any]) -> Iterator[tuple[str, str]]:
        defaults = {name: p.default for name, p in _parameters(type(item)).items()}
        defaults |= {k: v for k, v in _INHERITED.items() if k in config and k not in defaults}
        for name, default in defaults.items():
            value = _value(item, name, config, default)
            if name in _PER_AXIS and isinstance(value, list | tuple) and len(set(value)) == 1:
                value = value[0]
            if default is inspect.Parameter.empty:
                yield name, self.literal(... if value is default else value)
            elif (code := self.literal(value)) not in map(
                self.literal, _forms(item, name, default)
            ):
                yield name, code


def _parameters(cls: Any) -> dict[str, inspect.Parameter]:
    _, *found = inspect.signature(cls.__init__).parameters.values()
    kinds = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    return {p.name: p for p in found if p.name not in _NOT_OWN and p.kind not in kinds}


def _config(item: Any) -> dict[str, Any]:
    """Of a model of the user's, Keras's automatic config holds the defaults and not the values."""
    if isinstance(item, keras.layers.Lambda):
        return keras_internals.lambda_arguments(item)
    with suppress(AttributeError, NotImplementedError, TypeError, ValueError):
        if isinstance(item, keras.Model):
            return cloning.config_of(item)
        with _configs.by_reference([item]):
            return item.get_config()
    return {}


def _value(item: Any, name: str, config: dict[str, Any], default: Any) -> Any:
    value = config.get(name, default) if config else getattr(item, name, default)
    if name == "backward_layer" and _is_mirrored(item):
        return None
    first = value[0] if isinstance(value, list) and value else value
    if not (isinstance(first, dict) and "class_name" in first):
        return value
    # The config of a helper is data, where the object holds the helper itself.
    if name == "learning_rate":
        return keras_internals.schedule_of(item)
    holders = (item, getattr(item, "cell", None))
    found = (
        getattr(h, key)
        for h in holders
        for key in (name, f"_{name}", f"forward_{name}")
        if hasattr(h, key)
    )
    held = next(found, None)
    return keras.saving.deserialize_keras_object(value) if held is None else held


def _is_mirrored(item: Any) -> bool:
    """Tell whether the backward layer is the one that Bidirectional would make by itself."""
    if not isinstance(item, keras.layers.Bidirectional):
        return False
    forward, backward = item.forward_layer, item.backward_layer
    return Writer().call(forward, go_backwards="") == Writer().call(backward, go_backwards="")


def _forms(item: Any, name: str, default: Any) -> list:
    """A default may be stored in another form than the signature's."""
    forms = [default, float(default)] if type(default) is int else [default]
    if name.endswith("_initializer") and isinstance(default, str):
        forms.append(keras.initializers.get(default))
    if isinstance(default, int | tuple) and name in (*_PER_AXIS, "axis"):
        forms += [default[0]] if isinstance(default, tuple) else [[default], (default,)]
    return forms + _filled_in(item, name) if default in (None, -1) else forms


def _filled_in(item: Any, name: str) -> list:
    """Return what a layer makes of an argument that is left at None or -1."""
    if name in ("attention_axes", "axis") and isinstance(item, keras.Layer) and item.built:
        last = len(keras_internals.built_shape(item)) - 1
        return [[last], (last,)] if name == "axis" else [tuple(range(1, last))]
    if name == "strides" and hasattr(item, "pool_size"):
        return [item.pool_size, item.pool_size[0]]
    same = {"activation": "linear", "data_format": keras.config.image_data_format()}
    return [getattr(item, "key_dim", None) if name == "value_dim" else same.get(name)]


def snake_case(name: str) -> str:
    """As Keras does it for its automatic names."""
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)).lower()


def name_of(definition: Any) -> str:
    """Return how a program refers to a class or a function. The user's own go by their names."""
    name, module = definition.__name__, getattr(definition, "__module__", None) or ""
    if module.startswith("keras_vanish."):
        return f"kv.{module.split('.')[1]}.{name}"
    if not keras_internals.is_stock(definition):
        return name if name.isidentifier() else "your_function"
    spaces = (
        _NAMESPACES if isinstance(definition, type) else ("activations", "losses", "metrics", "ops")
    )
    for space in spaces:
        found = keras
        for part in (*space.split("."), name):
            found = getattr(found, part, None)
        if found is definition or (found is not None and isinstance(definition, type)):
            return f"layers.{name}" if space == "layers" else f"keras.{space}.{name}"
    return name
