"""Copy a model, and swap some of its layers on the way."""

from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_vanish import _optimizers
from keras_vanish._backend import keras_internals


def is_rebuildable(model: keras.Layer) -> bool:
    """Say whether the model is nothing but a graph of layers."""
    is_graph = keras_internals.is_functional(model) and type(model).__module__.startswith("keras.")
    return type(model) is keras.Sequential or is_graph


def copy_layer(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """Return a layer with the same config, but for `changes`. Its weights are still to be set."""
    if type(layer) is keras.layers.Lambda:
        # Its config holds bytecode, which Keras refuses to load. The function can be shared.
        return keras_internals.copy_lambda(layer, changes.get("name", layer.name))
    if _has_config(layer):
        with keras.saving.custom_object_scope(_own_objects(layer)):
            return type(layer).from_config({**layer.get_config(), **changes})
    by_hand: list[keras.Layer] = []
    copies, pending = {}, [layer]
    while pending:
        inner = pending.pop()
        if id(inner) in copies or any(inner is done for done in by_hand):
            continue
        if _has_config(inner):
            copies[id(inner)] = _built_like(inner)
            copies.update(zip(map(id, inner.weights), copies[id(inner)].weights))
        else:
            by_hand.append(inner)
            pending += keras_internals.sublayers(inner)
    copy = keras_internals.copy_attributes(by_hand, copies)
    copy.name = changes.get("name", layer.name)
    return copy


def _has_config(layer: keras.Layer) -> bool:
    """Keras's automatic config is not enough: for a Model it holds the defaults, not the values."""
    is_stock = type(layer).__module__.startswith("keras.")
    return is_stock or type(layer).get_config is not keras.Layer.get_config


def _built_like(layer: keras.Layer) -> keras.Layer:
    if is_rebuildable(layer):
        copy = rebuild(layer, lambda inner: [_built_like(inner)], {}, {})
    else:
        copy = copy_layer(layer)
    if layer.built and not copy.built and layer.get_build_config():
        copy.build_from_config(layer.get_build_config())
    return copy


def _own_objects(layer: keras.Layer) -> dict[str, Any]:
    """Name the user's classes and activations, which need not be registered for a copy."""
    found = {}
    for inner in keras_internals.all_layers(layer):
        held = [getattr(inner, name, None) for name in ("activation", "kernel_initializer")]
        for item in filter(None, [type(inner), *held]):
            item = item if hasattr(item, "__name__") else type(item)
            if not item.__module__.startswith(("keras.", "keras_vanish.")):
                found[item.__name__] = item
    return found


def rebuild(
    model: keras.Model,
    replace: Callable[[keras.Layer], list[keras.Layer]],
    first: dict[int, list[keras.Layer]],
    last: dict[int, list[keras.Layer]],
) -> keras.Model:
    """Return a graph in which each layer gives way to the chain `replace(layer)`.

    `first` and `last` hold layers to put after the model's inputs and outputs, by position.
    """
    chains: dict[int, list] = {}

    def chain(layer: Any) -> list:
        if not isinstance(layer, keras.Layer):
            return [layer]
        if id(layer) not in chains:
            chains[id(layer)] = [graph(layer, {}, {})] if is_rebuildable(layer) else replace(layer)
        return chains[id(layer)]

    def run(stack: list, *args: Any, **kwargs: Any) -> Any:
        for step in stack:
            args, kwargs = (step(*args, **kwargs),), {}
        return args[0]

    def graph(source: keras.Model, first: dict, last: dict) -> keras.Model:
        inputs = [_copy_input(tensor) for tensor in getattr(source, "inputs", None) or []]
        if isinstance(source, keras.Sequential):
            body = [step for layer in source.layers for step in chain(layer)]
            result = keras.Sequential(
                [*inputs, *first.get(0, []), *body, *last.get(0, [])], name=source.name
            )
        else:
            starts = [run(first.get(i, []), tensor) for i, tensor in enumerate(inputs)]
            outputs = keras_internals.replay(
                source, starts, lambda op, *a, **k: run(chain(op), *a, **k)
            )
            ends = [run(last.get(i, []), tensor) for i, tensor in enumerate(tree.flatten(outputs))]
            result = keras.Model(
                tree.pack_sequence_as(keras_internals.input_structure(source), inputs),
                tree.pack_sequence_as(outputs, ends),
                name=source.name,
            )
        if not source.trainable:
            result.trainable = False
        return result

    return graph(model, first, last)


def _copy_input(tensor: keras.KerasTensor) -> keras.KerasTensor:
    return keras.Input(
        batch_shape=tensor.shape, dtype=tensor.dtype, sparse=tensor.sparse, name=tensor.name
    )


def compile_like(model: keras.Model, original: keras.Model, **changes: Any) -> None:
    """Compile with the original's arguments, sharing no optimizer or metric with it."""
    arguments = keras_internals.compile_arguments(original)

    def fresh(metric: Any) -> Any:
        is_object = isinstance(metric, keras.Metric)
        return type(metric).from_config(metric.get_config()) if is_object else metric

    for name in ("metrics", "weighted_metrics"):
        arguments[name] = tree.map_structure(fresh, arguments[name])
    arguments["optimizer"] = _optimizers.copy(arguments["optimizer"] or original.optimizer)
    # An override of `compile` may take other arguments than the ones that it passed up.
    keras.Model.compile(model, **{**arguments, **changes})


def built_copy(model: keras.Model, x: Any) -> keras.Model:
    """Return a compiled copy of a model that has no weights yet, built for inputs like `x`."""
    is_chain = type(model) is keras.Sequential
    copy = (
        rebuild(model, lambda layer: [copy_layer(layer)], {}, {}) if is_chain else copy_layer(model)
    )
    copy(x)
    # A pretrained part may sit inside a model that is not built as a whole.
    for source, target in zip(model.layers, copy.layers):
        if source.built and source.weights:
            copy_weights(source, target)
    compile_like(copy, model)
    return copy


def copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    """Copy weights, frozen state, and what layers such as Normalization derive from theirs."""
    target.set_weights(source.get_weights())
    for old, new in zip(keras_internals.all_layers(source), keras_internals.all_layers(target)):
        if old.trainable != new.trainable:
            new.trainable = old.trainable
        if isinstance(new, keras.layers.Normalization):
            new.finalize_state()
