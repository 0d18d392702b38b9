"""An edit to a model, and how to make the edited copy."""

from dataclasses import dataclass, field
from typing import Any

import keras

from keras_vanish import _cloning, _data, _structure
from keras_vanish._backend import keras_internals
from keras_vanish._data import to_tensors
from keras_vanish.diagnosis.examination import Examination
from keras_vanish.repairing.result import Change


@dataclass
class Edit:
    """Layers are keyed by `id`; inputs and outputs by position.

    Attributes:
        configs: Changes to a layer's config. Its weights are kept.
        chains: New layers to stand in a layer's place, with new weights.
        initializers: New values for single variables, which works inside subclassed layers too.
        first, last: Layers to add after the inputs and the outputs.
        compiling: Changes to the arguments of `compile`.
    """

    changes: list[Change] = field(default_factory=list)
    configs: dict[int, dict[str, Any]] = field(default_factory=dict)
    chains: dict[int, list[keras.Layer]] = field(default_factory=dict)
    initializers: dict[int, Any] = field(default_factory=dict)
    first: dict[int, list[keras.Layer]] = field(default_factory=dict)
    last: dict[int, list[keras.Layer]] = field(default_factory=dict)
    compiling: dict[str, Any] = field(default_factory=dict)


def swappable(model: keras.Layer) -> set[int]:
    """Return the `id` of each layer that sits in a graph, and so can be swapped for another."""
    if not _cloning.is_rebuildable(model):
        return set()
    return {found for layer in model.layers for found in {id(layer), *swappable(layer)}}


def can_wrap(model: keras.Model) -> bool:
    """Say whether layers can go around a model without losing training code of its own."""
    names = ("compute_loss", "compute_metrics", "test_step", "train_step")
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in names)


def apply(edit: Edit, exam: Examination) -> keras.Model:
    """Return a new compiled model. The examined one is left as it is."""
    model, x = exam.model, exam.probe.sample.take(slice(exam.look_rows))[0]
    pairs = []

    def replace(layer: keras.Layer) -> list[keras.Layer]:
        if id(layer) in edit.chains:
            return edit.chains[id(layer)]
        pairs.append((layer, _cloning.copy_layer(layer, **edit.configs.get(id(layer), {}))))
        return [pairs[-1][1]]

    if _cloning.is_rebuildable(model):
        result = _cloning.rebuild(model, replace, edit.first, edit.last)
    else:
        (result,) = replace(model)
    is_callable = type(result).call is not keras.Model.call
    if is_callable and not all(layer.built for layer in keras_internals.all_layers(result)):
        result(to_tensors(x))
    for old, new in pairs:
        _cloning.copy_weights(old, new)
        for before, after in zip(old.weights, new.weights):
            if id(before) in edit.initializers:
                after.assign(edit.initializers[id(before)](tuple(after.shape), after.dtype))
    if not _cloning.is_rebuildable(model) and (edit.first or edit.last):
        result = _wrapped(result, x, edit)
    _cloning.compile_like(result, model, **edit.compiling)
    return result


def _wrapped(model: keras.Model, x: Any, edit: Edit) -> keras.Model:
    inputs = _data.map_leaves(lambda a: keras.Input(a.shape[1:], dtype=a.dtype.name), x)
    plain = keras.Model(inputs, model(inputs), name=f"{model.name}_repaired")
    return _cloning.rebuild(plain, lambda layer: [layer], edit.first, edit.last)


def unique_name(exam: Examination, base: str) -> str:
    taken = {layer.name for layer in keras_internals.all_layers(exam.model)}
    while base in taken:
        base += "_"
    return base


def is_frozen(part: _structure.Part) -> bool:
    return bool(part.weights) and not any(weight.trainable for weight in part.weights)
