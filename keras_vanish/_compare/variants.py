"""Build each variant's models: new ones, with the same starting weights at one seed."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import keras
import numpy as np

from keras_vanish import _checks, _data, _seeds, _structure
from keras_vanish._backend import keras_internals


class Variants:
    """The user's functions, tried out before any training so that a mistake costs none.

    Attributes:
        examples: For each name, a model built at the first seed, which no run has used.
    """

    def __init__(self, variants: Any, first_seed: int, x: Any, y: Any) -> None:
        is_valid = isinstance(variants, Mapping) and all(
            isinstance(name, str) and callable(make) and not isinstance(make, keras.Layer)
            for name, make in variants.items()
        )
        if not (is_valid and variants):
            rule = "a dict from names to functions that each return a new compiled model"
            remedy = "Try {'relu': lambda: build('relu')}."
            raise _checks.refusal("variants", rule, variants, remedy)
        self._makers: dict[str, Callable] = dict(variants)
        self._data = (x, y)
        self._drawn: dict[tuple, Any] = {}
        self._first_seed = first_seed
        self.examples = {name: self._make(name, first_seed) for name in variants}
        self._firsts = {name: self._make(name, first_seed) for name in variants}
        for (name, a), (other, b) in combinations(
            [*self.examples.items(), *self._firsts.items()], 2
        ):
            _refuse_sharing(name, a, other, b)
        # A frozen base may be shared. Its dropout must not remember earlier runs.
        uses = Counter(
            id(v) for m in (*self.examples.values(), *self._firsts.values()) for v in m.variables
        )
        self._shared = [
            (variable, variable.numpy().copy())
            for model in self.examples.values()
            for variable in _random_states(model)
            if uses[id(variable)] > 1
        ]

    def build(self, name: str, seed: int) -> keras.Model:
        is_first = seed == self._first_seed and name in self._firsts
        model = self._firsts.pop(name) if is_first else self._make(name, seed)
        self.rewind()
        self._align_weights(model, seed)
        return model

    def rewind(self) -> None:
        for variable, value in self._shared:
            variable.assign(value)

    def _make(self, name: str, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        model = self._makers[name]()
        if not (isinstance(model, keras.Model) and model.compiled):
            rule = "a function that returns a compiled model"
            raise _checks.refusal(f"variants[{name!r}]", rule, model, "Compile it, and return it.")
        if not model.built and type(model).call is not keras.Model.call:
            model(_data.to_tensors(_data.sample(model, *self._data).take(slice(2))[0]))
        return model

    def _align_weights(self, model: keras.Model, seed: int) -> None:
        """Draw the n-th random weight of each shape from the seed that the first variant used.

        One global seed is not enough: an extra Dropout layer shifts the seed of every later layer.
        """
        turns: Counter[tuple] = Counter()
        leaves = [part.layer for part in _structure.parts(model) if part.is_leaf]
        for layer in (inner for leaf in leaves for inner in keras_internals.all_layers(leaf)):
            for variable in keras_internals.own_weights(layer):
                role = variable.name.removesuffix("_kernel")
                initializer: Any = getattr(layer, f"{role}_initializer", None)
                is_keras = isinstance(initializer, keras.Initializer)
                config = initializer.get_config() if is_keras else {}
                if "seed" not in config or not variable.trainable:
                    continue
                shape = tuple(variable.shape)
                turns[shape] += 1
                key, own = (seed, shape, turns[shape]), getattr(initializer, "seed", None)
                # A seed of the user's own would make the runs of all seeds start alike.
                is_drawn = config["seed"] is None and own is not None
                config["seed"] = self._drawn.setdefault(
                    key, own if is_drawn else _seeds.derive(key)
                )
                if config["seed"] != own and _is_as_drawn(variable, initializer):
                    variable.assign(type(initializer).from_config(config)(shape, variable.dtype))


def _is_as_drawn(variable: keras.Variable, initializer: keras.Initializer) -> bool:
    """Weights that were loaded or set by hand differ from their initializer's, and stay."""
    drawn = initializer(tuple(variable.shape), variable.dtype)
    return np.array_equal(variable.numpy(), keras.ops.convert_to_numpy(drawn))


def _random_states(model: keras.Model) -> list[keras.Variable]:
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def _refuse_sharing(name: str, model: keras.Model, other_name: str, other: keras.Model) -> None:
    """One run would go on from where another had stopped."""
    theirs = {id(other), id(other.optimizer), *map(id, other.weights)}
    changing = [
        weight
        for layer in keras_internals.all_layers(model)
        for weight in keras_internals.own_weights(layer)
        if layer.trainable and not isinstance(layer, keras.layers.Normalization)
    ]
    for item in (model, model.optimizer, *changing):
        if item is not None and id(item) in theirs:
            whose = "its own last call" if name == other_name else f"variant {other_name!r}"
            raise _checks.refusal(
                f"variants[{name!r}]",
                "a function that makes a new model, new layers and a new optimizer on each call",
                getattr(item, "path", None) or item.name,
                f"That is the same object as in {whose}. Create it inside the function, or freeze "
                "it if it is a shared base.",
            )
